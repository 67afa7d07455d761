"""Tables on disk, as pieces of a regression: Parquet a batch at a time, and text and Stata files whole."""

from collections.abc import Iterator, Sequence
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from ivope.errors import InputError
from ivope.io.logs.limits import Budget
from ivope.io.logs.options import Options, spelled
from ivope.io.tables import cells
from ivope.io.tables.arrow import is_text, open_parquet, parquet_bytes
from ivope.io.tables.names import listed, plain
from ivope.io.tables.stata import read_stata
from ivope.io.tables.text import read_cells
from ivope.regression.data.categories import is_list, is_number, mostly_numbers
from ivope.regression.data.cleaning import LABELS
from ivope.regression.data.total_rows import FOOTER_ROWS

BATCH_CELLS = 2**23
FLAGS = ["true", "false", "yes", "no"]
# How R, Excel, Stata and databases write a missing label.
MISSING_LABELS = ["", "NA", "N/A", "#N/A", "NaN", "nan", "NULL", "null", "<NA>", "\\N", "."]


class TableReader:
    """The first table settles which columns each argument takes, and which of them are categories."""

    def __init__(self, wanted: dict[str, list[str]], categorical: Sequence[str], options: Options) -> None:
        self.wanted, self.categorical, self.options = wanted, categorical, options
        self.plan: dict[str, list[str]] = {}
        self.declared: list[str] = []
        self.labels: dict[str, bool] = {}

    def tables(self, path: Path, opening: bytes, budget: Budget | None) -> Iterator[pa.Table]:
        """The wanted columns, as numbers or categories. `opening` is the file's first bytes.

        `budget` counts what the caller will hold.
        """
        if not opening.startswith(b"PAR1"):
            whole = Budget(self.options)
            if opening == b"<stata_d" or path.suffix.lower() == ".dta":
                table, separator = read_stata(path, whole, [*self.wanted["y"], *self.wanted["weight"]]), ","
            else:
                table, separator = read_cells(path, self.options.encoding, whole, self.wanted["y"], spelled("y"))
            table = table.select(self._columns(table.column_names))
            if budget:
                budget.spend(table.nbytes)
            yield self._typed(table, separator)
            return
        with open_parquet(path) as file:
            names = self._columns(file.schema_arrow.names)
            size = parquet_bytes(file, names)
            if budget:
                budget.spend(size)
            rows = max(1000, min(2**20, 8 * BATCH_CELLS * file.metadata.num_rows // max(size, 1)))
            for batch in file.iter_batches(rows, columns=names):
                yield self._typed(pa.table(batch).select(names), ",")

    def piece(self, table: pa.Table) -> dict[str, Any]:
        return {argument: table.select(names) for argument, names in self.plan.items()}

    def _columns(self, available: list[str]) -> list[str]:
        """This file's names for the planned columns."""
        if not self.plan:
            self.plan = {key: _matched(names, available, key) for key, names in self.wanted.items() if names}
            self.declared = _matched(self.categorical, available, "categorical")
            self.labels = dict.fromkeys(self.declared, True)
            _check_roles(self.plan)
        return [_named(name, available, "first file") for name in self._used]

    @property
    def _used(self) -> list[str]:
        return list(dict.fromkeys(name for names in self.plan.values() for name in names))

    def _typed(self, table: pa.Table, separator: str) -> pa.Table:
        columns = dict(zip(self._used, (column.combine_chunks() for column in table.columns), strict=True))
        text = {name: cells.trimmed(column) for name, column in columns.items() if is_text(column.type)}
        single = {name for key in ("y", "weight") for name in self.plan.get(key, ())}
        regressors = {name for key, names in self.plan.items() if key not in LABELS for name in names}
        for name, column in columns.items():
            words = name in text and (pa.types.is_dictionary(column.type) or not _holds_numbers(text[name]))
            self.labels.setdefault(name, name not in single and (words or (name in text and name not in regressors)))
        numeric = {name: _without_words(column) for name, column in text.items() if not self.labels[name]}
        decimal = self.options.decimal or cells.decimal_mark(numeric, separator)
        for name, column in columns.items():
            if name in numeric:
                columns[name] = _numbers(numeric[name], name, decimal)
            elif self.labels[name] and not is_list(column.type):
                columns[name] = _labels(column, name, exact=name in self.declared)
            elif is_number(column.type) and name in regressors:
                columns[name] = column.cast(pa.float64(), safe=False)
        return pa.table(columns)


def _holds_numbers(text: Any) -> bool:
    filled = text.filter(pc.invert(pc.or_(cells.blank(text), pc.equal(text, "."))))
    return mostly_numbers(filled) or bool(pc.all(pc.is_in(pc.utf8_lower(filled), pa.array(FLAGS, text.type))).as_py())


def _without_words(text: Any) -> Any:
    """Empties the cells that hold Stata's mark for a missing number, and words such as "Total" at a table's foot."""
    foot = text[max(len(text) - FOOTER_ROWS, 0) :]
    words = pc.and_not(
        pc.match_substring_regex(foot, r"^[^\d]{3,}$"), pc.is_in(pc.utf8_lower(foot), pa.array(FLAGS, text.type))
    )
    text = pa.concat_arrays([text[: len(text) - len(foot)], pc.if_else(words, "", foot)])
    return pc.if_else(pc.equal(text, "."), "", text)


def _labels(column: Any, name: str, exact: bool) -> pa.Array:
    text = pc.utf8_normalize(cells.trimmed(column), "NFC")
    gaps = pc.is_in(text, pa.array(MISSING_LABELS, text.type))
    codes = pc.all(pc.match_substring_regex(text.filter(pc.invert(gaps)).unique(), "^[A-Z]{2,5}$")).as_py()
    if codes or (exact and not mostly_numbers(text)):  # among EU and APAC, NA is a place
        gaps = pc.equal(text, "")
    labels = pc.if_else(gaps, None, text).dictionary_encode()
    spellings = pc.value_counts(pc.utf8_lower(labels.dictionary))
    if not exact and len(spellings) < len(labels.dictionary):
        label = spellings.filter(pc.greater(spellings.field("counts"), 1))[0]["values"].as_py()
        raise InputError(
            f"{name!r} spells {label!r:.60} in more than one letter case; use one, or name the column in "
            f"{spelled('categorical')} if those are different labels"
        )
    return labels


def _numbers(text: Any, name: str, decimal: str) -> pa.Array:
    try:
        values = cells.numbers(text, name, decimal, gaps=True)
    except InputError as error:
        raise InputError(f"{error}; or name a column of labels in {spelled('categorical')}") from None
    if values.ndim > 1:
        raise InputError(f"{name!r} holds lists of numbers; give each number a column of its own")
    return pa.array(values, pa.float64(), safe=False)


def _matched(patterns: Sequence[str], available: list[str], option: str) -> list[str]:
    found = []
    for pattern in patterns:
        wild = [] if pattern in available or "*" not in pattern else [n for n in available if fnmatchcase(n, pattern)]
        found += wild or [_named(pattern, available, spelled(option))]
    return list(dict.fromkeys(found))


def _named(name: str, available: list[str], source: str) -> str:
    matches = [n for n in available if n == name] or [n for n in available if plain(n) == plain(name)]
    if len(matches) != 1:
        count = f"{len(matches)} columns" if matches else "no column"
        raise InputError(f"it has {count} named {name!r}, from {source}; its columns are {listed(available)}")
    return matches[0]


def _check_roles(plan: dict[str, list[str]]) -> None:
    roles: dict[str, str] = {}
    for key in ("y", "x", "z", "covariates"):
        for name in plan.get(key, ()):
            if roles.setdefault(name, key) != key:
                raise InputError(
                    f"{name!r} is in both {roles[name]} and {key}; give it one role. Covariates join x and z anyway"
                )
    if len(plan.get("cluster", ())) > 2:
        raise InputError(f"{spelled('cluster')} names {len(plan['cluster'])} columns; give one or two")
