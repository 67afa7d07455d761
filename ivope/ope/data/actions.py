"""A log's actions: amounts, positions from 0, or labels.

A label is whatever the environment or the table calls an action: text, a number, or a tuple for a multi-discrete
action. Estimators see only its position in the list of labels.
"""

import itertools
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from ivope.errors import InputError
from ivope.numerics.hashing import fingerprints
from ivope.ope.data import fields

MAX_ACTIONS = 65_536
MAX_EVALUATED = 2000


@dataclass(frozen=True)
class Labels:
    """The names of discrete actions. The first `logged` are the log's own, and only some policy takes the rest."""

    names: tuple[Any, ...]
    logged: int

    @cached_property
    def _places(self) -> dict[Any, int]:
        return {_spelling(name): place for place, name in enumerate(self.names)}

    @cached_property
    def are_positions(self) -> bool:
        """Whether the log's actions are 0, 1, 2 and so on, with no other names."""
        return self.names[: self.logged] == tuple(range(self.logged))

    @cached_property
    def has_numbers(self) -> bool:
        """Whether a number could be a label, and so cannot stand for a position."""
        return any(isinstance(key, str) and key.lstrip("-").replace(".", "", 1).isdigit() for key in self._places)

    @property
    def width(self) -> int:
        """How many parts a multi-discrete action has, else 0."""
        return len(self.names[0]) if isinstance(self.names[0], tuple) else 0

    def places(self, names: Iterable[Any]) -> np.ndarray:
        """The position of each name, or -1."""
        return np.array([self._places.get(_spelling(name), -1) for name in names], np.int64)

    def including(self, names: Sequence[Any]) -> "Labels":
        new = {_spelling(name): name for name, place in zip(names, self.places(names), strict=True) if place < 0}
        return Labels((*self.names, *new.values()), self.logged) if new else self


def _spelling(name: Any) -> Any:
    """The same for 10, 10.0 and "10", as a file does not say which it holds."""
    if isinstance(name, tuple | str):
        return name.strip() if isinstance(name, str) else name
    return str(int(name)) if name == int(name) else repr(float(name))


def distinct(values: np.ndarray) -> tuple[list[Any], np.ndarray]:
    """The sorted labels in `values` [n] or [n, k], and the position of each row's among them."""
    if values.ndim > 1:
        _, rows, codes = np.unique(fingerprints(values), return_index=True, return_inverse=True)
        names: list[Any] = [tuple(row) for row in values[rows].astype(np.int64).tolist()]
    else:
        import pandas as pd

        codes, found = pd.factorize(values)
        names = [int(name) if not isinstance(name, str) and name == int(name) else name for name in found.tolist()]
    order = sorted(range(len(names)), key=lambda place: (isinstance(names[place], str), names[place]))
    return [names[place] for place in order], np.argsort(order)[codes]


def checked(name: str, value: Any) -> np.ndarray:
    """Actions as they were logged: finite numbers [n, ...], or text [n]."""
    array = np.asarray(value) if isinstance(value, list | tuple) and all(map(np.isscalar, value[:1])) else value
    if not (hasattr(array, "dtype") and hasattr(array, "__array__")) or hasattr(array, "detach"):
        return fields.numbers(name, value)
    array = np.asarray(array)
    if array.dtype.kind not in "OUT" or not any(isinstance(cell, str) for cell in array.flat):
        return fields.numbers(name, value)
    if isinstance(value, list | tuple):
        array = np.array(value, object)  # which keeps NaN from becoming text
    import pandas as pd

    if array.size != len(array):
        raise InputError(f"{name} holds text, so it must be one column; join the parts into one label")
    array = array.reshape(-1).astype(object, copy=False)
    if (missing := pd.isna(array)).any():
        raise InputError(f"{name} is missing at row {missing.argmax()} (counting from 0); fill it in or drop that row")
    return array


