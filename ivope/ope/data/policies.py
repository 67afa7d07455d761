"""The policy under evaluation: any callable on a batch of observations, with its output checked."""

import contextlib
import inspect
import numbers
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

from ivope.errors import InputError
from ivope.ope.data.actions import MAX_ACTIONS, Labels, distinct
from ivope.ope.data.observations import Layout, Observations, apply, count, take
from ivope.ope.data.transitions import Transitions

Act = Callable[..., Any]

CHUNK_ROWS = 32_768
CHUNK_NUMBERS = 2**22
SUM_TOLERANCE = 5e-3  # admits half precision and probabilities typed to three decimals

_SCORES = "apply softmax or argmax, or load the policy with --scores (in Python, load_policy(..., scores=True))"


class PolicyFailed(RuntimeError):
    """A policy that had answered before raised an exception. The other policies' results stand."""


class Declared:
    """A callable policy that knows facts about itself, as one loaded from a checkpoint does. None is unknown."""

    gamma: float | None = None
    path: str | None = None
    discrete: bool | None = None
    n_actions: int | None = None  # if given, the whole numbers that it returns are positions, and never labels
    notes: tuple[str, ...] = ()
    logged_only = False

    __call__: Act

    def check(self, data: Transitions) -> None:
        """Raises `InputError` if the log shows that the policy was loaded wrongly."""

    def view(self, layout: Layout, flat: np.ndarray) -> Any:
        """What it is called on, from flat observations."""
        return layout.shown(flat)


class _Output(NamedTuple):
    """A policy's answer for a chunk of rows."""

    rows: slice
    values: np.ndarray
    columns: list[Any] | None  # their names, if it returned a frame
    allowed: np.ndarray | None


