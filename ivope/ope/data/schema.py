"""A table's columns as one finite array, and back as a frame.

Each column takes one place: a number as it is, a label as its code, a time as days. A missing label has a code of its
own. A missing number becomes the column's median, and is marked in an indicator after the last column.
"""

from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import asdict, dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from ivope.errors import InputError

_DAY = 86_400e6  # microseconds
_BLOCK_ROWS = 4096


@dataclass(frozen=True)
class Column:
    """How one column is encoded.

    Attributes:
        dtype: that of NumPy for numbers, times and durations; else "text", "category", "ordered", or "object" for
            text whose gaps are None.
        labels: what the codes stand for. None for a column of amounts.
        gaps: whether some value is missing.
        fill: the median amount, or the commonest code.
        origin, zone: for times, day 0 in microseconds, and the time zone.
    """

    name: str
    dtype: str
    labels: tuple[Any, ...] | None = None
    gaps: bool = False
    fill: float = 0.0
    origin: int = 0
    zone: str | None = None

    @classmethod
    def fit(cls, name: str, cells: Any, categorical: bool) -> tuple["Column", np.ndarray]:
        """From an Arrow column. Also returns its amounts or codes [n], with NaN where one is missing."""
        column = _described(name, cells, categorical)
        values = column.numbers(cells)
        missing = np.isnan(values) if values.dtype.kind == "f" else np.False_
        present = values[~missing] if missing.any() else values
        fill, sample = np.zeros(1)[0], present[:: len(present) // 10_000 + 1].astype(float)
        if len(sample):
            fill = np.bincount(sample.astype(int)).argmax() if column.labels else np.sort(sample)[len(sample) // 2]
        return replace(column, gaps=bool(missing.any()), fill=float(fill)), values

    @property
    def levels(self) -> int:
        return 0 if self.labels is None else len(self.labels) + self.gaps

    @property
    def has_indicator(self) -> bool:
        return self.gaps and self.labels is None

    @property
    def is_time(self) -> bool:
        return self.dtype.startswith(("datetime", "timedelta"))

    def numbers(self, cells: Any) -> np.ndarray:
        """An Arrow column's amounts or codes. NaN stands for a missing value, and for a label that is not known."""
        import pyarrow as pa
        import pyarrow.compute as pc

        if pa.types.is_dictionary(cells.type):
            cells = cells.cast(cells.type.value_type)
        if self.labels is not None:
            known = pa.array(self.labels, None if self.labels else cells.type)
            return np.asarray(pc.index_in(cells.cast(known.type), known))
        if self.is_time:
            kind = pa.timestamp("us", self.zone) if self.dtype.startswith("date") else pa.duration("us")
            return np.asarray(pc.subtract(cells.cast(kind, safe=False).cast(pa.int64()), self.origin)) / _DAY
        typed = pa.types.is_integer(cells.type) or pa.types.is_floating(cells.type) or pa.types.is_boolean(cells.type)
        return np.asarray(cells if typed and not cells.null_count else cells.cast(pa.float64(), safe=False))

    def filled(self, values: np.ndarray) -> np.ndarray:
        missing = np.isnan(values) if values.dtype.kind == "f" else np.False_
        stand_in = len(self.labels) if self.labels is not None and self.gaps else self.fill
        return np.where(missing, stand_in, values) if missing.any() else values

    def restore(self, values: np.ndarray, missing: np.ndarray | None) -> Any:
        """Undoes `numbers`, as a column for pandas. Invented values go to the nearest that the column can hold."""
        import pandas as pd

        if self.labels is not None:
            codes = np.rint(values).clip(0, self.levels - 1).astype(np.intp)
            codes[codes == len(self.labels)] = -1
            if self.dtype in ("category", "ordered"):
                return pd.Categorical.from_codes(codes, dtype=self._categories, validate=False)
            return self._choices.take(codes)
        if self.is_time:
            ticks = np.rint(values.astype(float) * _DAY).astype(np.int64) + self.origin
            times = pd.Index(ticks.view(self.dtype))
            times = times.tz_localize("UTC").tz_convert(self.zone) if self.zone else times
            return times if missing is None else times.where(~missing)
        amounts = cast(values, np.dtype(self.dtype))
        if missing is None:
            return amounts
        return np.where(missing, np.nan, amounts.astype(object) if self.dtype == "bool" else amounts)

    @cached_property
    def _categories(self) -> Any:
        import pandas as pd

        return pd.CategoricalDtype(list(self.labels or ()), ordered=self.dtype == "ordered")

    @cached_property
    def _choices(self) -> Any:
        import pandas as pd

        if self.dtype == "object":
            return pd.Index([*(self.labels or ()), None], dtype=object)
        return pd.Index([*(self.labels or ()), *[np.nan] * self.gaps])


def _described(name: str, cells: Any, categorical: bool) -> Column:
    import pyarrow as pa
    import pyarrow.compute as pc

    kind = cells.type
    if pa.types.is_dictionary(kind):
        if cells.num_chunks and not pa.types.is_temporal(kind.value_type):
            labels = cells.unify_dictionaries().chunk(0).dictionary.drop_null().to_pylist()
            return Column(name, "ordered" if kind.ordered else "category", tuple(labels))
        return _described(name, cells.cast(kind.value_type), False)
    if pa.types.is_timestamp(kind) or pa.types.is_date(kind):
        zone = getattr(kind, "tz", None)
        first = pc.min(cells.cast(pa.timestamp("us", zone), safe=False).cast(pa.int64())).as_py()
        return Column(name, "datetime64[us]", origin=first or 0, zone=zone)
    if pa.types.is_duration(kind):
        return Column(name, "timedelta64[us]")
    if pa.types.is_decimal(kind) or pa.types.is_null(kind):
        return Column(name, "float64")
    text = pa.types.is_string(kind) or pa.types.is_large_string(kind)
    if not (text or pa.types.is_integer(kind) or pa.types.is_floating(kind) or pa.types.is_boolean(kind)):
        raise InputError(f"{name!r} holds {kind} values; give columns of numbers, text, booleans or dates")
    dtype = "text" if text else np.dtype(kind.to_pandas_dtype()).name
    if not (text or categorical):
        return Column(name, dtype)
    return Column(name, dtype, tuple(sorted(x for x in pc.unique(cells).drop_null().to_pylist() if x == x)))


def cast(values: np.ndarray, dtype: np.dtype) -> np.ndarray:
    """A copy in `dtype`. Integers and bools are rounded, and clipped to what it can hold."""
    if dtype.kind == "b":
        return values > 0.5
    if dtype.kind == "f":
        return values.astype(dtype, order="C")
    limits = np.iinfo(dtype)
    # The largest 64-bit integers round up as floats, and would overflow the cast.
    top = limits.max if dtype.itemsize < 8 else np.nextafter(float(limits.max), 0)
    return np.rint(values, dtype=np.float64).clip(limits.min, top).astype(dtype, order="C")


@dataclass(frozen=True)
class Schema:
    """The columns of a table, in order."""

    columns: tuple[Column, ...]

    @classmethod
    def fit(
        cls, names: Sequence[str], pieces: Iterable[Sequence[Any]], categorical: Collection[str] = ()
    ) -> tuple["Schema", list[np.ndarray]]:
        """Encodes tables that have the same columns, such as `obs` and `next_obs`.

        Args:
            pieces: for each name, that column of each table, in Arrow.
        """
        columns, places, indicators = [], [], []
        for name, group in zip(names, pieces, strict=True):
            column, values = Column.fit(name, _joined(name, group), name in categorical)
            stops = np.cumsum([len(piece) for piece in group])[:-1]
            for part in np.split(values, stops) if values.dtype.kind == "f" else ():
                if (endless := np.isinf(part)).any():
                    raise InputError(f"{name!r} holds infinity, first at row {endless.argmax()} (counting from 0)")
            indicators += [np.isnan(values)] if column.has_indicator else []
            places.append(column.filled(values) if column.labels is None else column.filled(values).astype(np.float32))
            columns.append(column)
        places += indicators
        array = np.empty((len(places[0]), len(places)), np.result_type(*(values.dtype for values in places)))
        for start in range(0, len(array), _BLOCK_ROWS):  # in blocks that stay in the cache
            array[start : start + _BLOCK_ROWS] = np.stack([values[start : start + _BLOCK_ROWS] for values in places]).T
        return cls(tuple(columns)), np.split(array, stops)

    @classmethod
    def of_document(cls, document: list[dict[str, Any]]) -> "Schema":
        columns = (Column(**each) for each in document)
        return cls(tuple(each if each.labels is None else replace(each, labels=tuple(each.labels)) for each in columns))

    def with_gaps_of(self, frame: Any) -> "Schema":
        """Notes which columns of a pandas frame write a gap as None, since a fitted encoder tells that from NaN."""

        def has_none(column: Column) -> bool:
            cells = (
                frame.get(column.name) if column.dtype == "text" and column.gaps and hasattr(frame, "iloc") else None
            )
            return cells is not None and cells.iloc[cells.isna().argmax()] is None

        return Schema(tuple(replace(each, dtype="object") if has_none(each) else each for each in self.columns))

    def document(self) -> list[dict[str, Any]]:
        return [asdict(column) for column in self.columns]

    @cached_property
    def names(self) -> list[str]:
        return [column.name for column in self.columns]

    @cached_property
    def numeric(self) -> bool:
        """Whether every cell is a number, so that the array is the table itself."""
        return not any(column.labels is not None or column.gaps or column.is_time for column in self.columns)

    @cached_property
    def levels(self) -> np.ndarray:
        """For each place, how many codes it holds. 0 is a number."""
        return np.array([column.levels for column in self.columns] + [0] * len(self._indicators), int)

    @cached_property
    def _indicators(self) -> dict[str, int]:
        names = [column.name for column in self.columns if column.has_indicator]
        return {name: len(self.columns) + index for index, name in enumerate(names)}

    def encode(self, frame: Any, on_unseen: Callable[[str, int], None] | None = None) -> np.ndarray:
        """Another table with these columns. A label that is not known is read as missing, or as the commonest."""
        import pyarrow as pa

        cells = arrow_columns(frame, self.names)
        array = np.zeros((len(cells[self.names[0]]), len(self.levels)))
        for place, column in enumerate(self.columns):
            try:
                values = column.numbers(cells[column.name])
            except pa.ArrowException as error:
                raise InputError(f"{column.name!r} does not hold {column.dtype} values, as in the log") from error
            missing = np.isnan(values.astype(float))
            gaps = np.asarray(cells[column.name].is_null(nan_is_null=True)) & column.gaps
            if on_unseen and (odd := missing & ~gaps).any():
                on_unseen(column.name, int(odd.argmax()))
            array[:, place] = column.filled(values)
            if column.has_indicator:
                array[:, self._indicators[column.name]] = missing
        return array

    def restore(self, array: np.ndarray, names: Collection[str] | None = None) -> dict[str, Any]:
        """The columns of `array` [n, places], or those in `names`, as pandas takes them."""
        return {
            column.name: column.restore(
                array[:, place], array[:, self._indicators[column.name]] > 0.5 if column.has_indicator else None
            )
            for place, column in enumerate(self.columns)
            if names is None or column.name in names
        }

    def describe(self, most: int = 12) -> str:
        """Such as `age, country (3 labels), spend (gaps)`."""

        def one(column: Column) -> str:
            traits = [f"{len(column.labels):,} labels"] if column.labels is not None else ["time"] * column.is_time
            traits += ["gaps"] * column.gaps
            return column.name + (f" ({', '.join(traits)})" if traits else "")

        more = f" and {len(self.columns) - most:,} more" if len(self.columns) > most else ""
        return ", ".join(map(one, self.columns[:most])) + more


@dataclass(frozen=True, eq=False)
class Encoded:
    """Rows of a table, with the schema that reads them."""

    schema: Schema
    values: np.ndarray

    @classmethod
    def of(cls, frame: Any, categorical: Collection[str] = ()) -> "Encoded":
        """From a frame, or a dict of columns."""
        cells = arrow_columns(frame)
        if len({len(column) for column in cells.values()}) != 1:
            raise InputError("kept must hold at least one column, and as many rows in each")
        schema, (values,) = Schema.fit(list(cells), ([column] for column in cells.values()), categorical)
        return cls(schema.with_gaps_of(frame), values)

    def __len__(self) -> int:
        return len(self.values)

    def __getitem__(self, rows: Any) -> "Encoded":
        return Encoded(self.schema, self.values[rows])


def is_frame(value: Any) -> bool:
    """Whether `value` is a pandas or Polars frame, or an Arrow table."""
    return hasattr(value, "columns") and not isinstance(value, np.ndarray)


def arrow_columns(frame: Any, names: Sequence[str] | None = None) -> dict[str, Any]:
    """The columns of a frame or of a dict, or those in `names`, in Arrow."""
    import narwhals

    if not hasattr(frame, "items"):
        table = narwhals.from_native(frame).lazy().collect().to_arrow()
        frame = dict(zip(table.column_names, table.columns, strict=True))
    columns = {str(name): column for name, column in frame.items()}
    if absent := [name for name in names or () if name not in columns]:
        raise InputError(f"the frame lacks {', '.join(map(repr, absent))}, which the log's observations hold")
    return {name: to_arrow(columns[name]) for name in names or columns}


def to_arrow(column: Any) -> Any:
    """A series, array or list as a chunked Arrow array. Mixed types, and ids of any class, become text."""
    import pyarrow as pa

    if not isinstance(column, pa.Array | pa.ChunkedArray):
        source = column
        try:
            column = pa.array(source, from_pandas=True)
        except (pa.ArrowException, OverflowError):
            column = None
        if column is None or isinstance(getattr(column.type, "value_type", column.type), pa.BaseExtensionType):
            import pandas as pd

            column = pa.array(pd.Series(source, dtype=object).astype("string"), from_pandas=True)
    if pa.types.is_dictionary(column.type) and pa.types.is_string_view(column.type.value_type):
        column = column.cast(pa.dictionary(column.type.index_type, pa.large_string(), column.type.ordered))
    elif pa.types.is_string_view(column.type):
        column = column.cast(pa.large_string())
    return column if isinstance(column, pa.ChunkedArray) else pa.chunked_array([column])


def _joined(name: str, group: Sequence[Any]) -> Any:
    """The columns end to end, in a type that holds them all."""
    import pyarrow as pa

    if len({piece.type for piece in group}) > 1:
        group = [piece.cast(piece.type.value_type) if pa.types.is_dictionary(piece.type) else piece for piece in group]
    try:
        return pa.concat_tables([pa.table({"": piece}) for piece in group], promote_options="permissive")[0]
    except pa.ArrowException:
        kinds = " and ".join(str(piece.type) for piece in group)
        raise InputError(f"{name!r} and its next observation hold {kinds} values; give both the same kind") from None