def encode(
    array: np.ndarray, n_actions: int | None, discrete: bool | None, labels: Sequence[Any] | None
) -> tuple[np.ndarray, int | None, list[Any] | None]:
    """The actions as int64 [n] or float [n, k]; how many there are, if discrete; and their labels, if they have any."""
    if n_actions is not None and (isinstance(n_actions, bool) or not isinstance(n_actions, int | np.integer)):
        n_actions = 0
    if n_actions is not None and n_actions < 1:
        raise InputError("n_actions (--n-actions) must be a positive whole number")
    text, one_column = array.dtype == object, array.size == len(array)
    if discrete is not None and not discrete:
        if n_actions is not None or labels is not None or text:
            cause = "the actions are labels" if n_actions is None else "n_actions (--n-actions) is for discrete actions"
            raise InputError(f"{cause}; drop it or discrete=False (--continuous)")
        return fields.floats(array.reshape(len(array), -1)), None, None
    array = array.reshape(len(array)) if one_column else array.reshape(len(array), -1)
    if text or labels is not None:
        return _labelled(array, n_actions, labels)
    asked = discrete or n_actions is not None
    fraction = fields.first_bad_row(array, lambda part: part != np.floor(part)) if array.dtype.kind == "f" else None
    if asked and fraction is not None:
        raise InputError(
            f"discrete actions must be whole numbers, but action holds {array[fraction]} at row {fraction}; "
            "name the column in categorical (--categorical) if those are labels"
        )
    if not asked and (fraction is not None or array.min() < 0 or not (one_column or _few_choices(array))):
        return encode(array, None, False, None)
    if not one_column:
        ranges = [range(min(0, int(part.min())), int(part.max()) + 1) for part in array.T]
        return _labelled(array, n_actions, combinations(ranges))
    shown = int(array.max()) + 1
    if n_actions is None and discrete and (array.min() < 0 or shown > MAX_EVALUATED):
        return _labelled(array, None, None)
    if n_actions is not None and (outside := (array < 0) | (array >= n_actions)).any():
        row = int(outside.argmax())
        raise InputError(f"action holds {array[row]} at row {row}, but n_actions (--n-actions) is {n_actions}")
    return array.astype(np.int64, copy=False), _within_limit(int(n_actions or shown)), None


def combinations(choices: Sequence[range]) -> list[Any] | None:
    """Every multi-discrete action, or None if they are too many to evaluate."""
    return list(itertools.product(*choices)) if math.prod(map(len, choices)) <= MAX_EVALUATED else None


def _few_choices(array: np.ndarray) -> bool:
    """Whether several columns look multi-discrete. Amounts are stored as floats, or have many values."""
    return array.dtype.kind in "biu" and math.prod(int(most) + 1 for most in array.max(axis=0)) <= MAX_EVALUATED


def _labelled(
    array: np.ndarray, n_actions: int | None, labels: Sequence[Any] | None
) -> tuple[np.ndarray, int, list[Any] | None]:
    found, codes = distinct(array)
    names = found if labels is None else [_plain(label) for label in labels]
    if not names or len(set(map(_spelling, names))) < len(names):
        raise InputError(f"each action needs one label, but they are {names!r:.200}")
    if n_actions not in (None, len(names)):
        raise InputError(
            f"n_actions (--n-actions) is {n_actions}, but there are {len(names)} labels; "
            "list them all in action_labels (--action-labels)"
        )
    codes = Labels(tuple(names), len(names)).places(found)[codes]
    if (unknown := codes < 0).any():
        row = int(unknown.argmax())
        raise InputError(f"action holds {array[row]} at row {row}, which is not among {names!r:.200}")
    return codes, _within_limit(len(names)), None if names == list(range(len(names))) else names


def _plain(label: Any) -> Any:
    label = label.tolist() if hasattr(label, "tolist") else label
    return tuple(map(int, label)) if isinstance(label, list | tuple) else label


def _within_limit(count: int) -> int:
    if count > MAX_ACTIONS:
        raise InputError(
            f"action implies {count:,} discrete actions, and the limit is {MAX_ACTIONS:,}; pass discrete=True "
            "(--discrete) if they are ids, or discrete=False (--continuous) if they are amounts"
        )
    return count
