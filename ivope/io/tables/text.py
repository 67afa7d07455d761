"""Text tables: CSV, TSV and JSON Lines, plain or compressed."""

import csv
import io
from collections.abc import Iterable
from itertools import islice
from pathlib import Path
from typing import Any, Protocol

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
import pyarrow.json

from ivope.errors import InputError
from ivope.io.tables.arrow import open_file
from ivope.io.tables.names import listed, plain, spelled

_SEPARATORS = ",;\t| "
_CODECS = {".gz": "gzip", ".bz2": "bz2", ".zst": "zstd", ".lz4": "lz4"}
_HEAD_LINES = 100
_BLOCK_BYTES = 1 << 24


class Budget(Protocol):
    def check(self, size: int) -> None: ...
    def spend(self, size: int) -> None: ...


def read_cells(path: Path, encoding: str, budget: Budget, landmarks: list[str], option: str) -> tuple[pa.Table, str]:
    """The table and its separator. Its header holds one of the names in `landmarks`, which `option` sets."""
    budget.check(path.stat().st_size)
    try:
        content = _utf8(path, encoding, budget)
    except LookupError:
        raise InputError(f"{spelled('encoding')} is {encoding!r}, which is no text encoding") from None
    except UnicodeError:
        raise InputError(
            f"it is not {encoding} text, nor a binary kind of log. If it is a table, save it as UTF-8 or give "
            f"{spelled('encoding')}, such as utf-16 or cp1252"
        ) from None
    head = content[:_BLOCK_BYTES].to_pybytes()
    if head.lstrip().startswith(b"{") or {".json", ".jsonl", ".ndjson"} & set(path.suffixes):
        return _json_lines(content), ","
    return _delimited(content, head, landmarks, option)


def _utf8(path: Path, encoding: str, budget: Budget) -> pa.Buffer:
    """The file as UTF-8 with plain line ends. Counted as it is read, since a compressed file declares no size."""
    content = pa.BufferOutputStream()
    with io.TextIOWrapper(pa.input_stream(open_file(path), _CODECS.get(path.suffix)), encoding=encoding) as file:
        while block := file.read(_BLOCK_BYTES):
            budget.spend(len(block))
            content.write((block if content.tell() else block.removeprefix("\ufeff")).encode())
    return content.getvalue()


def _json_lines(content: pa.Buffer) -> pa.Table:
    try:
        return pyarrow.json.read_json(pa.BufferReader(content), pyarrow.json.ReadOptions(block_size=_BLOCK_BYTES))
    except pa.ArrowInvalid as error:
        raise InputError(
            "JSON Lines needs one JSON object a line, with no enclosing array, comments or NaN, and one type of value "
            f"under each key, as to_json(orient='records', lines=True) writes. The parser said: {error!s:.300}"
        ) from None


def _delimited(content: pa.Buffer, head: bytes, landmarks: list[str], option: str) -> tuple[pa.Table, str]:
    """The rows below the header that are not blank, with every cell as text."""
    lines = list(islice(io.BytesIO(head), _HEAD_LINES))
    line, separator, names = _header((each.decode(errors="replace") for each in lines), landmarks, option)
    ragged = []

    def skip_blank(row: Any) -> str:
        if row.text.strip(_SEPARATORS + '"\x1a'):
            ragged.append(row)
        return "error" if ragged else "skip"

    below = content[sum(map(len, lines[: line + 1])) :]
    if not below.size:
        raise InputError("it has no rows below its header")
    places = [str(place) for place in range(len(names))]
    try:
        table = pyarrow.csv.read_csv(
            pa.BufferReader(below),
            pyarrow.csv.ReadOptions(column_names=places, block_size=_BLOCK_BYTES, use_threads=False),
            pyarrow.csv.ParseOptions(delimiter=separator, newlines_in_values=True, invalid_row_handler=skip_blank),
            pyarrow.csv.ConvertOptions(column_types=dict.fromkeys(places, pa.string())),
        )
    except pa.ArrowInvalid:
        if not ragged:
            raise
        raise InputError(
            f"the header has {len(names)} cells, but the line {ragged[0].text!r:.80} has {ragged[0].actual_columns}; "
            "complete or remove it, and quote any cell that holds the separator"
        ) from None
    empty = np.arange(len(table))  # narrowed by each column in turn, so usually settled by the first
    for column in table.columns:
        empty = empty[np.asarray(pc.equal(pc.utf8_trim_whitespace(column.take(empty)), ""))] if len(empty) else empty
    table = table.take(np.delete(np.arange(len(table)), empty)) if len(empty) else table
    return table.rename_columns(names), separator


def _header(lines: Iterable[str], landmarks: list[str], option: str) -> tuple[int, str, list[str]]:
    """The header is the widest early line with a landmark, which passes over titles and shows the separator."""
    wanted = set(map(plain, landmarks))
    widest: list[str] = []
    found = []
    for number, line in enumerate(lines):
        for rank, separator in enumerate(_SEPARATORS):
            names = [name.strip() for name in next(csv.reader([line], delimiter=separator), [])]
            widest = max(widest, names, key=len) if separator != " " else widest
            if len(names) >= 3 and wanted & set(map(plain, names)):
                found.append((separator == " ", -sum(map(bool, names)), number, rank, names))
    if not found:
        raise InputError(
            f"none of its first {_HEAD_LINES} lines is a header with a column {landmarks[0]!r}; add a "
            f"header, or name the column with {option}. The widest line holds {listed(widest)}"
        )
    *_, number, rank, names = min(found)
    return number, _SEPARATORS[rank], names
