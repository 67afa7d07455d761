"""A table's observations and actions, which may hold text, dates and gaps."""

import unicodedata
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any

import numpy as np

from ivope.errors import InputError
from ivope.io.logs.names import Choice, members
from ivope.io.logs.options import Options
from ivope.io.tables.names import listed, plain, spelled
from ivope.ope.data import actions
from ivope.ope.data.schema import Schema

Cells = Callable[[str], Any]


class _NestedError(Exception):
    """A column holds lists or dicts, and so is read as plain numbers."""


def table_fields(plan: dict[str, Choice], cells: Cells, options: Options) -> dict[str, Any]:
    """The fields of `Steps` that come from typed cells. Those that hold lists are left out."""
    used = [name for choice in plan.values() for name in members(choice)]
    if stray := [name for name in options.categorical if plain(name) not in map(plain, used)]:
        raise InputError(f"{spelled('categorical')} names {listed(stray)}, but the columns in use are {listed(used)}")
    declared = {name for name in used if plain(name) in map(plain, options.categorical)}
    found: dict[str, Any] = {"used": {"categorical"}}
    if len(names := members(plan["action"])) == 1 and (column := cells(names[0])) is not None:
        found |= _actions(names[0], column, names[0] in declared)
    if "obs" in plan and len(members(plan["obs"])) == len(members(plan.get("next_obs", plan["obs"]))):
        with suppress(_NestedError):
            found |= _observations(plan["obs"], plan.get("next_obs"), cells, declared)
    return found


def _actions(name: str, column: Any, categorical: bool) -> dict[str, Any]:
    import pyarrow as pa

    if (missing := np.asarray(column.is_null(nan_is_null=True))).any():
        raise InputError(
            f"{name!r} is empty or NaN at row {missing.argmax()} (counting from 0); every row needs an action"
        )
    if pa.types.is_dictionary(column.type):
        column, categorical = column.cast(column.type.value_type), True
    action = actions.checked(f"action ({name!r})", np.array(column))
    if not (categorical or action.dtype == object):
        return {"action": action}
    labels, _ = actions.distinct(action)
    folded = Counter(_folded(label) for label in labels if isinstance(label, str))
    if not categorical and max(folded.values(), default=0) > 1:
        twins = [label for label in labels if folded[_folded(label)] > 1]
        raise InputError(
            f"{name!r} holds {listed(twins)}, which differ only in letter case or spacing; use one spelling, or name "
            f"the column in {spelled('categorical')} if they are different actions"
        )
    return {"action": action, "action_labels": labels, "more_actions": True}


def _folded(label: str) -> str:
    return " ".join(unicodedata.normalize("NFKC", label).casefold().split()).rstrip(".")


def _observations(obs: Choice, next_obs: Choice | None, cells: Cells, declared: set[str]) -> dict[str, Any]:
    names = list(obs) if isinstance(obs, dict) else members(obs)
    following = [next_obs[key] for key in obs] if isinstance(next_obs, dict) and set(next_obs) == set(names) else None
    following = following or members(next_obs or [])
    empty = _empty_rows(following, cells)
    if empty is not None and _empty_rows(members(obs), cells) is not None:
        empty = None  # a state may have nothing but gaps

    def pieces() -> Iterator[list[Any]]:
        import pyarrow.compute as pc

        for place, name in enumerate(members(obs)):
            pair = [cells(each) for each in (name, *following[place : place + 1])]
            if any(column is None for column in pair):
                raise _NestedError
            yield pair if empty is None else [pair[0], pc.if_else(empty, *_alike(*pair))]

    labelled = {key for key, name in zip(names, members(obs), strict=True) if name in declared}
    schema, arrays = Schema.fit(names, pieces(), labelled)
    found: dict[str, Any] = dict(zip(("obs", "next_obs"), arrays, strict=False))
    if schema.numeric and isinstance(obs, dict):
        return {field: schema.restore(array) for field, array in found.items()} | {"no_next": empty}
    if schema.numeric and isinstance(obs, str):
        found = {field: array[:, 0] for field, array in found.items()}
    return found | {"schema": schema, "no_next": empty}


def _empty_rows(names: list[str], cells: Cells) -> np.ndarray | None:
    """bool [n]: the rows on which all of these columns are empty, as an episode's last next_obs often is."""
    empty = None
    for name in names:
        if (column := cells(name)) is None:
            return None
        empty = np.asarray(column.is_null(nan_is_null=True)) & (True if empty is None else empty)
        if not empty.any():
            return None
    return empty


def _alike(column: Any, following: Any) -> tuple[Any, Any]:
    """Both in one type. A gap turns pandas's integers into floats, which this undoes."""
    import pyarrow as pa

    try:
        return column, following.cast(column.type)
    except pa.ArrowException:
        return column, following
