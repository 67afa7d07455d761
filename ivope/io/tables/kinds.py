"""Tells what a column of text holds, and gives it that type. A column that could be misread is refused."""

import itertools
from contextlib import suppress
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ivope.errors import InputError
from ivope.io.tables import cells
from ivope.io.tables.cells import CURRENCY
from ivope.io.tables.names import spelled

_SAMPLE = 2000
_FEW_LABELS = 50
_DIGITS = r"\d[\d.,' \x{a0}\x{202f}]*"
_PATTERNS = {
    "list": r"^\[[-+\d.\s]",
    "time": r"^\d{4}-\d\d-\d\d([T ]\d|$)",
    "other date": r"^(\d{1,2}[/.-]\d{1,2}[/.-]\d{2,4}|\d{4}/\d\d?/\d\d?|\d{1,2}[ -][A-Za-z]{3,9}[ -]\d{2,4})( |$)",
    "number": rf"^[-+\x{{2212}}]?{CURRENCY}? ?-?(({_DIGITS}|[.,]\d+)([eE][-+]?\d+)?|(?i:inf)) ?{CURRENCY}?$",
    "flag": r"^(?i:true|false)$",
    "amount with a unit": rf"^[-+(]?\D{{0,4}}? ?{_DIGITS}(%|\)| [A-Za-z]{{1,4}})$",
}
_DATES = ("%d %m %Y", "%m %d %Y", "%Y %m %d", "%d %b %Y", "%d %B %Y")
_TIMES = ("", " %H:%M", " %H:%M:%S", " %I:%M %p", " %I:%M:%S %p")
# Among labels, "NA", "None" and "-" may well be labels.
_GAPS = ["", "#N/A", "N/A", "n/a", "NaN", "nan", "NULL", "null", "<NA>", "\\N"]
_REMEDIES = {
    "other date": "the cells do not settle which date that is, so write dates as 2024-12-31",
    "amount with a unit": "write plain numbers",
    "time": "write every date as 2024-12-31 or 2024-12-31 23:59, all with a time zone or none",
}


def kind_of(column: Any, has_types: bool) -> str:
    """What most cells hold: a key of `_PATTERNS`, "text", or "empty".

    With `has_types`, the table could have held numbers, so text is taken for text unless it is plainly not labels.
    """
    if pa.types.is_dictionary(column.type):
        return "text"
    for part in (column.take(np.arange(0, len(column), len(column) // _SAMPLE + 1)), column):
        text = cells.trimmed(part)
        if len(filled := text.filter(pc.invert(cells.blank(text)))):
            break
    else:
        return "text" if pc.any(pc.invert(pc.is_in(text, pa.array([*_GAPS, "NA"], text.type)))).as_py() else "empty"
    kind = next((kind for kind, pattern in _PATTERNS.items() if _share(filled, pattern) > 0.5), "text")
    many = len(pc.unique(filled)) > _FEW_LABELS
    if kind == "flag":
        return "flag" if not has_types and _share(filled, _PATTERNS["flag"]) == 1 else "text"
    if kind == "number" and has_types:
        return "number" if _share(filled, r"^-?\d*[.,]\d") else "text"
    if kind == "amount with a unit" or (has_types and kind != "list"):
        return kind if many else "text"
    return kind


def typed(column: Any, name: str, kind: str, decimal: str, has_types: bool, as_action: bool = False) -> Any:
    """The column as Arrow numbers, flags, times or text, with null for a gap. Numbers must be trimmed already."""
    if kind == "text" and has_types:
        return column
    text = column if kind == "number" else cells.trimmed(column)
    if kind == "empty":
        return pa.chunked_array([pa.nulls(len(text))])
    if kind == "text":
        gaps = pc.is_in(text, pa.array(_GAPS + ["NA"] * as_action, text.type))
        return pa.chunked_array([pc.if_else(gaps, None, text)])
    if kind == "number":
        try:
            return pa.chunked_array([pa.array(cells.numbers(text, name, decimal, gaps=True), from_pandas=True)])
        except InputError as error:
            raise InputError(f"{error}; or name a column of labels in {spelled('categorical')}") from None
    text = pc.if_else(cells.blank(text), None, text)
    if kind == "other date" and (times := _local_dates(text)) is not None:
        return times
    casts = {"flag": [pa.bool_()], "time": [pa.timestamp("ns"), pa.timestamp("ns", "UTC")]}
    for target in casts.get(kind, []):
        with suppress(pa.ArrowInvalid):
            return pa.chunked_array([text.cast(target)])
    odd = ~np.asarray(pc.match_substring_regex(text, _PATTERNS[kind]).fill_null(True))
    row = int(odd.argmax()) if kind in casts and odd.any() else pc.index(text.is_valid(), True).as_py()
    raise InputError(
        f"{name!r} holds {text[row].as_py()!r:.60} at row {row} (counting from 0); "
        f"{_REMEDIES.get(kind, 'write true or false')}, or name a column of labels in {spelled('categorical')}"
    )


def _local_dates(text: Any) -> Any:
    """Dates as a spreadsheet writes them, if only one order of day and month fits every cell."""
    import pandas as pd

    encoded = pc.replace_substring_regex(text, r"[/.-]", " ").dictionary_encode()
    written, readings = encoded.dictionary.to_pandas(), []
    for date, time in itertools.product(_DATES, _TIMES):
        with suppress(ValueError):
            readings.append(pd.to_datetime(written, format=date + time))
    if not readings or not all(reading.equals(readings[0]) for reading in readings):
        return None
    return pa.chunked_array([pa.array(readings[0]).take(encoded.indices)])


def _share(text: Any, pattern: str) -> float:
    return float(pc.mean(pc.match_substring_regex(text, pattern)).as_py())
