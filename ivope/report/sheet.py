"""A figure of equal panels. Each keeps within its own cell, so a page can cut them apart and reflow them."""

import io
import math
import textwrap
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import matplotlib.style
import numpy as np
from matplotlib import ticker
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from ivope.ope.evaluators.names import METHODS
from ivope.report.text import printable

INK, GREY, BLUE, AMBER = "#1f2933", "#7b8794", "#1f6fb2", "#c77700"
COLOURS = [INK, BLUE, "#e08a00", "#1a9469", "#9558b2", "#d1403f", "#45b1d8", "#8c613c", "#e377c2", "#9a9a1f"]
GLYPHS = {"o": "●", "s": "■", "^": "▲", "D": "◆", "v": "▼", "|": "┃", "": ""}
# An estimator looks the same in every figure.
ESTIMATORS = list(METHODS)

_STYLE: Any = {
    "text.parse_math": False,  # a `$` in a name is a dollar
    "svg.fonttype": "none",
    "svg.hashsalt": "ivope",
    "font.size": 9,
    "font.sans-serif": ["DejaVu Sans", "Verdana"],
    "text.color": INK,
    "axes.titlesize": 10,
    "axes.titleweight": "bold",
    "axes.titlelocation": "left",
    "axes.titley": 1.0,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.edgecolor": GREY,
    "axes.grid": True,
    "axes.axisbelow": True,
    "grid.color": "#e9edf1",
    "xtick.major.size": 0,
    "ytick.major.size": 0,
    "lines.linewidth": 1.5,
    "lines.markersize": 5,
}


@contextmanager
def styled() -> Iterator[None]:
    """Our style, whatever the caller's is, and theirs again afterwards."""
    with matplotlib.style.context(["default", _STYLE]), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")
        yield


@dataclass(frozen=True)
class Key:
    """How one series looks, and its entry in the legend."""

    label: str
    colour: str
    marker: str = "o"
    line: str = ""
    hollow: bool = False

    @property
    def style(self) -> dict[str, Any]:
        face = "white" if self.hollow else self.colour
        return {"color": self.colour, "marker": self.marker, "linestyle": self.line, "markerfacecolor": face}

    @property
    def glyph(self) -> str:
        return "○" if self.hollow else GLYPHS[self.marker]