class Policy:
    """A named callable, which is handed copies of the observations in bounded chunks and whose output is checked.

    Its methods take observations as the log holds them or, with a `layout`, flat ones.
    """

    def __init__(self, name: str, act: Act) -> None:
        if not callable(act):
            raise InputError(f"policy {name!r} is a {type(act).__name__}; give a callable on a batch of observations")
        self.name = name
        self.act = act
        self._declared = act if isinstance(act, Declared) else Declared()
        self.gamma, self.path, self.notes = self._declared.gamma, self._declared.path, self._declared.notes
        # Exploration is mixed in here, because only the log may know how many actions there are.
        self._epsilon, self._inner = (act.epsilon, act.act) if isinstance(act, EpsilonGreedy) else (0.0, act)
        self._known = self._inner if isinstance(self._inner, Declared) else Declared()
        self.logged_only = self._known.logged_only  # whether it can be asked only about rows that the log holds
        self._takes_rng, self._takes_allowed = takes_rng(self._inner), takes(self._inner, "allowed")
        self._answered = False

    def __repr__(self) -> str:
        return f"Policy({self.name!r})"

    def check(self, data: Transitions) -> None:
        """Refuses a policy that only the log shows to be unusable, such as a checkpoint that lacks its statistics."""
        self._known.check(data)
        self.logged_only |= self._known.logged_only

    def check_allowed(self, obs: np.ndarray, layout: Layout, labels: Labels | None) -> None:
        """Refuses a policy that has no allowed action to take on some logged row."""
        for output in self._outputs(obs, np.random.default_rng(0), layout):
            table = np.zeros((len(output.values), layout.masked), np.float32)
            self._fill(table, output, labels)
            if (stuck := ~(table * output.allowed).any(axis=1)).any():
                raise self._error(
                    f"takes only actions that are not allowed at row {output.rows.start + stuck.argmax()}; give it a "
                    "parameter `allowed`, which gets a bool array [n, actions], or return probabilities"
                )

    def probabilities(
        self,
        obs: Observations,
        n_actions: int,
        rng: np.random.Generator,
        layout: Layout | None = None,
        labels: Labels | None = None,
        dtype: type = np.float32,
    ) -> np.ndarray:
        """The chance of each discrete action, [n, n_actions]. Only allowed actions get any."""
        self._require_kind(discrete=True)
        if self._declared.n_actions not in (None, n_actions):
            raise self._error(f"takes {self._declared.n_actions} actions, but the log has {n_actions}")
        table = np.zeros((count(obs), n_actions), dtype)
        for output in self._outputs(obs, rng, layout):
            rows, uniform = table[output.rows], 1 / n_actions
            self._fill(rows, output, labels)
            if output.allowed is not None:
                uniform = output.allowed / output.allowed.sum(axis=1, keepdims=True)
                rows *= output.allowed
                totals = rows.sum(axis=1, keepdims=True)  # 0 only in an invented state
                rows[:] = np.where(totals > 0, rows / np.where(totals > 0, totals, 1), uniform)
            if self._epsilon:
                rows += self._epsilon * (uniform - rows)
        return table

    def actions(
        self, obs: Observations, size: int, rng: np.random.Generator, layout: Layout | None = None
    ) -> np.ndarray:
        """One continuous action for each row, float32 [n, size]."""
        self._require_kind(discrete=False)
        actions = np.empty((count(obs), size), np.float32)
        for rows, values, *_ in self._outputs(obs, rng, layout):
            if values.size != len(values) * size or values.dtype == object:
                returned = "text" if values.dtype == object else f"shape {values.shape}"
                raise self._error(
                    f"returned {returned}, but the log's actions are continuous with size {size}; return numbers "
                    f"of shape {(len(values), size)}, or load the log with discrete=True (--discrete)"
                )
            actions[rows] = values.reshape(-1, size)
        return actions

    def actions_shown(
        self, obs: Observations, rng: np.random.Generator, layout: Layout | None, labels: Labels
    ) -> Labels:
        """`labels`, and any more actions that the policy's output on `obs` implies."""
        self._require_kind(discrete=True)
        for output in self._outputs(obs, rng, layout):
            names, values = self._named(output, labels)
            if values.ndim == 2:
                self._normalised(values, values.shape[1], output.rows.start)
            if names is None:
                taken = self._indices(values, MAX_ACTIONS, output.rows.start).max() + 1 if values.ndim == 1 else None
                names = list(range(max(taken or values.shape[1], self._declared.n_actions or 0)))
                names = names if labels.are_positions else []
            labels = labels.including(names)
        return labels

    def _fill(self, table: np.ndarray, output: _Output, labels: Labels | None) -> None:
        """Writes the chances into `table` [rows, actions], which holds zeros."""
        labels = labels or Labels(tuple(range(table.shape[1])), table.shape[1])
        names, values = self._named(output, labels)
        start, places = output.rows.start, None
        if names is not None:
            places = labels.places(names)
            if (places < 0).any():
                raise self._error(
                    f"returned the action {names[int(places.argmin())]!r}, which is not among the log's; if it is "
                    "one, list them all in action_labels (--action-labels)"
                )
        if values.ndim == 2:
            columns = slice(None) if places is None else places
            table[:, columns] = self._normalised(values, table.shape[1] if names is None else len(names), start)
        else:
            taken = self._indices(values, table.shape[1], start) if places is None else places[values]
            table[np.arange(len(table)), taken] = 1

    def _named(self, output: _Output, labels: Labels) -> tuple[list[Any] | None, np.ndarray]:
        """The output as choices [n] or chances [n, k], with the labels that they index. None means positions."""
        values, columns = output.values, output.columns
        if values.ndim > 2 or (values.dtype == object and values.size != len(values)):
            raise self._error(f"returned shape {values.shape}; return actions [n] or probabilities [n, actions]")
        if values.size == len(values) and not (len(labels.names) == 1 and values.ndim == 2 and (values == 1).all()):
            values = values.reshape(-1)
        if values.dtype == object:
            return distinct(values)
        if values.ndim == 2 and columns and (labels.places(columns) >= 0).any():
            return columns, values
        if labels.are_positions or self._known.n_actions:
            return None, values
        if values.ndim == 2 and values.shape[1] != labels.width:
            if values.shape[1] == labels.logged:
                return list(labels.names[: labels.logged]), values
            logged = labels.names[: labels.logged]
            by_value = all(isinstance(name, int) and 0 <= name < values.shape[1] for name in logged)
            self._normalised(values, values.shape[1] if by_value else labels.logged, output.rows.start)
            return list(range(values.shape[1])), values
        if values.ndim == 1 and not labels.has_numbers:
            return list(labels.names), self._indices(values, len(labels.names), output.rows.start)
        if values.dtype.kind == "f" and not any(isinstance(name, float) for name in labels.names):
            self._require_whole(values, values != np.floor(values), output.rows.start)
        return distinct(values)

    def _outputs(self, obs: Observations, rng: np.random.Generator, layout: Layout | None) -> Iterator[_Output]:
        """The policy's finite output, a chunk at a time."""
        step, total = max(1, min(CHUNK_ROWS, CHUNK_NUMBERS // max(Layout.of(obs).size, 1))), count(obs)
        for start in range(0, total, step):
            rows = slice(start, min(start + step, total))
            chunk: Any = take(obs, rows)
            allowed = layout.allowed(chunk) if layout else None
            shown = self._known.view(layout, chunk) if layout else apply(np.copy, chunk)
            values, columns = self._call(shown, rng, allowed, layout or Layout.of(chunk))
            if values.shape[:1] != (count(chunk),):
                raise self._error(
                    f"returned shape {values.shape} for a batch of {count(chunk)} observations; it is called on a "
                    "whole batch, and must return one action, or one row of probabilities, for each"
                )
            if values.dtype.kind == "f" and not np.isfinite(values).all():
                raise self._error(f"returned NaN or infinity at row {start + _first_row(~np.isfinite(values))}")
            yield _Output(rows, values, columns, allowed)

    def _call(
        self, obs: Any, rng: np.random.Generator, allowed: np.ndarray | None, layout: Layout
    ) -> tuple[np.ndarray, list[Any] | None]:
        options: dict[str, Any] = {"rng": rng} if self._takes_rng else {}
        if self._takes_allowed and allowed is not None:
            options["allowed"] = allowed.copy()
        try:
            output = self._inner(obs, **options)
            values = _as_actions(output)
        except InputError as error:
            raise InputError(f"policy {self.name!r}: {error}") from error
        except Exception as error:
            cause = f"{type(error).__name__}: {error}"
            if self._answered:
                raise PolicyFailed(f"policy {self.name!r} raised {cause}") from error
            if hasattr(obs, "columns"):
                raise self._error(f"failed: {cause}. It is handed a pandas frame, {layout.describe()}") from error
            raise self._error(
                f"failed on a batch of {count(obs)} observations of shape {observation_shape(obs)}: {cause}. "
                "It must take a NumPy batch of the log's observations"
            ) from error
        self._answered = True
        columns = getattr(output, "columns", None)
        return values, None if columns is None or type(columns).__name__ == "RangeIndex" else list(columns)

    def _require_whole(self, values: np.ndarray, bad: np.ndarray, start: int) -> None:
        if bad.any():
            raise self._error(
                f"returned {values[bad].flat[0]:g} at row {start + _first_row(bad)}, but the log's actions are "
                "discrete; return its actions, or probabilities with one column for each. If the actions are "
                "amounts, load the log with discrete=False (--continuous)"
            )

    def _indices(self, column: np.ndarray, n_actions: int, start: int) -> np.ndarray:
        self._require_whole(column, (column < 0) | (column % 1 != 0 if column.dtype.kind == "f" else False), start)
        if int(column.max()) >= n_actions:
            raise self._error(
                f"returned action {int(column.max())} at row {start + int(column.argmax())}, but the actions are "
                f"0 to {n_actions - 1}; if there are more, set n_actions on the log"
            )
        return column.astype(np.intp, copy=False)

    def _normalised(self, output: np.ndarray, n_actions: int, start: int) -> np.ndarray:
        if output.shape[1] != n_actions:
            raise self._error(
                f"returned {output.shape[1]} columns, but there are {n_actions} actions; "
                "return one probability for each"
            )
        table = output.astype(np.float64, copy=False)
        totals = np.einsum("na->n", table)  # several times quicker than sum(axis=1) on narrow rows
        if table.min() < 0:
            row = _first_row(table < 0)
            logarithms = table.max() <= 0 and abs(np.exp(table[row]).sum() - 1) < SUM_TOLERANCE
            guess = "log-probabilities; apply exp" if logarithms else f"logits or Q-values; {_SCORES}"
            raise self._error(f"returned negative probabilities at row {start + row}. They look like {guess}")
        if totals.min() < 1 - SUM_TOLERANCE or totals.max() > 1 + SUM_TOLERANCE:
            row = _first_row(np.abs(totals - 1) > SUM_TOLERANCE)
            raise self._error(
                f"returned probabilities that do not sum to 1: row {start + row} sums to {totals[row]:.4g}. "
                f"If they are logits or Q-values, {_SCORES}"
            )
        return table / totals[:, None]

    def _require_kind(self, discrete: bool) -> None:
        if self._declared.discrete not in (None, discrete):
            own, logged = ("continuous", "discrete") if discrete else ("discrete", "continuous")
            raise self._error(f"takes {own} actions, but the log's actions were read as {logged}")

    def _error(self, fault: str) -> InputError:
        return InputError(f"policy {self.name!r} {fault}")


class EpsilonGreedy(Declared):
    """`act`, replaced with probability `epsilon` by a uniform draw from all the actions."""

    def __init__(self, act: Act, epsilon: float, n_actions: int | None = None) -> None:
        if not isinstance(epsilon, numbers.Real) or not 0 <= epsilon <= 1:
            raise InputError(f"epsilon is {epsilon!r}; give a probability from 0 to 1")
        known = act if isinstance(act, Declared) else Declared()
        if known.discrete is False:
            raise InputError("epsilon needs discrete actions, and this policy's are continuous; use stochastic instead")
        if isinstance(act, EpsilonGreedy):
            act, epsilon = act.act, 1 - (1 - epsilon) * (1 - act.epsilon)
        self.act: Act = act
        self.epsilon: float = float(epsilon)
        self.gamma, self.path, self.notes, self.discrete = known.gamma, known.path, known.notes, True
        self.n_actions = n_actions or known.n_actions
        self._checked: Policy = Policy("epsilon-greedy", self)

    def __call__(self, obs: Observations, rng: np.random.Generator | None = None) -> np.ndarray:
        if self.n_actions is None:
            raise InputError("outside an evaluation, an epsilon-greedy policy must be given n_actions")
        batch = obs if isinstance(obs, dict) else np.asarray(obs)
        return self._checked.probabilities(batch, self.n_actions, rng or np.random.default_rng())


def epsilon_greedy(act: Act, epsilon: float, n_actions: int | None = None) -> EpsilonGreedy:
    """The epsilon-greedy form of `act`, which returns probabilities. `n_actions` defaults to the log's."""
    return EpsilonGreedy(act, epsilon, n_actions)


def draw_actions(probabilities: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """One action from each row of `probabilities` [n, A], as int64 [n]."""
    running = np.cumsum(probabilities, axis=1, dtype=np.float64)
    return (running <= rng.random((len(running), 1)) * running[:, -1:]).sum(axis=1)


def observation_shape(obs: Observations) -> tuple[int, ...] | dict[str, tuple[int, ...]]:
    """The shape of one observation in a batch."""
    return {key: part.shape[1:] for key, part in obs.items()} if isinstance(obs, dict) else obs.shape[1:]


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


def _as_actions(output: Any) -> np.ndarray:
    """A policy's output as numbers, or as an object array of text."""
    if hasattr(output, "detach") or isinstance(output, tuple):
        return as_numbers(output)
    try:
        array = np.asarray(output)
    except ValueError:  # ragged
        return as_numbers(output)
    if array.dtype.kind not in "OUT" or not array.ndim:
        return as_numbers(output if array.dtype.kind not in "biuf" else array)
    import pandas as pd

    if (missing := pd.isna(array)).any():
        raise InputError(f"it returned no action for row {_first_row(missing)} of a batch")
    return array.astype(object) if any(isinstance(cell, str) for cell in array.flat) else as_numbers(array.tolist())


def takes(act: Act, parameter: str) -> bool:
    try:
        return parameter in inspect.signature(act).parameters
    except (TypeError, ValueError):  # built-ins have no signature
        return False


def takes_rng(act: Act) -> bool:
    return takes(act, "rng")


def _first_row(bad: np.ndarray) -> int:
    return int(bad.reshape(len(bad), -1).any(axis=1).argmax())
