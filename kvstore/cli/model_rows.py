"""How `kvstore status` and `top` show each model, and the causes of hits and misses."""

from collections.abc import Iterator, Mapping, Sequence

import click

from kvstore.analysis.model_usage import ModelUsage
from kvstore.base.printable import printable
from kvstore.base.token_causes import TokenCause
from kvstore.base.units import format_size
from kvstore.cli.columns import align

_TIERS = ("memory", "disk", "backing")


def model_lines(models: Sequence[ModelUsage], width: int) -> Iterator[str]:
    """Yields a row for each model. If the rows are too wide, each name goes above its figures."""
    names = [printable(each.name) or "(no name)" for each in models]
    figures = [[*map(str.capitalize, _TIERS), "Tokens stored", "Prompt tokens", "Hit"]]
    for each in models:
        sizes = [each.bytes_by_tier.get(tier) for tier in _TIERS]
        figures.append(
            [
                *(format_size(size_bytes) if size_bytes else "" for size_bytes in sizes),
                "" if each.stored_tokens is None else f"{each.stored_tokens:,}",
                f"{each.prompt_tokens:,}" if each.prompt_tokens else "",
                "" if each.hit_rate is None else f"{each.hit_rate:.0%}",
            ]
        )
    heading, *rows = align([[n, *f] for n, f in zip(["Model", *names], figures, strict=True)])
    if max(map(len, (heading, *rows))) > width:
        heading, *indented = (f"  {line}" for line in align(figures))
        rows = [line for pair in zip(names, indented, strict=True) for line in pair]
    yield click.style(heading, bold=True)
    yield from rows


def cause_texts(tokens_by_cause: Mapping[str, int]) -> dict[str, str]:
    """Gives each cause's share of the prompt tokens, under a label for hits and one for misses."""
    total, texts = sum(tokens_by_cause.values()), dict[str, list[str]]()
    for name, tokens in tokens_by_cause.items():
        label = "Tokens hit" if TokenCause[name.upper()].is_hit else "Computed"
        texts.setdefault(label, []).append(f"{name} {tokens / total:.1%}")
    return {label: ", ".join(shares) for label, shares in texts.items()}
