"""Stata's .dta files."""

import struct
from pathlib import Path

import pyarrow as pa

from ivope.errors import InputError
from ivope.io.tables.text import Budget


def read_stata(path: Path, budget: Budget, numbers: list[str]) -> pa.Table:
    """A column with over two values, all of them labelled, comes as its labels, unless it is named in `numbers`."""
    import pandas as pd

    budget.check(8 * path.stat().st_size)  # a cell of one byte may become a float
    try:
        frame = pd.read_stata(path, convert_categoricals=False, convert_dates=False)
        with pd.read_stata(path, iterator=True, convert_dates=False) as reader:
            tables = reader.value_labels()
            # pandas offers no public way to tell which table a column uses.
            labels = {name: tables.get(own, {}) for name, own in zip(frame, reader._lbllist, strict=True)}
    except (ValueError, struct.error, LookupError, EOFError, StopIteration) as error:
        raise InputError(f"it is cut off, or is no Stata file ({error!s:.200}); save it again") from None
    for name, own in labels.items():
        if own and name not in numbers and len(values := set(frame[name].dropna())) > 2 and values <= own.keys():
            frame[name] = frame[name].map(own).astype("category")
    return pa.Table.from_pandas(frame, preserve_index=False)
