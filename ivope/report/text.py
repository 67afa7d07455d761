"""Plain text. No markup is interpreted, so users' names appear as typed."""

import textwrap
from collections.abc import Iterable, Sequence
from typing import Any

from rich.cells import cell_len

WIDTH = 110


def printable(text: str) -> str:
    """Control characters are spelled out, so that a name cannot drive the terminal."""
    return "".join(letter if letter.isprintable() else repr(letter)[1:-1] for letter in text)


def aligned(rows: Sequence[Sequence[str]], left: Sequence[int]) -> list[str]:
    """Lines of columns, which are flush right unless their number is in `left`."""
    cells = [[printable(cell) for cell in row] for row in rows]
    widths = [max(map(cell_len, column)) for column in zip(*cells, strict=True)]

    def padded(index: int, cell: str) -> str:
        space = " " * (widths[index] - cell_len(cell))
        return cell + space if index in left else space + cell

    return ["  ".join(padded(index, cell) for index, cell in enumerate(row)).rstrip() for row in cells]


def wrapped(paragraphs: Iterable[str]) -> list[str]:
    options: dict[str, Any] = {"subsequent_indent": "    ", "break_long_words": False, "break_on_hyphens": False}
    return [textwrap.fill(printable(text), WIDTH, **options) for text in paragraphs]


def counted(count: int, one: str, many: str = "") -> str:
    return f"{count:,} {one if count == 1 else many or one + 's'}"
