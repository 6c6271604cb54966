"""How much of a tier each model takes."""

import numpy as np

from kvstore.base.arrays import Numbers
from kvstore.base.labels import Labels, models_of

# Lookups wait while the sample is read, so it is small.
_SAMPLE_SLOTS = 16_384

# The pieces and their bytes, by the model's tag.
SpaceByModel = dict[int, tuple[int, int]]


def sample_slots(end_slot: int) -> Numbers:
    """Returns all slots of a small tier, and the same random ones each time for a large one."""
    if end_slot <= _SAMPLE_SLOTS:
        return np.arange(end_slot)
    return np.random.default_rng(0).integers(end_slot, size=_SAMPLE_SLOTS)


def space_by_model(labels: Labels, sizes: Numbers, payload_bytes: int) -> SpaceByModel:
    """Scales a sample up to the tier's `payload_bytes`. An empty slot has a size of 0."""
    labels, sizes = labels[sizes != 0], sizes[sizes != 0]
    tags, places, counts = np.unique(models_of(labels), return_inverse=True, return_counts=True)
    scale = payload_bytes / max(int(sizes.sum()), 1)
    rows = zip(tags.tolist(), counts * scale, np.bincount(places, sizes) * scale, strict=True)
    return {tag: (round(pieces), round(size_bytes)) for tag, pieces, size_bytes in rows}
