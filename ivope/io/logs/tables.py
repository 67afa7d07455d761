"""Tables whose columns have types: Parquet files, Arrow tables and data frames."""

from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from ivope.errors import InputError
from ivope.io.logs.columns import from_columns
from ivope.io.logs.limits import Budget
from ivope.io.logs.names import USUAL, Choice, choose, members
from ivope.io.logs.options import Options
from ivope.io.logs.steps import Steps
from ivope.io.tables import cells
from ivope.io.tables.arrow import is_text, open_parquet, parquet_bytes, to_numpy
from ivope.io.tables.names import spelled
from ivope.io.tables.text import read_cells
from ivope.ope.data.observations import apply, parts

_BATCH_ROWS = 1 << 16


def read_text(path: Path, options: Options) -> Steps:
    rewards = [options.reward] if options.reward else list(USUAL["reward"])
    table, separator = read_cells(path, options.encoding, Budget(options), rewards, spelled("reward"))
    return read_table(table, options, separator)


def read_parquet(path: Path, options: Options) -> Steps:
    with open_parquet(path) as file:
        schema, rows = file.schema_arrow, file.metadata.num_rows
        plan = choose(schema.names, options)
        Budget(options).check(parquet_bytes(file, _used(plan)))
        # Text is read whole, since ids and decimal marks are judged by the whole column.
        text = file.read([name for name in _used(plan) if is_text(schema.field(name).type) or not rows])
        read_text, text_names = column_reader(text, plan, options), set(text.column_names)

        def read(name: str) -> Any:
            if name in text_names:
                return read_text(name)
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

        return from_columns(schema.names, plan, read, options)


def read_table(table: pa.Table, options: Options, separator: str = ",") -> Steps:
    plan = choose(table.column_names, options)
    return from_columns(table.column_names, plan, column_reader(table, plan, options, separator), options)


def read_frame(frame: Any, options: Options) -> Steps:
    """A pandas data frame. Levels of its index count as columns."""
    levels = {name: frame.index.get_level_values(name) for name in frame.index.names if name and name not in frame}
    available = [*map(str, frame.columns), *map(str, levels)]
    columns = dict(zip(available, [*(series for _, series in frame.items()), *levels.values()], strict=True))
    plan = choose(available, options)
    # Object columns may hold arrays of any shape, which Arrow cannot.
    nested = {name for name in _used(plan) if columns[name].dtype == object and _holds_arrays(columns[name])}
    table = pa.table({name: _to_arrow(columns[name]) for name in _used(plan) if name not in nested})
    read = column_reader(table, plan, options)
    return from_columns(available, plan, lambda name: list(columns[name]) if name in nested else read(name), options)


def _to_arrow(column: Any) -> pa.Array:
    try:
        return pa.array(column, from_pandas=True)
    except (pa.ArrowException, OverflowError):  # mixed types or ids of any class: judged as text, cell by cell
        return pa.array(column.astype("string"), from_pandas=True)


def _holds_arrays(column: Any) -> bool:
    first = next(iter(column), 0)
    return isinstance(first, dict) or np.ndim(first) > 0


def column_reader(table: pa.Table, plan: dict[str, Choice], options: Options, separator: str = ",") -> Any:
    """A function from a column's name to its array."""
    text_names = {field.name for field in table.schema if is_text(field.type)}
    text = {name: cells.trimmed(table[name]) for name in _used(plan) if name in text_names}
    numeric = {name: column for name, column in text.items() if name != plan.get("episode")}
    decimal = options.decimal or cells.decimal_mark(numeric, separator)

    def read(name: str) -> Any:
        if name not in text:
            return apply(lambda part: np.require(part, requirements="W"), to_numpy(table[name], name))
        if name == plan.get("episode"):
            return cells.ids(text[name], name)
        return (cells.times if name == plan.get("step") else cells.numbers)(text[name], name, decimal)

    return read


def _used(plan: dict[str, Choice]) -> list[str]:
    return list(dict.fromkeys(name for choice in plan.values() for name in members(choice)))
