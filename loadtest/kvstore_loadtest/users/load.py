"""The options that our users add to Locust's command line and web page."""

import secrets
from argparse import Namespace
from dataclasses import dataclass, field, fields
from typing import Any, Self

from kvstore.base.limits import MAX_BLOCK_BYTES
from kvstore.base.units import format_size, parse_size
from kvstore.client.connection_pool import TRANSPORTS
from kvstore.wire.address import Address
from kvstore_loadtest.endpoint import MAX_PROMPT_TOKENS

BLOCK_TOKENS = 128
# The page's form and the command line must show the same one.
_NEW_SEED = secrets.randbelow(1 << 31)


def _option(default: object, text: str, *within: float, **more: object) -> Any:
    return field(default=default, metadata={"within": within, "argument": {"help": text, **more}})


@dataclass(frozen=True)
class Load:
    model: str = _option("", "As it is served. By default the first that is.")
    seed: int = _option(_NEW_SEED, "Of all prompts. By default a new one.", 0, (1 << 32) - 1)
    prompt_tokens: int = _option(
        2048, "Of a document, and of a conversation's own text.", BLOCK_TOKENS, MAX_PROMPT_TOKENS
    )
    answer_tokens: int = _option(64, "The most in an answer.", 1, MAX_PROMPT_TOKENS)
    documents: int = _option(16, "How many all users share.", 1, 1 << 32)
    turns: int = _option(8, "Of a chat or an agent's loop.", 1, 1000)
    think_s: float = _option(5.0, "A person's mean pause. A machine takes a tenth.", 0, 3600)
    trace: str = _option("", "A file in Mooncake's format.", include_in_web_ui=False)
    trace_speed: float = _option(1.0, "2 replays it in half the time.", 1e-3, 1e6)
    trace_scale: float = _option(1.0, "0.5 halves its prompts and answers.", 1 / 256, 1)
    tier: str = _option("", "HOST:PORT of any shard.")
    transport: str = _option("auto", "To the tier.", choices=TRANSPORTS)
    block_size: str = _option("1MiB", f"What the Tier user stores for {BLOCK_TOKENS} tokens.")

    @classmethod
    def add_to(cls, parser: Any) -> None:
        for each in fields(cls):
            parser.add_argument(
                _flag(each.name), type=each.type, default=each.default, **each.metadata["argument"]
            )

    @classmethod
    def of(cls, options: Namespace | None) -> Self:
        """Checked here and not by the parser, which the web page goes around."""
        load = cls(**{each.name: getattr(options, each.name) for each in fields(cls)})
        for each in fields(cls):
            value, within = getattr(load, each.name), each.metadata["within"]
            if within and not within[0] <= value <= within[1]:
                least, most = within
                raise ValueError(f"{_flag(each.name)} must be from {least} to {most}, not {value}")
        if load.tier:
            Address.parse(load.tier)
            if not 0 < load.block_bytes * load.blocks <= MAX_BLOCK_BYTES:
                raise ValueError(
                    f"{load.blocks} blocks of {load.block_size} must come to more than nothing and "
                    f"at most {format_size(MAX_BLOCK_BYTES)}, as each user holds them in memory"
                )
        return load

    @property
    def block_bytes(self) -> int:
        return parse_size(self.block_size)

    @property
    def blocks(self) -> int:
        return self.prompt_tokens // BLOCK_TOKENS


def _flag(name: str) -> str:
    return "--" + name.replace("_", "-")
