"""What the scheduler's side and the workers say to each other. vLLM carries it; no KV is in it.

With each step the scheduler sends a `Plan`, and every worker answers every job in a later `Report`:
a load once, and a save twice, first when it has released the pages and then when it has ended.

Workers describe themselves in a report too. vLLM's handshake is not used, because a
`MultiConnector` carries only one child's handshake and hands it to all the others.
"""

from dataclasses import dataclass, field
from typing import Self

from vllm.distributed.kv_transfer.kv_connector.v1.base import (
    KVConnectorMetadata,
    KVConnectorWorkerMetadata,
)

from kvstore.engine.runs import TransferResult


@dataclass(frozen=True)
class GroupLayout:
    """The parts of one group's blocks that a worker holds. Of workers with the same, one saves."""

    parts: tuple[str, ...]
    block_bytes: int
    saves: bool


@dataclass(frozen=True)
class RankLayout:
    """One worker's parts, by the index of their group. `order` sorts the workers of an engine."""

    order: tuple[list[str], int]
    groups: dict[int, GroupLayout]


@dataclass(frozen=True)
class WeightsName:
    """What a worker holds now, if not the weights that it started with. One of the two is set."""

    revision: str = ""
    checksum: str = ""


AS_STARTED = WeightsName()


@dataclass(frozen=True)
class Description:
    """A worker's answer to `Plan.describe`. `weights` is None if it cannot tell which it holds."""

    layout: RankLayout
    weights: WeightsName | None


@dataclass(frozen=True)
class Span:
    """Consecutive pages of one group, and a key for each block of them."""

    group: int
    keys: list[bytes]
    pages: list[int]
    # Leading pages that are left alone: the engine has them already, or they are outside a window.
    skipped_pages: int = 0


@dataclass(frozen=True)
class Load:
    """Fills a request's pages. `blocks` is how many blocks of its prefix that adds."""

    job: int
    request_id: str
    spans: list[Span]
    blocks: int
    allowance_s: float | None
    # Work that the engine has queued may touch the pages, so the load must wait for it.
    after_engine: bool = True


@dataclass(frozen=True)
class Save:
    """Stores `blocks` blocks of a chain, or one checkpoint, after the block `parent`."""

    job: int
    spans: list[Span]
    blocks: int
    parent: bytes | None
    # For a checkpoint, on a worker that saves no chain itself: a part that another worker saves.
    parent_part: str | None = None
    # As in `Client.put`.
    ttl_s: float | None = None
    age_s: float = 0.0


@dataclass
class Plan(KVConnectorMetadata):
    """The jobs that every worker starts before one step. `describe` asks for a `Description`."""

    loads: list[Load] = field(default_factory=list)
    saves: list[Save] = field(default_factory=list)
    describe: bool = False
    # No request can run until a load ends.
    idle: bool = False


@dataclass
class Report(KVConnectorWorkerMetadata):
    """What one worker, or all of them together, has finished since the last report."""

    released: list[int] = field(default_factory=list)
    ended: list[tuple[int, TransferResult]] = field(default_factory=list)
    descriptions: list[Description] = field(default_factory=list)
    # Something wrote to the weights. The worker refuses every job until it is asked to describe.
    weights_written: bool = False

    def aggregate(self, other: Self) -> "Report":
        return Report(
            self.released + other.released,
            self.ended + other.ended,
            self.descriptions + other.descriptions,
            self.weights_written or other.weights_written,
        )
