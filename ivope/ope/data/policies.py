"""The policy under evaluation: any callable on a batch of observations, with its output checked."""

import inspect
import numbers
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from ivope.errors import InputError
from ivope.ope.data.actions import Labels
from ivope.ope.data.observations import Layout, Observations, apply, count, take
from ivope.ope.data.outputs import Output, as_actions
from ivope.ope.data.transitions import Transitions

Act = Callable[..., Any]

CHUNK_ROWS = 32_768
CHUNK_NUMBERS = 2**22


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

    def check_allowed(self, obs: np.ndarray, layout: Layout, labels: Labels) -> None:
        """Refuses a policy that has no allowed action to take on some logged row."""
        for output, allowed in self._outputs(obs, np.random.default_rng(0), layout):
            table = np.zeros((len(output.values), layout.masked), np.float32)
            output.write_chances(table, labels)
            if (stuck := ~np.any(table > 0, axis=1, where=allowed)).any():
                raise self._error(
                    f"takes only actions that are not allowed at row {output.row(stuck)}; give it a "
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
        table: np.ndarray = np.zeros((count(obs), n_actions), dtype)
        labels = labels or Labels(tuple(range(n_actions)), n_actions)
        for output, allowed in self._outputs(obs, rng, layout):
            rows = table[output.rows]
            uniform: Any = 1 / n_actions
            output.write_chances(rows, labels)
            if allowed is not None:
                uniform = allowed / allowed.sum(axis=1, keepdims=True)
                rows *= allowed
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
        for output, _ in self._outputs(obs, rng, layout):
            actions[output.rows] = output.amounts(size)
        return actions

    def actions_shown(
        self, obs: Observations, rng: np.random.Generator, layout: Layout | None, labels: Labels
    ) -> Labels:
        """`labels`, and any more actions that the policy's output on `obs` implies."""
        self._require_kind(discrete=True)
        if labels.are_positions:
            labels = labels.including(range(self._declared.n_actions or 0))
        for output, _ in self._outputs(obs, rng, layout):
            labels = output.extend(labels)
        return labels

    def _outputs(
        self, obs: Observations, rng: np.random.Generator, layout: Layout | None
    ) -> Iterator[tuple[Output, Any]]:
        """The policy's output and the allowed actions or None, a chunk at a time."""
        step, total = max(1, min(CHUNK_ROWS, CHUNK_NUMBERS // max(Layout.of(obs).size, 1))), count(obs)
        for start in range(0, total, step):
            rows = slice(start, min(start + step, total))
            chunk: Any = take(obs, rows)
            allowed = layout.allowed(chunk) if layout else None
            shown = self._known.view(layout, chunk) if layout else apply(np.copy, chunk)
            values, columns = self._call(shown, rng, allowed, layout or Layout.of(chunk))
            yield Output(self.name, rows, values, columns, bool(self._known.n_actions)), allowed

    def _call(
        self, obs: Any, rng: np.random.Generator, allowed: np.ndarray | None, layout: Layout
    ) -> tuple[np.ndarray, list[Any] | None]:
        options: dict[str, Any] = {"rng": rng} if self._takes_rng else {}
        if self._takes_allowed and allowed is not None:
            options["allowed"] = allowed.copy()
        try:
            output = self._inner(obs, **options)
            values = as_actions(output)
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


def takes(act: Act, parameter: str) -> bool:
    try:
        return parameter in inspect.signature(act).parameters
    except (TypeError, ValueError):  # built-ins have no signature
        return False


def takes_rng(act: Act) -> bool:
    return takes(act, "rng")
