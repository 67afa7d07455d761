"""What a policy returns, checked and read as actions: positions, labels, probabilities or amounts."""

import contextlib
from dataclasses import dataclass
from typing import Any

import numpy as np

from ivope.errors import InputError
from ivope.ope.data.actions import MAX_ACTIONS, Labels, distinct

SUM_TOLERANCE = 5e-3  # admits half precision and probabilities typed to three decimals

_SCORES = "apply softmax or argmax, or load the policy with --scores (in Python, load_policy(..., scores=True))"


@dataclass(frozen=True, eq=False)
class Output:
    """One policy's answer for a chunk of rows.

    Attributes:
        values: numbers, or an object array of text.
        columns: their names, if it returned a frame.
        positional: whether its whole numbers are positions, whatever the log calls its actions.
    """

    policy: str
    rows: slice
    values: np.ndarray
    columns: list[Any] | None
    positional: bool

    def __post_init__(self) -> None:
        size = self.rows.stop - self.rows.start
        if self.values.shape[:1] != (size,):
            raise self.error(
                f"returned shape {self.values.shape} for a batch of {size} observations; it is called on a whole "
                "batch, and must return one action, or one row of probabilities, for each"
            )
        if self.values.dtype.kind == "f" and not np.isfinite(self.values).all():
            raise self.error(f"returned NaN or infinity at row {self.row(~np.isfinite(self.values))}")

    def error(self, fault: str) -> InputError:
        return InputError(f"policy {self.policy!r} {fault}")

    def row(self, bad: np.ndarray) -> int:
        return self.rows.start + _first_row(bad)

    def amounts(self, size: int) -> np.ndarray:
        """Continuous actions [rows, size]."""
        values = self.values
        if values.size != len(values) * size or values.dtype == object:
            returned = "text" if values.dtype == object else f"shape {values.shape}"
            raise self.error(
                f"returned {returned}, but the log's actions are continuous with size {size}; return numbers of "
                f"shape {(len(values), size)}, or load the log with discrete=True (--discrete)"
            )
        return values.reshape(-1, size)

    def write_chances(self, table: np.ndarray, labels: Labels) -> None:
        """Into `table` [rows, actions], which holds zeros."""
        names, values = self._named(labels)
        places = np.arange(table.shape[1]) if names is None else labels.places(names)
        if names is not None and (places < 0).any():
            raise self.error(
                f"returned the action {names[int(places.argmin())]!r}, which is not among the log's; if it is one, "
                "list them all in action_labels (--action-labels)"
            )
        if values.ndim == 2:
            table[:, slice(None) if names is None else places] = self._normalised(values, len(places))
        else:
            table[np.arange(len(table)), places[self._positions(values, len(places))]] = 1

    def extend(self, labels: Labels) -> Labels:
        """`labels`, and any more actions that this output implies."""
        names, values = self._named(labels)
        if values.ndim == 2:
            self._normalised(values, values.shape[1])
        if not labels.are_positions:
            return labels.including(names or [])
        if names is None:
            count = values.shape[1] if values.ndim == 2 else self._positions(values, MAX_ACTIONS).max() + 1
        else:
            count = max((int(name) + 1 for name in names if str(name).isdecimal()), default=0)
        return labels.including(range(min(count, MAX_ACTIONS)))

    def _named(self, labels: Labels) -> tuple[list[Any] | None, np.ndarray]:
        """Choices [n] or chances [n, k], with the labels that they index. None means the log's positions."""
        values, logged = self.values, list(labels.names[: labels.logged])
        if values.ndim > 2 or (values.dtype == object and values.size != len(values)):
            raise self.error(f"returned shape {values.shape}; return actions [n] or probabilities [n, actions]")
        if values.size == len(values) and not (len(labels.names) == 1 and values.ndim == 2 and (values == 1).all()):
            values = values.reshape(-1)
        if values.dtype == object:
            return distinct(values)
        if values.ndim == 2 and self.columns and (labels.places(self.columns) >= 0).any():
            return self.columns, values
        if values.ndim == 2 and values.shape[1] != labels.width:
            width = values.shape[1]
            if width == len(logged):
                return None if width == len(labels.names) else logged, values
            # Where the labels are ids, a wider table has a column for every id.
            by_id = not labels.are_positions and all(isinstance(name, int) and 0 <= name < width for name in logged)
            if not (by_id or labels.are_positions):
                self._normalised(values, len(logged))
            return list(range(width)) if by_id else None, values
        if labels.are_positions or self.positional or (values.ndim == 1 and not labels.has_numbers):
            return None, values
        if values.dtype.kind == "f" and not any(isinstance(name, float) for name in logged):
            self._require_whole(values, values != np.floor(values))
        return distinct(values)

    def _require_whole(self, values: np.ndarray, bad: np.ndarray) -> None:
        if bad.any():
            raise self.error(
                f"returned {values[bad].flat[0]:g} at row {self.row(bad)}, but the log's actions are discrete; return "
                "its actions, or probabilities with one column for each. If the actions are amounts, load the log "
                "with discrete=False (--continuous)"
            )

    def _positions(self, column: np.ndarray, count: int) -> np.ndarray:
        self._require_whole(column, (column < 0) | (column != np.floor(column) if column.dtype.kind == "f" else False))
        if int(column.max()) >= count:
            raise self.error(
                f"returned action {int(column.max())} at row {self.rows.start + int(column.argmax())}, but the actions "
                f"are 0 to {count - 1}; if there are more, set n_actions on the log"
            )
        return column.astype(np.intp, copy=False)

    def _normalised(self, values: np.ndarray, count: int) -> np.ndarray:
        if values.shape[1] != count:
            raise self.error(
                f"returned {values.shape[1]} columns, but there are {count} actions; return one probability for each"
            )
        table = values.astype(np.float64, copy=False)
        totals = np.einsum("na->n", table)  # several times quicker than sum(axis=1) on narrow rows
        if table.min() < 0:
            logarithms = table.max() <= 0 and abs(np.exp(table[_first_row(table < 0)]).sum() - 1) < SUM_TOLERANCE
            guess = "log-probabilities; apply exp" if logarithms else f"logits or Q-values; {_SCORES}"
            raise self.error(f"returned negative probabilities at row {self.row(table < 0)}. They look like {guess}")
        if (off := np.abs(totals - 1) > SUM_TOLERANCE).any():
            raise self.error(
                f"returned probabilities that do not sum to 1: row {self.row(off)} sums to {totals[off][0]:.4g}. "
                f"If they are logits or Q-values, {_SCORES}"
            )
        return table / totals[:, None]


