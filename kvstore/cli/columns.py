"""Lays text out for a terminal without ever splitting a word, so that an address can be copied."""

import textwrap
from collections.abc import Iterator, Mapping, Sequence

import click

from kvstore.base.printable import printable

_LABEL_COLUMNS = 13


def wrap(text: str, width: int) -> list[str]:
    """Breaks lines only at spaces. A word that is wider than `width` gets a line of its own."""
    return textwrap.wrap(text, max(width, 1), break_long_words=False, break_on_hyphens=False)


def align(rows: Sequence[Sequence[str]]) -> list[str]:
    """Pads cells into columns. The first row is the heading, and an empty column is left out."""
    columns = [column for column in zip(*rows, strict=True) if any(column[1:])]
    padded = [[cell.ljust(max(map(len, column))) for cell in column] for column in columns]
    return ["  ".join(row).rstrip() for row in zip(*padded, strict=True)]


def labelled(texts: Mapping[str, str], width: int) -> Iterator[str]:
    """Yields each text beside its label, or below a label that leaves it no room."""
    for name, text in texts.items():
        label = printable(name)
        lines = [
            line
            for paragraph in text.split("\n")
            for line in wrap(printable(paragraph), width - _LABEL_COLUMNS)
        ]
        heading = click.style(label, bold=True)
        if lines and len(label) < _LABEL_COLUMNS and _LABEL_COLUMNS + len(lines[0]) <= width:
            heading += " " * (_LABEL_COLUMNS - len(label)) + lines.pop(0)
        yield heading
        for line in lines:
            yield " " * min(_LABEL_COLUMNS, width - len(line)) + line
