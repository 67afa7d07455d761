"""Turns cells of text into numbers. A cell that could mean two numbers is refused, never guessed."""

import re
from contextlib import suppress
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ivope.errors import InputError
from ivope.io.tables.names import spelled

_WORDS = {"true": "1", "t": "1", "yes": "1", "y": "1", "false": "0", "f": "0", "no": "0", "n": "0"}
_BLANKS = ["", "na", "n/a", "#n/a", "nan", "null", "none", "<na>", "\\n", "-"]
_NUMBER = r"^[+-]?(\d+\.?\d*|\.\d+)([eE][+-]?\d+)?$"
CURRENCY = "[$\N{EURO SIGN}\N{POUND SIGN}\N{YEN SIGN}\N{INDIAN RUPEE SIGN}]"
_OTHER_MARK = {".": ",", ",": "."}


def missing(name: str, row: int) -> InputError:
    return InputError(
        f"{name!r} is empty or NaN at row {row} (counting from 0); fill it in or drop that row, or in a log its episode"
    )


def trimmed(column: Any) -> Any:
    text = pc.utf8_trim_whitespace(column.cast(pa.large_string()).fill_null(""))
    return text.combine_chunks() if isinstance(text, pa.ChunkedArray) else text


def decimal_mark(columns: dict[str, Any], separator: str) -> str:
    """The mark that the cells prove to be the decimal one: 0,5 and 1.234,5 prove the comma, and 1,234 nothing."""
    proofs: dict[str, str] = {}
    doubts: dict[str, str] = {}
    for name, column in columns.items():
        for mark in (mark for mark in ".," if mark not in proofs):
            marked = column.filter(pc.and_not(pc.match_substring(column, mark), pc.starts_with(column, "[")))
            marked = pc.replace_substring_regex(marked, rf"\s*{CURRENCY}\s*", "")
            decimals = _matches(marked, rf"^[^a-zA-Z]*\{mark}\d+([eE][+-]?\d+)?$")
            grouped = _matches(marked, rf"^[+-]?[1-9]\d{{0,2}}(\{mark}\d{{3}})+$")
            for found, rows in ((proofs, decimals & ~grouped), (doubts, grouped)):
                if rows.any():
                    found.setdefault(mark, f"{marked[int(rows.argmax())].as_py()!r} in {name!r}")
    if len(proofs) == 2:
        raise InputError(f"it mixes decimal points ({proofs['.']}) with decimal commas ({proofs[',']}); use one")
    if proofs:
        return next(iter(proofs))
    doubt = doubts.get(",") or (doubts.get(".") if separator == ";" else None)
    if doubt:
        raise InputError(
            f"{doubt} may have a decimal mark or a thousands mark; give '.' or ',' as {spelled('decimal')}"
        )
    return "."


def numbers(column: Any, name: str, decimal: str, gaps: bool = False) -> np.ndarray:
    """[n], or [n, k] for cells such as "[0.1, 0.2]". Integers if every cell is written as one.

    With `gaps`, a blank cell is NaN and not an error.
    """
    if len(column) and column[0].as_py().startswith("["):
        return _vectors(column, name)
    # A cast that fails is slow, so the first cells are tried first.
    if decimal == "." and _cast(column[:1000]) is not None and (values := _cast(column)) is not None:
        return values
    if gaps and (empty := np.asarray(blank(column))).any():
        return np.where(empty, np.nan, numbers(pc.if_else(empty, "0", column), name, decimal))
    _refuse_blanks(column, name)
    text = pc.replace_substring(pc.utf8_lower(column), "\N{MINUS SIGN}", "-")
    if sign := re.search(CURRENCY, text[int(_matches(text, CURRENCY).argmax())].as_py()):  # one currency throughout
        text = pc.replace_substring_regex(text, rf"\s*[{sign[0]}]\s*", "")
    words = pc.index_in(text, pa.array(list(_WORDS), text.type))
    text = pc.coalesce(pa.array(list(_WORDS.values()), text.type).take(words), text)
    thousands = f"[{re.escape(_OTHER_MARK[decimal])} '\N{NO-BREAK SPACE}\N{NARROW NO-BREAK SPACE}]"
    grouped = _matches(text, rf"^[+-]?[1-9]\d{{0,2}}({thousands}\d{{3}})+(\{decimal}\d*)?$")
    text = pc.if_else(grouped, pc.replace_substring_regex(text, thousands, ""), text)
    stray_mark = _matches(text, re.escape(_OTHER_MARK[decimal]))
    text = pc.utf8_ltrim(pc.replace_substring(text, decimal, "."), "+")
    if (bad := stray_mark | ~_matches(text, _NUMBER)).any():
        raise _not_a_number(column, name, int(bad.argmax()))
    return np.asarray(_cast(text))


def times(column: Any, name: str, decimal: str) -> np.ndarray:
    """Numbers, or ISO 8601 times."""
    for zone in (None, "UTC"):
        with suppress(pa.ArrowInvalid):
            return np.array(column.cast(pa.timestamp("ns", zone)).cast(pa.int64()))
    try:
        return numbers(column, name, decimal)
    except InputError as error:
        raise InputError(f"{error}; or pass '' as {spelled('step')} if it does not order the rows") from None


def ids(column: Any, name: str) -> np.ndarray:
    """Whole numbers as they are, and other ids numbered in order of appearance."""
    _refuse_blanks(column, name)
    if _matches(column, r"^-?\d{1,15}([.,]0{1,2})?$").all():
        return np.array(pc.replace_substring_regex(column, r"[.,]0+$", "").cast(pa.int64()))
    return np.array(column.dictionary_encode().indices, dtype=np.int64)


def _vectors(column: Any, name: str) -> np.ndarray:
    lists = pc.split_pattern_regex(pc.utf8_trim(column, "[] \t\r\n"), r"\s*,\s*|\s+")
    lengths = pc.list_value_length(lists).to_numpy()
    if (ragged := lengths != lengths[0]).any():
        raise InputError(f"the lists in {name!r} change length at row {ragged.argmax()}")
    items = lists.flatten()
    bad = ~_matches(items, _NUMBER).reshape(len(column), -1).all(axis=1) | ~_matches(column, r"^\[[^\[\]]*\]$")
    if bad.any():
        raise _not_a_number(column, name, int(bad.argmax()))
    return np.asarray(_cast(items)).reshape(len(column), -1)


def _cast(text: Any) -> np.ndarray | None:
    try:
        values = np.array(text.cast(pa.float64()))
    except pa.ArrowInvalid:
        return None
    whole = (np.abs(values) < 2**53).all() and (values == np.rint(values)).all() and not _matches(text, r"[.eE]").any()
    return values.astype(np.int64) if whole else values


def _matches(column: Any, pattern: str) -> np.ndarray:
    return np.array(pc.match_substring_regex(column, pattern), dtype=bool)


def blank(column: Any) -> Any:
    return pc.is_in(pc.utf8_lower(column), pa.array(_BLANKS, column.type))


def _refuse_blanks(column: Any, name: str) -> None:
    row = pc.index(blank(column), True).as_py()
    if row >= 0:
        raise missing(name, row)


def _not_a_number(column: Any, name: str, row: int) -> InputError:
    return InputError(
        f"{name!r} holds {column[row].as_py()!r:.60} at row {row} (counting from 0), which is not a number; "
        "write plain numbers, and true or false for flags"
    )
