"""Memory that a connector keeps for its own transfers, which UCX can use without staging."""

from collections.abc import Iterable
from typing import Any


class OwnedMemory:
    """Flat bytes at `address`, from which the owner reads nothing while there are `transfers`.

    A UCX transfer that timed out can still land, so `transfers` may stay above zero after a call
    has returned. Only the `StagingPool` changes it, under its lock.
    """

    def __init__(self, array: Any, address: int, gpu: int | None = None) -> None:
        self.array = array
        self.address = address
        self.gpu = gpu
        self.transfers = 0


class OwnedBatch(list[Any]):
    """A batch whose parts all lie in `owner`. Other transports treat it as any other batch."""

    def __init__(self, parts: Iterable[Any], owner: OwnedMemory) -> None:
        super().__init__(parts)
        self.owner = owner


def batch_of(parts: list[Any], owner: OwnedMemory | None) -> list[Any]:
    return OwnedBatch(parts, owner) if owner else parts
