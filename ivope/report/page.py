"""Reports as HTML: one self-contained page with no scripts, or a fragment for a notebook."""

import base64
import numbers
import re
from collections.abc import Sequence
from functools import cache
from typing import Any

import jinja2
import pandas as pd
from markupsafe import Markup

import ivope
from ivope.files import PathLike, atomic_path
from ivope.report import exports
from ivope.report.contents import Contents, Table, number
from ivope.report.documents import contents_of
from ivope.report.text import printable

MOST_ROWS = 200
_MEDIA = {"png": "image/png", "svg": "image/svg+xml", "csv": "text/csv;charset=utf-8"}
_FIGURES = re.compile(r"(baseline|unknown)?$|[-+]?(\d|inf)")


def html(reports: Sequence[Contents], title: str | None = None) -> str:
    title = title or (reports[0].title if len(reports) == 1 else "Results")
    parts = list(zip(exports.prefixes(reports), reports, strict=True))
    return _templates().get_template("page.html").render(title=title, parts=parts, version=ivope.__version__)


def save(reports: Sequence[Contents], path: PathLike, title: str | None = None) -> None:
    with atomic_path(path) as scratch:
        scratch.write_text(html(reports, title), encoding="utf-8")


def notebook_html(document: dict[str, Any]) -> str:
    """The answer and any flags, in the notebook's own colours."""
    return _templates().get_template("notebook.html").render(contents=contents_of(document))


@cache
def _templates() -> jinja2.Environment:
    templates = jinja2.Environment(
        loader=jinja2.PackageLoader("ivope.report"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        finalize=lambda value: printable(value) if type(value) is str else value,
    )
    templates.filters |= {"uri": _uri, "files": exports.files_of, "grid": _grid, "kind": lambda it: type(it).__name__}
    return templates


def _uri(data: bytes, suffix: str) -> Markup:
    return Markup(f"data:{_MEDIA[suffix]};base64,{base64.b64encode(data).decode()}")


def _grid(table: Table) -> dict[str, Any]:
    """A table's cells as text, and which of its columns hold figures."""
    whole = table.frame if table.shown is None else table.shown
    frame = whole.head(MOST_ROWS)
    columns = [[_cell(value) for value in column] for _, column in frame.items()]
    return {
        "header": list(map(str, frame.columns)),
        "figures": [
            index > 0 and frame.columns[0] != "setting" and all(map(_FIGURES.match, column))
            for index, column in enumerate(columns)
        ],
        "rows": list(zip(*columns, strict=True)),
        "left_out": len(whole) - len(frame),
    }


def _cell(value: Any) -> str:
    if isinstance(value, bool | str | list | dict):
        return str(value)
    if pd.isna(value):
        return ""
    return f"{value:,}" if isinstance(value, numbers.Integral) else number(value)
