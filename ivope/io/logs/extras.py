"""What a log holds besides its steps, read only when asked for: outcomes, segments, propensities and the like."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from ivope.errors import InputError
from ivope.io.logs.names import extra_columns, info_column
from ivope.io.logs.options import Options
from ivope.io.tables.names import listed, spelled
from ivope.ope.data import fields
from ivope.ope.data.actions import distinct
from ivope.ope.data.schema import Encoded

Read = Callable[[str], Any]

MISSING = "(missing)"


def read_extras(options: Options, names: list[str], read: Read, cells: Read | None) -> dict[str, Any]:
    """The fields of `Steps` that `options` asks for.

    Args:
        names: the columns or `info` entries. One called `info` or `infos` may hold more.
        read, cells: from a name to its numbers; and, for a table, to its typed cells, or None if it holds lists.
    """
    entries: dict[str, Any] = {}
    if info := info_column(names, options):
        entries = _entries(info, read(info))

    def columns(option: str, wanted: str) -> list[str]:
        found = extra_columns(option, wanted, names) or extra_columns(option, wanted, list(entries))
        if not found:
            raise InputError(f"{spelled(option)} names {wanted!r}, but the log holds {listed([*names, *entries])}")
        return found

    def numbers(name: str) -> Any:
        return read(name) if name in names else entries[name]

    def typed(name: str) -> Any:
        column = cells(name) if cells and name in names else None
        return numbers(name) if column is None else column

    found: dict[str, Any] = {}
    if options.outcomes:
        chosen = {
            name if "*" in wanted else wanted: name
            for wanted in options.outcomes
            for name in columns("outcomes", wanted)
        }
        found["outcomes"] = {key: fields.column(key, _zero_if_absent(numbers(name))) for key, name in chosen.items()}
    if options.propensity:
        found["propensity"] = numbers(columns("propensity", options.propensity)[0])
    if options.segment:
        found["segment"] = _segments(typed(columns("segment", options.segment)[0]))
    if options.keep:
        kept = {name: typed(name) for wanted in options.keep for name in columns("keep", wanted)}
        found["kept"] = Encoded.of(dict(_single_columns(kept)))
    if options.allowed:
        found |= _allowed({name: numbers(name) for name in columns("allowed", options.allowed)}, options.allowed)
    return found


def _entries(name: str, infos: Any) -> dict[str, Any]:
    """By key, from a dict of arrays or from one dict a row, in which a key may be absent."""
    if not isinstance(infos, Mapping):
        rows = [row or {} for row in infos]
        if not all(isinstance(row, Mapping) for row in rows):
            raise InputError(f"{name!r} must hold a dict for each row")
        infos = {key: [row.get(key) for row in rows] for key in {key: None for row in rows for key in row}}
    return {f"{name}/{key}": values for key, values in infos.items()}


def _zero_if_absent(values: Any) -> Any:
    """An `info` entry such as is_success is often set only at an episode's end."""
    return [0 if value is None else value for value in values] if isinstance(values, list) else values


def _segments(column: Any) -> np.ndarray:
    import pandas as pd

    series = column.to_pandas() if hasattr(column, "to_pandas") else pd.Series(np.ravel(column))
    codes, labels = pd.factorize(series)
    if labels.dtype.kind in "biuf" and codes.min(initial=0) == 0:
        return np.asarray(labels)[codes]
    texts = [f"{label:g}" if isinstance(label, float) else label for label in labels.astype(object)]
    return np.array([*pd.Index(texts).astype(str), MISSING], str)[codes]


def _single_columns(columns: dict[str, Any]) -> Any:
    """Each column under its own name, without that of `info`. A list becomes NAME_0, NAME_1 and so on."""
    for name, values in columns.items():
        name = name.removeprefix("infos/").removeprefix("info/")
        if hasattr(values, "type") or np.ndim(values) == 1:
            yield name, values
        else:
            yield from ((f"{name}_{index}", part) for index, part in enumerate(fields.numbers(name, values).T))


def _allowed(columns: dict[str, Any], stem: str) -> dict[str, Any]:
    """From one column of lists, or from a column STEM_LABEL for each action."""
    if len(columns) == 1:
        return {"allowed": next(iter(columns.values()))}
    suffixes = [name[len(stem) + 1 :] for name in columns]
    named = [int(suffix) if suffix.lstrip("-").isdigit() else suffix for suffix in suffixes]
    labels, places = distinct(np.array(named, object))
    flags = [fields.flags(name, values) for name, values in columns.items()]
    return {"allowed": np.column_stack([flags[index] for index in np.argsort(places)]), "action_labels": labels}
