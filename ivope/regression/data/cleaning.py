"""Leaves out the rows that are not data: those with a missing value, and a spreadsheet's totals."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import scipy.sparse

from ivope.errors import InputError
from ivope.regression.data.encoding import is_table, numbers
from ivope.regression.data.inputs import Piece, check_given, check_length, check_order, label_columns
from ivope.regression.data.total_rows import total_rows

LABELS = "cluster", "absorb"
MOST_SUMMED_COLUMNS = 32


@dataclass
class Cleaner:
    """Takes the pieces of one regression in turn, and counts what it leaves out."""

    refuse_missing: bool = False
    seen: int = 0
    missing: int = 0
    by_column: Counter[str] = field(default_factory=Counter)
    totals: list[int] = field(default_factory=list)

    def __call__(self, piece: Piece) -> Piece:
        check_given(piece)
        check_order(piece)
        given = {name: _plain(name, value) for name, value in piece.items() if value is not None}
        count = given["y"].shape[0]
        for name, value in given.items():
            for part in value if name in LABELS else [value]:
                check_length(name, part.shape[0], count)
        totals = total_rows([column for value in given.values() for column in _number_columns(value)])
        kept = np.ones(count, bool)
        kept[totals] = False
        gaps = {label: rows & kept for name, value in given.items() for label, rows in _gaps(name, value)}
        for label, rows in gaps.items():
            if self.refuse_missing and rows.any():
                raise InputError(
                    f"{label} is empty or NaN at row {self.seen + rows.argmax()} (counting from 0); fill it in, or "
                    'let missing="drop" leave such rows out'
                )
            self.by_column[label] += int(rows.sum())
            kept &= ~rows
        first, self.seen = self.seen, self.seen + count
        self.totals += [first + row for row in totals]
        self.missing += count - len(totals) - int(kept.sum())
        if kept.all():
            return given | {"row": range(first, self.seen)}
        return {name: _taken(value, kept) for name, value in given.items()} | {"row": first + np.flatnonzero(kept)}

    def pieces(self, pieces: Iterator[Piece]) -> Iterator[Piece]:
        """Those that have rows left."""
        yield from (piece for piece in map(self, pieces) if len(piece["row"]))
        if self.seen == self.missing + len(self.totals):
            raise InputError(f"every row has a missing value ({self._columns}); leave out the emptiest columns")

    @property
    def notes(self) -> list[str]:
        notes = []
        if self.missing:
            notes.append(f"Left out {self.missing:,} of {self.seen:,} rows for missing values ({self._columns}).")
        if self.totals:
            rows = ", ".join(map(str, self.totals[:8])) + " and more" * (len(self.totals) > 8)
            notes.append(f"Left out as a total of other rows: row {rows} (counting from 0).")
        return notes

    @property
    def _columns(self) -> str:
        return ", ".join(f"{count:,} in {label}" for label, count in (+self.by_column).most_common(5))


def _plain(name: str, value: Any) -> Any:
    """Columns of labels, an Arrow table, or a matrix."""
    if name in LABELS:
        return label_columns(name, value)
    if not is_table(value):
        return numbers(name, value)
    from ivope.regression.data.categories import as_table

    return as_table(name, value)


def _number_columns(value: Any) -> list[np.ndarray]:
    if isinstance(value, list) or scipy.sparse.issparse(value):
        return []
    if isinstance(value, np.ndarray):
        return list(value.T) if value.ndim == 2 and value.shape[1] <= MOST_SUMMED_COLUMNS else []
    from ivope.regression.data.categories import floats, is_number

    return [floats(column) for column in value.columns[:MOST_SUMMED_COLUMNS] if is_number(column.type)]


def _gaps(name: str, value: Any) -> Iterator[tuple[str, Any]]:
    """For the argument, or each of its named columns, that has missing values: which rows."""
    if isinstance(value, list):
        import pandas as pd

        yield name, np.any([pd.isna(column) for column in value], 0)
    elif scipy.sparse.issparse(value):
        if np.isnan(value.data.sum()):
            rows = np.searchsorted(value.indptr, np.flatnonzero(np.isnan(value.data)), "right") - 1
            yield name, np.isin(np.arange(value.shape[0]), rows)
    elif isinstance(value, np.ndarray):
        if np.isnan(value.min()):
            yield name, np.isnan(value).reshape(len(value), -1).any(1)
    else:
        for own, column in zip(value.column_names, value.columns, strict=True):
            if (rows := column.is_null(nan_is_null=True).to_numpy()).any():
                yield repr(own), rows


def _taken(value: Any, kept: np.ndarray) -> Any:
    if isinstance(value, list):
        return [column[kept] for column in value]
    return value[kept] if isinstance(value, np.ndarray) or scipy.sparse.issparse(value) else value.filter(kept)
