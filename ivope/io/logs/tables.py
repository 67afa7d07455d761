"""Tables as logs: text and Parquet files, Arrow tables, and pandas and Polars frames."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from ivope.errors import InputError
from ivope.io.logs.columns import Read, from_columns
from ivope.io.logs.limits import Budget
from ivope.io.logs.names import USUAL, Choice, choose, info_column, members
from ivope.io.logs.options import Options
from ivope.io.logs.steps import Steps
from ivope.io.tables import cells, kinds
from ivope.io.tables.arrow import is_text, open_parquet, parquet_bytes, to_numpy
from ivope.io.tables.names import plain, spelled
from ivope.io.tables.text import read_cells
from ivope.ope.data.observations import apply, parts
from ivope.ope.data.schema import Column, Schema, to_arrow

_BATCH_ROWS = 1 << 16


def read_text(path: Path, options: Options) -> Steps:
    rewards = [options.reward] if options.reward else list(USUAL["reward"])
    table, separator = read_cells(path, options.encoding, Budget(options), rewards, spelled("reward"))
    # JSON has types of its own, and a delimited file has only text.
    steps = read_table(table, options, separator if all(is_text(field.type) for field in table.schema) else None)
    steps.used.add("encoding")
    return steps


def read_parquet(path: Path, options: Options) -> Steps:
    with open_parquet(path) as file:
        schema, rows = file.schema_arrow, file.metadata.num_rows
        plan = choose(schema.names, options)
        Budget(options).check(parquet_bytes(file, _used(plan)))

        def in_batches(name: str) -> Any:
            whole, start = None, 0
            for batch in file.iter_batches(_BATCH_ROWS, columns=[name], use_threads=False):
                piece = to_numpy(batch.column(name), name, start)
                if whole is None:
                    whole = apply(lambda part: np.empty((rows, *part.shape[1:]), part.dtype), piece)
                for key, part in parts(piece).items():
                    if part.shape[1:] != parts(whole)[key].shape[1:]:
                        raise InputError(f"the lists in {name!r} change length at row {start}")
                    parts(whole)[key][start : start + len(part)] = part
                start += len(batch)
            return whole

        def fetch(name: str) -> Any:
            return to_arrow(file.read([name], use_threads=False)[name])

        types = {name: schema.field(name).type for name in _used(plan)}
        return _Columns(types, fetch, plan, options, None, in_batches if rows else None).steps(schema.names)


def read_table(table: Any, options: Options, separator: str | None = None) -> Steps:
    """An Arrow table or a Polars frame. With a `separator`, its cells are the untyped text of a file."""
    table = pa.table(table.collect() if hasattr(table, "collect") else table)
    plan = choose(table.column_names, options)
    types = {name: table[name].type for name in _used(plan)}
    return _Columns(types, lambda name: to_arrow(table[name]), plan, options, separator).steps(table.column_names)


def read_frame(frame: Any, options: Options) -> Steps:
    """A pandas data frame. Levels of its index count as columns."""
    levels = {name: frame.index.get_level_values(name) for name in frame.index.names if name and name not in frame}
    available = [*map(str, frame.columns), *map(str, levels)]
    columns = dict(zip(available, [*(series for _, series in frame.items()), *levels.values()], strict=True))
    plan = choose(available, options)
    # Object columns may hold arrays of any shape, which Arrow cannot.
    nested = {name for name in _used(plan) if columns[name].dtype == object and _holds_arrays(columns[name])}
    table = {name: to_arrow(columns[name]) for name in _used(plan) if name not in nested}
    types = {name: column.type for name, column in table.items()}
    reader = _Columns(types, table.__getitem__, plan, options, None, lists=lambda name: list(columns[name]))
    steps = reader.steps(available)
    steps.schema = steps.schema and steps.schema.with_gaps_of(frame)
    steps.kept = steps.kept and replace(steps.kept, schema=steps.kept.schema.with_gaps_of(frame))
    return steps


def _holds_arrays(column: Any) -> bool:
    first = next(iter(column), 0)
    return isinstance(first, dict) or np.ndim(first) > 0


@dataclass
class _Columns:
    """Reads a table's columns, as numbers or as typed cells.

    Attributes:
        types, fetch: the Arrow type of each column in use, and a function that gives the column.
        separator: that of a delimited file, or None if the table has types of its own.
        numbers: reads a column that is not text, if there is a leaner way than through `fetch`.
        lists: reads a column that is not in `types`.
    """

    types: dict[str, pa.DataType]
    fetch: Read
    plan: dict[str, Choice]
    options: Options
    separator: str | None
    numbers: Read | None = None
    lists: Read | None = None

    def __post_init__(self) -> None:
        declared = set(map(plain, self.options.categorical))
        self._text = {name: self.fetch(name) for name, kind in self.types.items() if is_text(kind)}
        self._kinds = {
            name: "text" if plain(name) in declared else kinds.kind_of(column, self.separator is None)
            for name, column in self._text.items()
        }
        numeric = {name: cells.trimmed(column) for name, column in self._text.items() if self._kinds[name] == "number"}
        self._text |= numeric
        numeric.pop(str(self.plan.get("episode")), None)
        self._decimal = self.options.decimal or cells.decimal_mark(numeric, self.separator or ",")

    def steps(self, available: list[str]) -> Steps:
        steps = self._lean_steps(available) or from_columns(available, self.plan, self._read, self.options, self._cells)
        steps.used |= {"decimal"} if self._text else set()
        return steps

    def _lean_steps(self, available: list[str]) -> Steps | None:
        """Observations that are all numbers go straight into their array. None if they are not, or have gaps."""
        obs = self.plan.get("obs", {})
        names = [*members(obs), *members(self.plan.get("next_obs", []))]
        if not self.numbers or self.options.categorical or isinstance(obs, dict):
            return None
        if not all(pa.types.is_floating(self.types[name]) or pa.types.is_integer(self.types[name]) for name in names):
            return None

        def others(name: str) -> Any:
            return None if name in names else self._cells(name)

        try:
            steps = from_columns(available, self.plan, self._read, self.options, others)
        except InputError:  # any other fault is met again
            return None
        dtypes = {name: np.dtype(self.types[name].to_pandas_dtype()).name for name in members(obs)}
        steps.schema = Schema(tuple(Column(name, dtype) for name, dtype in dtypes.items()))
        return steps

    def _read(self, name: str) -> Any:
        if name not in self.types and self.lists:
            return self.lists(name)
        if name == info_column(list(self.types), self.options):
            return self.fetch(name).to_pylist()
        if name not in self._text and self.numbers:
            return self.numbers(name)
        if name not in self._text:
            return apply(lambda part: np.require(part, requirements="W"), to_numpy(self.fetch(name), name))
        text = cells.trimmed(self._text[name])
        if name == self.plan.get("episode"):
            return cells.ids(text, name)
        return (cells.times if name == self.plan.get("step") else cells.numbers)(text, name, self._decimal)

    def _cells(self, name: str) -> Any:
        if name not in self.types or pa.types.is_nested(self.types[name]) or self._kinds.get(name) == "list":
            return None
        if name not in self._text:
            return self.fetch(name)
        as_action = name in members(self.plan["action"])
        return kinds.typed(self._text[name], name, self._kinds[name], self._decimal, self.separator is None, as_action)


def _used(plan: dict[str, Choice]) -> list[str]:
    return list(dict.fromkeys(name for choice in plan.values() for name in members(choice)))
