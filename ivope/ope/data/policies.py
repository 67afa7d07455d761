"""The policy under evaluation: any callable on a batch of observations, with its output checked."""

import contextlib
import inspect
import math
import numbers
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from ivope.errors import InputError
from ivope.ope.data.observations import Observations, count, parts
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
    n_actions: int | None = None

    __call__: Act

    def check(self, data: Transitions) -> None:
        """Raises `InputError` if the log shows that the policy was loaded wrongly."""


class Policy:
    """A named callable, which is handed copies of the observations in bounded chunks and whose output is checked."""

    def __init__(self, name: str, act: Act) -> None:
        if not callable(act):
            raise InputError(f"policy {name!r} is a {type(act).__name__}; give a callable on a batch of observations")
        self.name = name
        self.logged_only = False  # whether it can be asked only about observations that the log holds
        self.act = act
        self._declared = act if isinstance(act, Declared) else Declared()
        self.gamma = self._declared.gamma
        self.path = self._declared.path
        # Exploration is mixed in here, because only the log may know how many actions there are.
        self._epsilon, self._inner = (act.epsilon, act.act) if isinstance(act, EpsilonGreedy) else (0.0, act)
        self._takes_rng = takes_rng(self._inner)
        self._answered = False

    def __repr__(self) -> str:
        return f"Policy({self.name!r})"

    def check(self, data: Transitions) -> None:
        """Refuses a checkpoint that only the log shows to be unusable, such as one that lacks its statistics."""
        if isinstance(self._inner, Declared):
            self._inner.check(data)

    def probabilities(self, obs: Observations, n_actions: int, rng: np.random.Generator) -> np.ndarray:
        """The chance of each discrete action, float32 [n, n_actions]."""
        self._require_kind(discrete=True)
        if self._declared.n_actions not in (None, n_actions):
            raise self._error(f"takes {self._declared.n_actions} actions, but the log has {n_actions}")
        table = np.zeros((count(obs), n_actions), np.float32)
        for start, output in self._outputs(obs, rng):
            rows = table[start : start + len(output)]
            if output.ndim == 2 and (output.shape[1] > 1 or (n_actions == 1 and output.all())):
                rows[:] = self._normalised(output, n_actions, start)
            else:
                rows[np.arange(len(rows)), self._indices(output, n_actions, start)] = 1
        if self._epsilon:
            table *= 1 - self._epsilon
            table += self._epsilon / n_actions
        return table

    def actions(self, obs: Observations, size: int, rng: np.random.Generator) -> np.ndarray:
        """One continuous action for each row, float32 [n, size]."""
        self._require_kind(discrete=False)
        actions = np.empty((count(obs), size), np.float32)
        for start, output in self._outputs(obs, rng):
            if output.size != len(output) * size:
                raise self._error(
                    f"returned shape {output.shape}, but the log's actions are continuous with size {size}; "
                    f"return shape {(len(output), size)}"
                )
            actions[start : start + len(output)] = output.reshape(-1, size)
        return actions

    def actions_shown(self, obs: Observations, rng: np.random.Generator) -> int:
        """The least number of discrete actions that the policy's output on `obs` implies."""
        self._require_kind(discrete=True)
        shown = self._declared.n_actions or 1
        for start, output in self._outputs(obs, rng):
            if output.ndim == 2 and output.shape[1] > 1:
                shown = max(shown, self._normalised(output, output.shape[1], start).shape[1])
            else:
                shown = max(shown, int(self._indices(output, 2**31, start).max()) + 1)
        return shown

    def _outputs(self, obs: Observations, rng: np.random.Generator) -> Iterator[tuple[int, np.ndarray]]:
        """Each chunk's first row, and the policy's finite output with one row for each observation."""
        width = sum(math.prod(part.shape[1:]) for part in parts(obs).values())
        step = max(1, min(CHUNK_ROWS, CHUNK_NUMBERS // max(width, 1)))
        total = count(obs)
        for start in range(0, total, step):
            rows, size = slice(start, start + step), min(step, total - start)
            chunk = {key: part[rows].copy() for key, part in obs.items()} if isinstance(obs, dict) else obs[rows].copy()
            output = self._call(chunk, rng)
            if output.shape[:1] != (size,):
                raise self._error(
                    f"returned shape {output.shape} for a batch of {size} observations; it is called on a whole "
                    "batch, and must return one action, or one row of probabilities, for each"
                )
            if output.dtype.kind == "f" and not np.isfinite(output).all():
                raise self._error(f"returned NaN or infinity at row {start + _first_row(~np.isfinite(output))}")
            yield start, output

    def _call(self, obs: Observations, rng: np.random.Generator) -> np.ndarray:
        try:
            output = as_numbers(self._inner(obs, rng=rng) if self._takes_rng else self._inner(obs))
        except InputError as error:
            raise InputError(f"policy {self.name!r}: {error}") from error
        except Exception as error:
            if self._answered:
                raise PolicyFailed(f"policy {self.name!r} raised {type(error).__name__}: {error}") from error
            raise self._error(
                f"failed on a batch of {count(obs)} observations of shape {observation_shape(obs)}: "
                f"{type(error).__name__}: {error}. It must take a NumPy batch of the log's observations"
            ) from error
        self._answered = True
        return output

    def _indices(self, output: np.ndarray, n_actions: int, start: int) -> np.ndarray:
        if output.size != len(output):
            raise self._error(f"returned shape {output.shape}; return actions [n] or probabilities [n, actions]")
        column = output.reshape(-1)
        if column.min() < 0 or (column.dtype.kind == "f" and (column != np.floor(column)).any()):
            row = _first_row((column < 0) | (column != np.floor(column)))
            raise self._error(
                f"returned {column[row]:g} at row {start + row}, but the log's actions are discrete; return whole "
                "numbers from 0, or probabilities with one column for each action"
            )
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
        self.gamma, self.path, self.discrete = known.gamma, known.path, True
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


def takes_rng(act: Act) -> bool:
    try:
        return "rng" in inspect.signature(act).parameters
    except (TypeError, ValueError):  # built-ins have no signature
        return False


def _first_row(bad: np.ndarray) -> int:
    return int(bad.reshape(len(bad), -1).any(axis=1).argmax())