def keys_for(names: Sequence[str], line: str = "", known: Sequence[str] = ESTIMATORS) -> dict[str, Key]:
    """A key for each name. Those in `known` take their usual look, and the rest take what is left."""
    taken = {name: known.index(name) for name in names if name in known}
    free = (index for index in range(len(names) + len(known)) if index not in taken.values())
    places = {name: taken[name] if name in taken else next(free) for name in dict.fromkeys(names)}
    return {
        name: Key(name, COLOURS[place % len(COLOURS)], "os^Dv"[(place + place // len(COLOURS)) % 5], line)
        for name, place in places.items()
    }


def short(text: object, most: int = 24) -> str:
    """Checkpoints' names differ at their ends, so a long one loses its middle."""
    whole = printable(str(text))
    return whole if len(whole) <= most else f"{whole[: most // 3]}…{whole[most // 3 + 1 - most :]}"


def margin_for(labels: Sequence[object]) -> float:
    """Inches to the left of a panel whose rows have these labels."""
    return 0.3 + 0.078 * max(len(short(label)) for label in labels)


class Sheet:
    """Sizes are in inches. The legend and the `note` lie below the panels, for those who see the file alone."""

    def __init__(
        self,
        titles: Sequence[str],
        keys: Sequence[Key],
        *,
        size: tuple[float, float] = (3.7, 3.0),
        columns: int = 3,
        left: float = 0.75,
        note: str = "",
    ) -> None:
        self.titles, self.keys, self.columns = list(titles), list(keys), columns
        self.width, self.height = size
        across = min(columns, len(titles))
        whole = across * self.width
        labels = [short(key.label, 40) for key in keys]
        per_line = max(1, int(whole / (0.6 + 0.075 * max(map(len, labels), default=0))))
        lines = math.ceil(len(keys) / per_line)
        note = textwrap.fill(note, int(16 * whole))
        below = 0.13 * note.count("\n") + 0.25 * bool(note)
        self.size = whole, math.ceil(len(titles) / across) * self.height + 0.22 * lines + 0.15 + below
        self.figure = Figure(figsize=self.size)
        self.corners = [(i % across * self.width, i // across * self.height) for i in range(len(titles))]
        self.panels = [self._panel(title, x, y, left) for title, (x, y) in zip(titles, self.corners, strict=True)]
        if keys:
            handles = [Line2D([], [], **key.style) for key in keys]
            place: Any = {"loc": "lower center", "bbox_to_anchor": (0.5, below / self.size[1]), "frameon": False}
            self.figure.legend(handles, labels, ncols=math.ceil(len(keys) / lines), **place)
        self.figure.text(0.5, 0.08 / self.size[1], note, ha="center", va="bottom", size=7.5, color=GREY)

    def _panel(self, title: str, x: float, y: float, left: float) -> Axes:
        across, down = self.size
        width, height = self.width - left - 0.22, self.height - 0.92
        axes = self.figure.add_axes(
            ((x + left) / across, 1 - (y + 0.36 + height) / down, width / across, height / down)
        )
        axes.set_title(short(title, int(11.5 * width)))
        # Fixed places save measuring every tick label, which is a third of the time to draw.
        axes.xaxis.set_label_coords(0.5, -0.28 / height)
        axes.yaxis.set_label_coords(-0.56 / width, 0.5)
        axes.locator_params(nbins=5)
        return axes

    @cached_property
    def png(self) -> bytes:
        return self._saved("png", dpi=150, metadata={"Software": None}, pil_kwargs={"compress_level": 3})

    @cached_property
    def svg(self) -> bytes:
        return self._saved("svg", metadata=dict.fromkeys(["Date", "Creator", "Format", "Type"]))

    def _saved(self, kind: str, **options: Any) -> bytes:
        file = io.BytesIO()
        with styled():
            self.figure.savefig(file, format=kind, **options)
        return file.getvalue()


def log_scale(axes: Axes, which: str, values: Any, decades: int = 6) -> float:
    """Fits a log scale to `values`, down `decades` from the top. Returns its floor, where smaller ones are drawn."""
    values = np.asarray(values, float)
    values = values[np.isfinite(values)]
    high = values.max(initial=0.0) or 1.0
    # One diverged value must not push the typical ones below the floor.
    typical = np.median(values[values > 0]) if values.any() else high
    low = max(values.min(initial=high), 10.0 ** round(math.log10(min(high / 10**decades, typical / 100))))
    pad = max(1.4, (high / low) ** 0.05, 2.5 / math.sqrt(high / low))
    axes.set(**{f"{which}scale": "log", f"{which}lim": (low / pad, high * pad)})
    axis: Axis = getattr(axes, f"{which}axis")
    axis.set_major_locator(ticker.LogLocator(subs=(1, 2, 5) if high / low < 30 else (1,), numticks=10))
    raised = bool((values < low).any())
    axis.set_major_formatter(lambda tick, _: "≤" * (raised and math.isclose(tick, low)) + f"{tick:g}")
    axis.set_minor_locator(ticker.NullLocator())
    return low


def name_rows(axes: Axes, labels: Sequence[object]) -> None:
    """One row for each label, from the top down."""
    axes.set_yticks(range(len(labels)), [short(label) for label in labels])
    axes.set_ylim(len(labels) - 0.5, -0.5)
    axes.grid(False, axis="y")
    axes.spines["left"].set_visible(False)


def rows_height(count: int) -> float:
    return 1.05 + 0.27 * max(count, 2)
