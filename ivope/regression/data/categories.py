"""The columns of a table: numbers as they are, and categories or lists of categories as indicators."""

import itertools
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import scipy.sparse

from ivope.errors import InputError

# A number, perhaps with a currency or a unit, or a word beside one that has decimals.
NUMBER = r"^[\s(+\-\x{2212}\p{Sc}]*[\p{Nd}.,' ]*\p{Nd}[\p{Nd}.,' ]*([eE][+-]?\d+)?[^\d]{0,8}$|^\D{0,5}\d+[.,]\d+$"


@dataclass(frozen=True, eq=False)
class Column:
    """A column of numbers has no `levels`. The first `dropped` levels are the reference, and get no indicator."""

    name: str
    levels: list[str] | None = None
    dropped: int = 0

    @property
    def names(self) -> list[str]:
        return [self.name] if self.levels is None else [f"{self.name}={level}" for level in self.levels[self.dropped :]]

    def shift(self, table: pa.Table) -> np.ndarray:
        if self.levels is not None:
            return np.zeros(len(self.levels) - self.dropped)
        return np.array([pc.mean(table[self.name].cast(pa.float64(), safe=False)).as_py() or 0.0])

    def encode(self, argument: str, table: pa.Table, row_numbers: Sequence[int]) -> np.ndarray | scipy.sparse.csr_array:
        if self.name not in table.column_names:
            raise InputError(f"{argument} has no column {self.name!r}; give the columns that the fit began with")
        cells = table[self.name].combine_chunks()
        if self.levels is None:
            if not is_number(cells.type):
                raise InputError(f"the column {self.name!r} of {argument} holds {cells.type}, where numbers are needed")
            return floats(cells)[:, None]
        rows, items = (
            (pc.list_parent_indices(cells).to_numpy(), cells.flatten())
            if is_list(cells.type)
            else (np.arange(len(cells)), cells)
        )
        distinct = items if pa.types.is_dictionary(items.type) else items.dictionary_encode()
        codes = pc.index_in(distinct.dictionary.cast(pa.large_string()), self._known).take(distinct.indices)
        if codes.null_count or cells.null_count:
            place = pc.index((cells if cells.null_count else codes).is_null(), True).as_py()
            row, item = (place, None) if cells.null_count else (rows[place], items[place].as_py())
            cause = "is empty" if item is None else f"holds {item!r:.60}, which the fit never saw,"
            raise InputError(
                f"the column {self.name!r} of {argument} {cause} at row {row_numbers[row]} (counting from 0); "
                "give it a level or drop that row"
            )
        columns = codes.to_numpy() - self.dropped
        rows, columns = rows[columns >= 0].astype(np.int32), columns[columns >= 0]
        shape = len(cells), len(self.levels) - self.dropped
        return scipy.sparse.csr_array((np.ones(len(rows), np.float32), (rows, columns)), shape)

    @cached_property
    def _known(self) -> pa.Array:
        return pa.array(self.levels, pa.large_string())


def floats(cells: Any) -> np.ndarray:
    """NaN where a cell is empty."""
    return np.asarray(cells.cast(pa.float64(), safe=False).to_numpy(zero_copy_only=False))


def is_number(kind: pa.DataType) -> bool:
    tests = pa.types.is_integer, pa.types.is_floating, pa.types.is_boolean, pa.types.is_decimal, pa.types.is_null
    return any(test(kind) for test in tests)


def is_list(kind: pa.DataType) -> bool:
    return bool(pa.types.is_list(kind) or pa.types.is_large_list(kind) or pa.types.is_fixed_size_list(kind))


def mostly_numbers(text: Any) -> bool:
    """Whether most of the first cells of a column of text are written as numbers."""
    return (pc.mean(pc.match_substring_regex(text[:10_000].cast(pa.large_string()), NUMBER)).as_py() or 0) > 0.5


def as_table(argument: str, value: Any) -> pa.Table:
    """From any data frame or series that narwhals knows, or an Arrow table."""
    if isinstance(value, pa.Table | pa.RecordBatch):
        return pa.table(value)
    import narwhals as nw

    try:
        if is_pandas_array(value):
            value = nw.dependencies.get_pandas().Series(value)
        found = nw.from_native(value, eager_only=True, allow_series=True)
        columns = [found] if isinstance(found, nw.Series) else list(found.iter_columns())
        # Arrow has no form for pandas' sparse columns.
        arrays = [np.asarray(c.to_native()) if hasattr(c.to_native(), "sparse") else c.to_arrow() for c in columns]
    except (pa.ArrowException, nw.exceptions.NarwhalsError) as error:
        raise InputError(
            f"cannot read {argument} ({error!s:.200}); give each column one type and its own name"
        ) from None
    names = [str(found.name or argument)] if isinstance(found, nw.Series) else list(map(str, found.columns))
    return pa.table(arrays, names=names)


def is_frame(value: Any) -> bool:
    import narwhals.dependencies as known

    native = known.is_into_dataframe(value) or known.is_into_series(value) or is_pandas_array(value)
    return native or isinstance(value, pa.RecordBatch)


def is_pandas_array(value: Any) -> bool:
    """Such as a bare `Categorical`."""
    from narwhals.dependencies import get_pandas

    pandas = get_pandas()
    return pandas is not None and isinstance(value, pandas.Index | pandas.api.extensions.ExtensionArray)


def columns_of(argument: str, table: pa.Table, others: Iterable[pa.Table], intercept: bool) -> list[Column]:
    """Levels are sorted, unless they have an order. Each factor drops its first, but one if there is no intercept."""
    names = table.column_names
    if not names or not len(table) or len(set(names)) < len(names):
        raise InputError(f"{argument} has {len(table)} rows and columns {names!r:.200}; give rows, and distinct names")
    factors = [name for name in names if not is_number(table[name].type)]
    for name in factors:
        _check_factor(argument, name, table[name])
    found: dict[str, dict[str, None]] = {name: {} for name in factors}
    for piece in itertools.chain([table], others) if factors else ():
        for name in factors:
            found[name] |= dict.fromkeys(_levels(piece[name].combine_chunks()))
    columns, whole = [], not intercept and argument != "covariates"
    for name in names:
        if name not in found:
            columns.append(Column(name))
            continue
        kind, levels = table[name].type, list(found[name])
        if not (pa.types.is_dictionary(kind) and kind.ordered):
            levels.sort(key=lambda level: (len(level) * level.isdecimal(), level))
        columns.append(Column(name, levels, int(not (whole or is_list(kind)) and len(levels) > 1)))
        whole = whole and is_list(kind)
    return columns


def _check_factor(argument: str, name: str, cells: Any) -> None:
    kind = cells.type
    if pa.types.is_dictionary(kind) or (is_list(kind) and not pa.types.is_floating(kind.value_type)):
        return
    text = pa.types.is_string(kind) or pa.types.is_large_string(kind)
    if not text or mostly_numbers(cells):
        raise InputError(
            f"the column {name!r} of {argument} holds {'numbers as text' if text else kind}; convert it to "
            "numbers, or to a category if its values are labels"
        )


def _levels(cells: pa.Array) -> list[str]:
    items = cells.flatten() if is_list(cells.type) else cells
    if pa.types.is_dictionary(items.type):
        items = items.dictionary.take(items.indices.unique().drop_null().sort())
    return list(items.unique().drop_null().cast(pa.large_string()).to_pylist())
