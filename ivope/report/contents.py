"""What a report says, apart from where it is shown. All text here is plain, never markup."""

import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import pandas as pd

from ivope.report.sheet import Sheet, styled
from ivope.report.text import counted as counted


@dataclass
class Table:
    """`name` is ours, and safe in a file name. The page shows `shown` if it is given, and exports hold `frame`."""

    name: str
    title: str
    frame: pd.DataFrame
    caption: str = ""
    shown: pd.DataFrame | None = None
    folded: bool = False


@dataclass
class Chart:
    """A figure, drawn on first use, and the numbers in it."""

    name: str
    title: str
    caption: str
    frame: pd.DataFrame
    draw: Callable[[pd.DataFrame], Sheet]

    @cached_property
    def sheet(self) -> Sheet:
        with styled():
            return self.draw(self.frame)


@dataclass
class Remarks:
    """Sentences about one thing, with its status if it has one. A notebook shows only one that `warns`."""

    title: str
    lines: list[str]
    status: str = ""
    warns: bool = False


Block = Table | Chart | Remarks


@dataclass
class Section:
    """A notebook shows the first section, and any other that `answers`."""

    title: str
    blocks: list[Block]
    answers: bool = False


@dataclass
class Contents:
    """One document's report."""

    title: str
    lead: list[str]
    facts: dict[str, str]
    sections: list[Section]
    source: str = field(default="", kw_only=True)

    def __post_init__(self) -> None:
        self.sections = [section for section in self.sections if section.blocks]

    @property
    def charts(self) -> list[Chart]:
        return [block for section in self.sections for block in section.blocks if isinstance(block, Chart)]

    @property
    def tables(self) -> list[Table]:
        return [block for section in self.sections for block in section.blocks if isinstance(block, Table)]


def number(value: float | None, sign: str = "", digits: int = 4) -> str:
    if value is None or math.isnan(value):
        return ""
    if 10 ** (digits - 1) <= abs(value) < 1e7:
        return f"{value:{sign},.0f}"
    return f"{value:{sign}z#.{digits}g}".rstrip(".") if value else "0"


def settings_table(name: str, title: str, settings: Mapping[str, Any]) -> list[Block]:
    rows = list(_leaves(settings, ""))
    return [Table(name, title, pd.DataFrame(rows, columns=["setting", "value"]))] if rows else []


def _leaves(settings: Mapping[str, Any], prefix: str) -> Iterator[tuple[str, str]]:
    for key, value in settings.items():
        if isinstance(value, Mapping) and any(isinstance(inner, Mapping) for inner in value.values()):
            yield from _leaves(value, f"{prefix}{key}: ")
        elif text := _inline(value):
            yield f"{prefix}{key}", text


def _inline(value: Any) -> str:
    if isinstance(value, Mapping):
        return ", ".join(f"{key} = {text}" for key, inner in value.items() if (text := _inline(inner)))
    if isinstance(value, list):
        return ("; " if any(isinstance(item, Mapping) for item in value) else ", ").join(map(_inline, value))
    return "" if value is None else str(value)
