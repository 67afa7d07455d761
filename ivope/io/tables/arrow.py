"""Arrow columns as NumPy arrays."""

import os
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from ivope.errors import InputError
from ivope.io.tables import cells
from ivope.ope.data.observations import apply, parts


def open_file(path: Path) -> pa.NativeFile:
    """Arrow takes a name that is not UTF-8 only as bytes."""
    return pa.OSFile(os.fsencode(path))


def open_parquet(path: Path) -> Any:
    from pyarrow import parquet

    return parquet.ParquetFile(open_file(path), pre_buffer=False, buffer_size=1 << 20)


def parquet_bytes(file: Any, names: list[str]) -> int:
    """The size of these columns once decoded, from the file's footer."""
    widths = {"BOOLEAN": 1, "INT32": 4, "FLOAT": 4}
    groups = (file.metadata.row_group(index) for index in range(file.num_row_groups))
    chunks = (group.column(index) for group in groups for index in range(group.num_columns))
    wanted = tuple(f"{name}." for name in names)
    return sum(
        max(chunk.num_values * widths.get(chunk.physical_type, 8), chunk.total_uncompressed_size)
        for chunk in chunks
        if f"{chunk.path_in_schema}.".startswith(wanted)
    )


def to_numpy(column: Any, name: str, first_row: int = 0) -> Any:
    """An Arrow column as an array [n, ...], or a dict of them for a column of structs."""
    column = column.combine_chunks() if isinstance(column, pa.ChunkedArray) else column
    if column.null_count:
        raise cells.missing(name, first_row + pc.index(column.is_null(), True).as_py())
    kind = column.type
    if pa.types.is_struct(kind):
        return {
            f"{key}/{inner}" if inner else key: part
            for key, child in zip(kind.names, column.flatten(), strict=True)
            for inner, part in parts(to_numpy(child, f"{name}.{key}", first_row)).items()
        }
    if pa.types.is_list(kind) or pa.types.is_large_list(kind) or pa.types.is_fixed_size_list(kind):
        lengths = pc.list_value_length(column).to_numpy()
        if (ragged := lengths != lengths[:1]).any():
            raise InputError(f"the lists in {name!r} change length at row {first_row + ragged.argmax()}")
        if column.flatten().null_count:
            place = pc.index(column.flatten().is_null(), True).as_py()
            raise cells.missing(name, first_row + place // lengths[0])
        items = column.flatten()
        if is_text(items.type):
            items = cells.trimmed(items)
            items = pa.array(cells.numbers(items, name, cells.decimal_mark({name: items}, ",")))
        values = to_numpy(items, name)
        return apply(lambda part: part.reshape(len(column), lengths.max(initial=0), *part.shape[1:]), values)
    if pa.types.is_decimal(kind):
        column = column.cast(pa.float64())
    return column.to_numpy(zero_copy_only=False)


def is_text(kind: pa.DataType) -> bool:
    kind = kind.value_type if pa.types.is_dictionary(kind) else kind
    return bool(pa.types.is_string(kind) or pa.types.is_large_string(kind) or pa.types.is_string_view(kind))
