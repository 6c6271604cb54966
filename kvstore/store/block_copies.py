"""Copies blocks out of whichever tier has them, without counting that as a use."""

from collections.abc import Sequence

from kvstore.base.labels import MARK_FIELDS
from kvstore.store import views as v
from kvstore.store.lower_tier import LowerTier
from kvstore.store.memory_tier import MemoryTier
from kvstore.store.segment import Headers
from kvstore.store.views import Views

_LEASE_S = 10.0


def copy_blocks(
    memory: MemoryTier, arena: memoryview, tiers: Sequence[LowerTier], headers: Headers
) -> tuple[Headers, list[Views]]:
    """Returns headers and copies of those blocks that are in memory or in one of `tiers`.

    The headers have their sizes and marks filled in.
    """
    headers = headers.copy()
    sizes = headers["size"]
    read = memory.lease_for_copy(headers, _LEASE_S)
    v.gather(v.at(arena, read.extents), copy := v.page_buffer(read.payload_bytes))
    sizes *= memory.is_valid(read.lease)
    memory.end_lease(read.lease)
    copies = v.split([copy], sizes[sizes != 0].tolist())
    by_position = dict(zip(sizes.nonzero()[0].tolist(), copies, strict=True))

    for tier in tiers:
        gone = {headers["key"][at].tobytes(): at for at in (sizes == 0).nonzero()[0].tolist()}
        while gone:
            run = tier.catalogue.locate(b"".join(gone), tier.read_bytes, tier.gap_bytes)
            if run is None:
                del gone[next(iter(gone))]
                continue
            run_sizes = run.headers["size"].tolist()
            blocks = list(v.split([v.page_buffer(sum(run_sizes))], run_sizes))
            for header, block, whole in zip(
                run.headers, blocks, tier.read(run, blocks), strict=True
            ):
                position = gone.pop(header["key"].tobytes())
                if whole:
                    by_position[position] = block
                    for field in ("size", *MARK_FIELDS):
                        headers[field][position] = header[field]
    return headers[sizes != 0], [by_position[position] for position in sorted(by_position)]
