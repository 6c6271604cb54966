"""What a connector and the event service send each other, as MessagePack over HTTP.

The connector posts a `Report` several times a second and publishes the `Changes` that come back.
The service says each change once. So after any failure the connector withdraws all that it has
published, and begins a new session, in which the service lists everything again.
"""

from typing import Annotated

from msgspec import Meta, Raw, Struct

from kvstore.base.limits import MAX_KEYS_PER_CALL
from kvstore.keys import KEY_BYTES

PATH = "/v1/report"
MAX_REPORT_BYTES = 64 << 20
MAX_PAGES_PER_BATCH = 4096
TOKEN_BYTES = 4
# Neither llm-d nor Dynamo has a medium for a shared pool. Both weigh this one a little under GPU.
MEDIUM = "CPU"

Hash = int | bytes
KeyBytes = Annotated[bytes, Meta(min_length=KEY_BYTES, max_length=KEY_BYTES)]
Parts = Annotated[tuple[str, ...], Meta(min_length=1, max_length=MAX_KEYS_PER_CALL)]
Tokens = Annotated[int, Meta(gt=0, le=1 << 20)]
# vLLM's extra keys of one page: an adapter's name, media with their offsets, and a salt.
ExtraKeys = list[str | list[str | int]] | None


class Space(Struct, frozen=True):
    """Replicas with equal spaces can load the same blocks, and cut them into the same pages."""

    namespace_digest: str
    parts: Parts
    block_tokens: Tokens
    page_tokens: Tokens
    needs_checkpoints: bool

    def __post_init__(self) -> None:
        if self.block_tokens % self.page_tokens:
            raise ValueError(f"pages of {self.page_tokens} do not fill {self.block_tokens} tokens")


class CheckpointShare(Struct):
    """The blocks in which one cache group's share of a checkpoint is stored."""

    keys: list[KeyBytes]
    parts: Parts


class Prompt(Struct):
    """The last blocks of a prompt, from the page after `parent` on."""

    parent: Hash | None
    # For each block, its key and the run that tells a cluster where it is.
    keys: list[tuple[KeyBytes, Annotated[int, Meta(ge=0, lt=1 << 32)]]]
    # For each page.
    hashes: list[Hash]
    extra_keys: list[ExtraKeys]
    packed_tokens: bytes
    adapter: str | None
    # What a model with windows or recurrent state needs to continue after the last block.
    checkpoint: list[CheckpointShare] | None = None


class Report(Struct):
    """The prompts that a replica has served since its last report."""

    session: Annotated[str, Meta(max_length=64)]
    is_first: bool
    space: Space
    # A replica that never loads gets no credit for the tier's blocks.
    loads: bool
    prompts: list[Prompt]

    def __post_init__(self) -> None:
        for prompt in self.prompts:
            tokens = len(prompt.keys) * self.space.block_tokens
            pages = tokens // self.space.page_tokens
            sizes = len(prompt.hashes), len(prompt.extra_keys), len(prompt.packed_tokens)
            if not pages or sizes != (pages, pages, tokens * TOKEN_BYTES):
                raise ValueError(f"a prompt's pages do not fill its {len(prompt.keys)} blocks")


class Stored(Struct):
    """Consecutive pages, in the fields of vLLM's BlockStored. The tokens are never decoded."""

    block_hashes: list[Hash]
    parent_block_hash: Hash | None
    token_ids: Raw
    block_size: int
    lora_name: str | None
    extra_keys: list[ExtraKeys] | None


class Changes(Struct):
    """The answer to a report. It may store a page again, or remove one that it never stored."""

    removed: list[Hash]
    stored: list[Stored]
    # Whether further changes are waiting.
    has_more: bool
    # The positions of the report's prompts whose parent is unknown, and which must come whole.
    orphans: list[int]