def as_numbers(output: Any) -> np.ndarray:
    """A policy's output, which may be a list or a tensor on any device, as an array."""
    if hasattr(output, "detach"):
        output = output.detach().cpu()
        output = output.double() if output.is_floating_point() else output  # NumPy has no bfloat16
    with contextlib.suppress(ValueError):  # ragged
        if (array := np.asarray(output)).dtype.kind in "biuf":
            return array
    hint = "; if it returns (actions, state), keep only the actions" if isinstance(output, tuple) else ""
    raise InputError(f"it returned a {type(output).__name__} that is not one array of numbers{hint}")


def as_actions(output: Any) -> np.ndarray:
    """A policy's output as numbers, or as an object array of text."""
    array = np.zeros(())
    if not (hasattr(output, "detach") or isinstance(output, tuple)):
        with contextlib.suppress(ValueError):  # ragged
            array = np.asarray(output)
    if array.dtype.kind not in "OUT" or not array.ndim:
        return as_numbers(array if array.ndim else output)
    import pandas as pd

    if (missing := pd.isna(array)).any():
        raise InputError(f"it returned no action for row {_first_row(missing)} of a batch")
    return array.astype(object) if any(isinstance(cell, str) for cell in array.flat) else as_numbers(array.tolist())


def _first_row(bad: np.ndarray) -> int:
    return int(bad.reshape(len(bad), -1).any(axis=1).argmax())
