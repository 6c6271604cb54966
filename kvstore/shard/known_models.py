"""The models that a shard has seen, so that a purge can tell a misspelt name from an empty one."""

import re
from collections.abc import Iterable

from kvstore.base.labels import ANY_MODEL, Retention, is_valid_model_name, model_tag
from kvstore.shard.metadata import ShardMetadata

MAX_ENTRIES = 4096
_TAG = re.compile("[1-9][0-9]{0,6}")


class KnownModels:
    """Maps names to the hashes in labels. An entry is `HASH:NAME`, where the name may be empty.

    A model has several names if its engines serve it under others. Sessions call `note`. The set
    of entries is replaced and never changed in place, and one that a race loses is noted again.
    """

    def __init__(self, metadata: ShardMetadata, retentions: Iterable[Retention]) -> None:
        self._metadata = metadata
        self._retentions = list(retentions)
        self._saved = metadata.models

    def note(self, tag: int, names: Iterable[str]) -> None:
        for name in names if tag != ANY_MODEL else ():
            known, entry = self._metadata.models, f"{tag}:{name}"
            can_add = entry not in known and len(known) < MAX_ENTRIES
            if can_add and name and is_valid_model_name(name):
                self._metadata.models = known | {entry}

    def save_if_changed(self) -> None:
        if (models := self._metadata.models) is not self._saved:
            self._saved = models
            self._metadata.save()

    def entries(self) -> set[str]:
        """Also has the hashes of blocks whose writer gave no name, such as recovered ones."""
        tags = set[int]().union(*(each.seen_models for each in self._retentions)) - {ANY_MODEL}
        return self._metadata.models | {f"{tag}:" for tag in tags}

    def tags_of(self, name: str, more_entries: set[str]) -> set[int]:
        pairs, own_tag = self._pairs(more_entries), model_tag(name)
        return {tag for tag, known in pairs if known == name or tag == own_tag}

    def names(self, more_entries: set[str]) -> list[str]:
        return sorted({name for _, name in self._pairs(more_entries) if name.isprintable()} - {""})

    def names_by_tag(self) -> dict[int, str]:
        """Prefers the name that a tag is the hash of, to those that the model is served under."""
        pairs = sorted(self._pairs(set()), key=lambda pair: (model_tag(pair[1]) == pair[0], pair))
        return {tag: name for tag, name in pairs if name}

    def _pairs(self, more_entries: set[str]) -> list[tuple[int, str]]:
        parts = (entry.partition(":") for entry in self.entries() | more_entries)
        return [(int(tag), name) for tag, _, name in parts if _TAG.fullmatch(tag)]
