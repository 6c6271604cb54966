"""The prompts of one key space, and which of their pages a replica could load. No I/O."""

from collections import Counter, deque
from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import dataclass
from itertools import takewhile

from kvstore.keys import Key, part_keys
from kvstore_router.dynamo.pages import Page, Pages, in_chains
from kvstore_router.kv_events.messages import TOKEN_BYTES, CheckpointShare, Prompt, Space

MAX_TOKENS = 1 << 24
# The tier may leave a block to a replica's own cache, and get it only when that one drops it.
KEEP_UNSTORED_S = 3600.0
# A block is usually saved within moments of its request's end.
_LOOK_AFTER_S = (0.0, 2.0)
_SWEPT_PIECES = 16_384


@dataclass(eq=False, slots=True)
class Block:
    """One block of the tier, which ends with the page `last`."""

    key: Key
    last: Page
    parent: "Block | None"
    seen_at: float
    checkpoint: list[CheckpointShare] | None = None
    # Whether a replica could load it, or with checkpoints, the whole prompt up to its end.
    is_loadable: bool = False

    def lineage(self) -> Iterator["Block"]:
        block: Block | None = self
        while block:
            yield block
            block = block.parent


class Catalog:
    """Learns prompts from replicas, says what to ask the tier, and takes the answers.

    `on_change` gets the pages that have become loadable or stopped being so, parents first.
    """

    def __init__(
        self, space: Space, on_change: Callable[[list[Page]], None], most_tokens: int = MAX_TOKENS
    ) -> None:
        most_pages = most_tokens // space.page_tokens
        self.pages = Pages(self._on_forget, most_pages)
        # How many loadable blocks have each page. Prompts that part within a block share some.
        self.loadable: Counter[Page] = Counter()
        self._space = space
        self._on_change = on_change
        self._blocks: dict[Page, Block] = {}
        self._recent: list[deque[tuple[float, Block]]] = [
            deque(maxlen=most_pages) for _ in _LOOK_AFTER_S
        ]
        self._sweep: list[Block] = []

    def learn(self, prompt: Prompt, now: float) -> bool:
        """Returns False if the prompt builds on a block that is not known."""
        block = page = None
        if prompt.parent is not None:
            page = self.pages.by_hash.get(prompt.parent)
            if not page or not (block := self._blocks.get(page)):
                return False
        page_bytes = self._space.page_tokens * TOKEN_BYTES
        block_pages = self._space.block_tokens // self._space.page_tokens
        for index, page_hash in enumerate(prompt.hashes):
            tokens = prompt.packed_tokens[index * page_bytes : (index + 1) * page_bytes]
            extra = prompt.extra_keys[index]
            if not (page := self.pages.learn(page_hash, page, tokens, extra, prompt.adapter)):
                return True
            if (index + 1) % block_pages == 0:
                key_bytes, run = prompt.keys[index // block_pages]
                key = Key(key_bytes)
                key.run = run
                block = self._blocks.setdefault(page, Block(key, page, block, now))
                block.seen_at = now
                for queue in self._recent:
                    queue.append((now, block))
        if block:
            block.checkpoint = prompt.checkpoint
            # This puts the prompt last in the order of forgetting.
            self.pages.use(block.last)
            self.pages.release(block.last)
        return True

    def take_due(self, now: float) -> list[Block]:
        """The blocks that were reported lately, and the next of a sweep over all, tails first."""
        due = []
        self._sweep = self._sweep or list(self._blocks.values())
        pieces = 0
        while self._sweep and pieces < _SWEPT_PIECES:
            due.append(block := self._sweep.pop())
            pieces += len(self._space.parts) + len(self._checkpoint_pieces(block))
            self._forget_if_idle(block, now)
        for queue, delay_s in zip(self._recent, _LOOK_AFTER_S, strict=True):
            while queue and queue[0][0] + delay_s <= now:
                due.append(queue.popleft()[1])
        if self._space.needs_checkpoints:
            due = [block for block in due if block.checkpoint is not None]
        return [block for block in dict.fromkeys(due) if self._knows(block)]

    def questions(self, due: Iterable[Block]) -> "Questions":
        questions = Questions()
        for block in due:
            questions.checkpoints[block] = self._checkpoint_pieces(block)
            needed = block.lineage() if self._space.needs_checkpoints else [block]
            for each in takewhile(lambda each: each not in questions.blocks, needed):
                questions.blocks[each] = part_keys([each.key], self._space.parts)
        return questions

    def parents_to_ask(self, questions: "Questions", present: Collection[bytes]) -> list[Block]:
        """llm-d drops an event whose parent it does not know, so a tail waits for its head."""
        parents: dict[Block, None] = {}
        for block in questions.whole(present):
            if block.parent and not block.is_loadable:
                for parent in block.parent.lineage():
                    if parent.is_loadable or parent in parents or parent in questions.blocks:
                        break
                    parents[parent] = None
        return list(parents)

    def settle(self, questions: "Questions", present: Collection[bytes], now: float) -> None:
        whole = set(questions.whole(present))
        if self._space.needs_checkpoints:
            for block in sorted(whole, key=lambda block: block.last.end_token):
                if block.parent and block.parent not in whole:
                    whole.remove(block)
        changed = []
        for block, pieces in questions.checkpoints.items():
            if self._knows(block):
                if is_loadable := block in whole and all(piece in present for piece in pieces):
                    block.seen_at = now
                changed += self._set_loadable(block, is_loadable)
        if changed:
            self._on_change(in_chains(changed))

    def _set_loadable(self, block: Block, is_loadable: bool) -> list[Page]:
        if block.is_loadable == is_loadable:
            return []
        block.is_loadable = is_loadable
        is_alone = block.parent and not self._space.needs_checkpoints
        start_token = block.last.end_token - self._space.block_tokens if is_alone else 0
        pages = list(takewhile(lambda page: page.end_token > start_token, block.last.lineage()))
        if is_loadable:
            self.loadable.update(pages)
            return [page for page in pages if self.loadable[page] == 1]
        self.loadable.subtract(pages)
        gone = [page for page in pages if not self.loadable[page]]
        for page in gone:
            del self.loadable[page]
        return gone

    def _checkpoint_pieces(self, block: Block) -> list[bytes]:
        pieces = []
        for share in block.checkpoint or ():
            keys = [Key(key) for key in share.keys]
            for key in keys:
                key.run = block.key.run
            pieces += part_keys(keys, share.parts)
        return pieces

    def _knows(self, block: Block) -> bool:
        return self._blocks.get(block.last) is block

    def _forget_if_idle(self, block: Block, now: float) -> None:
        if self._knows(block) and not block.is_loadable and now - block.seen_at > KEEP_UNSTORED_S:
            for page in block.last.lineage():
                if page.users or (block.parent and page is block.parent.last):
                    break
                self.pages.forget(page)

    def _on_forget(self, page: Page) -> None:
        if (block := self._blocks.pop(page, None)) and (gone := self._set_loadable(block, False)):
            self._on_change(gone)


class Questions:
    """The pieces, such as one for each KV head, about which the tier is asked in one round."""

    def __init__(self) -> None:
        self.blocks: dict[Block, list[bytes]] = {}
        # Every block that is to be judged is here, in a dense model with no pieces.
        self.checkpoints: dict[Block, list[bytes]] = {}

    def pieces(self) -> list[bytes]:
        lists = [*self.blocks.values(), *self.checkpoints.values()]
        return [piece for pieces in lists for piece in pieces]

    def whole(self, present: Collection[bytes]) -> list[Block]:
        return [
            block
            for block, pieces in self.blocks.items()
            if all(piece in present for piece in pieces)
        ]

    def extend(self, other: "Questions") -> None:
        self.blocks |= other.blocks
        self.checkpoints |= other.checkpoints
