"""Remembers which stored blocks are pieces of the same checkpoint."""

from dataclasses import dataclass, field


@dataclass(eq=False, slots=True)
class _Checkpoint:
    """The pieces of one checkpoint in a `CheckpointIndex`, and its anchor or 0."""

    anchor: int
    pieces: set[int] = field(default_factory=set)


class CheckpointIndex:
    """Groups pieces by checkpoint, so that `HitDensityPolicy` can evict a checkpoint whole.

    Blocks are named by their nodes in the ghost table. The index has only pieces whose loss would
    break their checkpoint, so a piece leaves it once a lower tier has a copy.
    """

    def __init__(self) -> None:
        self._by_piece: dict[int, _Checkpoint] = {}
        self._by_anchor: dict[int, _Checkpoint] = {}

    def __len__(self) -> int:
        return len(self._by_piece)

    def __contains__(self, node: int) -> bool:
        return node in self._by_piece

    def add(self, pieces: list[int], anchor: int) -> None:
        """Adds the pieces of one put. Puts with the same anchor, unless it is 0, are joined."""
        checkpoint = self._by_anchor.get(anchor) or _Checkpoint(anchor)
        if anchor:
            self._by_anchor[anchor] = checkpoint
        checkpoint.pieces.update(pieces)
        self._by_piece.update(dict.fromkeys(pieces, checkpoint))

    def pieces_after(self, anchor: int) -> list[int]:
        checkpoint = self._by_anchor.get(anchor)
        return list(checkpoint.pieces) if checkpoint else []

    def pop(self, piece: int) -> tuple[list[int], int]:
        """Removes the checkpoint that has this piece. Returns all of its pieces and its anchor."""
        checkpoint = self._by_piece[piece]
        pieces = list(checkpoint.pieces)
        self.remove_pieces(pieces)
        return pieces, checkpoint.anchor

    def remove_pieces(self, nodes: list[int]) -> None:
        """Takes nodes out of their checkpoints, and ignores those that are in none."""
        for node in nodes:
            if checkpoint := self._by_piece.pop(node, None):
                checkpoint.pieces.remove(node)
                if not checkpoint.pieces:
                    self._by_anchor.pop(checkpoint.anchor, None)

    def remove_anchors(self, nodes: list[int]) -> None:
        """Leaves the checkpoints after these nodes without an anchor, as the nodes get reused."""
        for node in nodes:
            if checkpoint := self._by_anchor.pop(node, None):
                checkpoint.anchor = 0
