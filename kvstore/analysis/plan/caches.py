"""What a model's layers remember, and how much of that vLLM holds and the tier stores."""

import math
from dataclasses import dataclass

# vLLM's pages have this many tokens on a GPU, and the connector's blocks at least this many.
PAGE_TOKENS, MIN_BLOCK_TOKENS = 16, 128


@dataclass(frozen=True)
class Layers:
    """One kind of cache, and how many of a `Model`'s layers have it. A layer may have several.

    `attention` is `full`, `sliding`, `chunked` or `recurrent`. The tier stores a full cache as
    blocks, and the other kinds as checkpoints. A recurrent state counts as a window of one token.
    """

    attention: str
    window_tokens: int
    layers: int
    # What one entry takes in one of these layers.
    kv_bytes: int
    name: str = "GQA"
    # The devices over which an entry can be divided. Further devices hold copies.
    kv_heads: int = 1
    page_tokens: int = PAGE_TOKENS
    # A compressed cache has one entry for several tokens.
    entry_tokens: int = 1
    # Sparse attention keeps every entry, and reads only those of this many tokens.
    chosen_tokens: int = 0
    # The arithmetic of one query with one entry, over all heads.
    prefill_pair_flops: int = 0
    decode_pair_flops: int = 0

    def copies(self, devices: int) -> int:
        return max(devices // self.kv_heads, 1)

    def bytes_of(self, tokens: int) -> int:
        return self.layers * self.kv_bytes * tokens // self.entry_tokens

    def held_tokens(self, tokens: int) -> int:
        """Returns how many tokens of a running request the engine keeps."""
        return min(tokens, self.window_tokens or tokens)

    def seen_tokens(self, tokens: int) -> int:
        """Returns the most that one token attends to."""
        return min(tokens, self.window_tokens or self.chosen_tokens or tokens)

    def stored_tokens(self, tokens: int, block_tokens: int) -> int:
        """Returns how many the connector moves so that a prompt can continue after `tokens`."""
        if self.attention == "full":
            return tokens
        if self.attention == "recurrent":
            return min(tokens, 1)
        needed = min(tokens, self.window_tokens - 1)
        if self.attention == "chunked":
            needed = tokens % self.window_tokens
        piece_tokens = round_up(min(block_tokens, self.window_tokens), self.page_tokens)
        return round_up(needed, piece_tokens)

    def pairs(self, tokens: int) -> int:
        """Returns the pairs of a query and a token that one layer has in a whole prompt."""
        window = self.window_tokens or self.chosen_tokens
        if not window or tokens <= window:
            return tokens * (tokens + 1) // 2
        if self.attention == "chunked":
            return tokens // window * self.pairs(window) + self.pairs(tokens % window)
        return self.pairs(window) + (tokens - window) * window


def find_block_tokens(caches: list[Layers], devices: int, page_tokens: int = PAGE_TOKENS) -> int:
    """Returns the tokens of the connector's block, at whose ends alone a checkpoint can lie."""
    states = [each for each in caches if each.attention == "recurrent"]
    paged = [each for each in caches if each.attention != "recurrent" and each.kv_bytes]
    page_tokens = math.lcm(page_tokens, *(each.page_tokens for each in paged))
    if states and paged:
        # vLLM enlarges the pages of attention until one of them holds a state.
        if any(each.name == "MLA" for each in paged):
            page_tokens = math.lcm(page_tokens, 128)
        state_bytes = max(each.kv_bytes * each.copies(devices) for each in states)
        token_bytes = max(each.kv_bytes * each.copies(devices) for each in paged)
        page_tokens = round_up(state_bytes / token_bytes, page_tokens)
    return round_up(MIN_BLOCK_TOKENS, page_tokens)


def round_up(value: float, multiple: int) -> int:
    return math.ceil(value / multiple) * multiple
