"""The Bellman equation as an IV problem: Z = (s, a), X = (s', a', s, a), Y = r, and h is Q.

Under a horizon the steps left join the state, and each row stands at several of their values.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import torch

from ivope.iv import Points, Problem, Setup, States, Term, fixed_point
from ivope.numerics.hashing import fingerprints
from ivope.ope.data.log import Log
from ivope.ope.model_free.columns import Columns
from ivope.ope.model_free.solve import nearness
from ivope.ope.shared import Shared
from ivope.ope.study import Study

MAX_CONTINUOUS_TERMS = 3
KERNEL_POWER = 16
TIMED_ROWS = 200_000  # under a horizon, rows are repeated up to this many
MERGED_NUMBERS = 5 * 10**7


@dataclass(frozen=True, eq=False)
class Arguments:
    """What Q takes: the state with categories spelled out, any steps left, and a continuous action."""

    columns: Columns | None
    pixels: np.ndarray
    n_actions: int | None
    horizon: int | None

    @classmethod
    def of(cls, log: Log) -> "Arguments":
        plain = log.layout.features.all() and not log.layout.levels.any()
        return cls(None if plain else Columns.of(log), log.pixels * plain, log.n_actions, log.returns.horizon)

    def points(self, obs: np.ndarray, left: np.ndarray | int, action: np.ndarray | None = None) -> Points:
        """`left` is 0 for the whole horizon."""
        parts = [obs if self.columns is None else self.columns(obs)]
        if self.horizon:
            share = np.broadcast_to(np.where(left, left, self.horizon) / self.horizon, len(obs))
            parts.append(share[:, None])
        if self.n_actions is None and action is not None:
            parts.append(action)
        values = parts[0] if len(parts) == 1 else np.concatenate(parts, 1, dtype=parts[0].dtype)
        return Points(
            values, np.pad(self.pixels, (0, values.shape[1] - len(self.pixels))) if self.pixels.any() else None
        )

    def taken(self, obs: np.ndarray, left: np.ndarray | int, action: np.ndarray) -> Term:
        """Q(obs, action): Q has an output for each discrete action, and takes a continuous one as input."""
        chosen = np.zeros((len(obs), self.n_actions or 1), np.float32)
        chosen[np.arange(len(obs)), action if self.n_actions else 0] = 1
        return Term(self.points(obs, left, action), chosen)

    def on_flat(self, function: Callable[[np.ndarray], np.ndarray], width: int, flat: np.ndarray) -> np.ndarray:
        """`function` at the first step, on `width` columns of observation and then any continuous action."""
        return function(self.points(flat[:, :width], 0, flat[:, width:]).values)


@dataclass(frozen=True, eq=False)
class Steps:
    """The side of the equation that no policy changes: `rows` of the log, each with so many steps `left`.

    Under a horizon, a finite log's rows that differ only in reward are merged. `kinds` then numbers each logged row's
    kind, and one row of each kind stands at every step.
    """

    arguments: Arguments
    rows: np.ndarray | slice
    left: np.ndarray
    logged: Term
    next_points: Points
    kinds: np.ndarray | None = None

    @classmethod
    def of(cls, shared: Shared) -> "Steps":
        def make() -> Steps:
            log, arguments, kinds = shared.log, Arguments.of(shared.log), None
            rows: np.ndarray | slice = slice(None)
            left = np.full(len(log), 2, np.int32)
            if horizon := log.returns.horizon:
                if merged := _merged(log, arguments, horizon):
                    rows, kinds = np.repeat(merged[0], horizon), merged[1]
                    left = np.tile(np.arange(1, horizon + 1, dtype=np.int32), len(merged[0]))
                else:
                    copies = int(np.clip(TIMED_ROWS // len(log), 1, horizon))
                    rows = np.repeat(np.arange(len(log)), copies)
                    places = np.random.default_rng(shared.seed).random((len(log), 1)) + np.arange(copies)
                    left = 1 + (places.ravel() * horizon / copies).astype(np.int32)
            logged = arguments.taken(log.obs[rows], left, log.action[rows])
            following = arguments.points(log.next_obs[rows], np.maximum(left - 1, 1))
            return cls(arguments, rows, left, logged, following, kinds)

        return shared.once("steps", make)

    def rewards(self, log: Log) -> tuple[np.ndarray, np.ndarray]:
        """Each row's reward and weight."""
        if self.kinds is None:
            return log.reward[self.rows], log.weight[self.rows]
        own = self.kinds[self.rows]
        total, weight = (np.bincount(self.kinds, values)[own] for values in (log.weight * log.reward, log.weight))
        return total / weight, weight / weight.mean()


def _merged(log: Log, arguments: Arguments, horizon: int) -> tuple[np.ndarray, np.ndarray] | None:
    """A row of each kind and each row's kind, if the log is finite and they are few enough."""
    before, after = arguments.points(log.obs, 0), arguments.points(log.next_obs, 0)
    if not log.n_actions or not States.of(before):
        return None
    keys = fingerprints(np.column_stack([before.values, after.values, log.action, log.terminated]))
    first, kinds = np.unique(keys, return_index=True, return_inverse=True)[1:]
    numbers = len(first) * horizon * (before.values.shape[1] + log.n_actions)
    return (first, kinds) if numbers <= MERGED_NUMBERS else None


@dataclass(frozen=True, eq=False, repr=False)
class BellmanProblem(Problem):
    """E[r - Q(s, a) + gamma (1 - terminated) Q(s', a') | s, a] = 0, with the policy's value as the target."""

    study: Study

    @property
    def x(self) -> np.ndarray:
        """(s', a', s, a), one row each."""
        study, log, rows = self.study, self.study.log, Steps.of(self.study.whole).rows
        before, after = (term.points.values for term in self.stencil[:2])
        if log.n_actions is None:
            return np.column_stack([after, before])
        chances = log.ask(study.policy, log.next_obs[rows], np.random.default_rng(study.seed))
        return np.column_stack([after, chances, before, log.action[rows]])

    def setup(self, seed: int, device: torch.device) -> Setup:
        """What an estimator is told besides the moment condition."""
        study, log, steps = self.study, self.study.log, Steps.of(self.study.whole)
        choice = log.ask(study.policy, log.obs, np.random.default_rng(seed))
        preference = (_preference if log.n_actions else _closeness)(log, choice)[steps.rows]
        redraw = partial(_redrawn, study, self.target)
        return fixed_point(
            self, device, steps.kinds is not None, bounds=log.bounds, preference=preference, redraw=redraw
        )


def bellman_problem(study: Study) -> BellmanProblem:
    log, steps, rng = study.log, Steps.of(study.whole), np.random.default_rng(study.seed)
    rows = steps.rows
    following = _next_terms(study, log.next_obs[rows], steps.left, ~log.terminated[rows], rng, steps.next_points)
    stencil, (y, weight) = (steps.logged, *following), steps.rewards(log)
    # The study may keep this problem, so the problem keeps a copy that does not lead back to it.
    return BellmanProblem(stencil, steps.logged, y, weight, start_term(study), replace(study, kept={}, following=None))


def start_term(study: Study) -> Term:
    """The policy's value at each start state, or at repeats of them all."""
    log, arguments, rng = study.log, Steps.of(study.whole).arguments, np.random.default_rng(study.seed)
    if log.n_actions:
        return Term(arguments.points(log.start_obs, 0), _exact_chances(study, log.start_obs, rng))
    repeated = np.tile(log.start_obs, (study.draws(log.start_obs), 1))
    return arguments.taken(repeated, 0, log.ask(study.policy, repeated, rng))


def _redrawn(study: Study, target: Term, rows: np.ndarray, generator: torch.Generator) -> Problem:
    """The problem on these of its rows, with each step taken in the learned model."""
    log, steps, dynamics = study.log, Steps.of(study.whole), study.whole.dynamics()
    rows = np.resize(rows, -(-len(rows) // dynamics.members) * dynamics.members)
    left, rows = steps.left[rows], np.arange(len(log))[steps.rows][rows]
    step = dynamics.step(log.obs[rows], log.action[rows], generator)
    rng = np.random.default_rng(int(torch.randint(2**62, (), generator=generator, device=generator.device)))
    taken = steps.arguments.taken(log.obs[rows], left, log.action[rows])
    stencil = taken, *_next_terms(study, step.next_obs, left, step.survival, rng)
    return Problem(stencil, taken, step.reward[:, study.question.signal], np.ones(len(rows)), target)


def _next_terms(
    study: Study,
    obs: np.ndarray,
    left: np.ndarray,
    survival: np.ndarray,
    rng: np.random.Generator,
    points: Points | None = None,
) -> list[Term]:
    """The terms of -gamma survival E Q(s', a'). The mean over a' is exact where the policy gives probabilities."""
    log, arguments, after = study.log, Steps.of(study.whole).arguments, np.maximum(left - 1, 1)
    discount = -log.gamma * (survival * (left > 1))[:, None]
    if log.n_actions:
        return [Term(points or arguments.points(obs, after), discount * _exact_chances(study, obs, rng))]
    count = min(study.draws(obs), MAX_CONTINUOUS_TERMS)
    return [Term(arguments.points(obs, after, log.ask(study.policy, obs, rng)), discount / count) for _ in range(count)]


def _preference(log: Log, choice: np.ndarray, grades: int = 20) -> np.ndarray:
    """Roughly pi(a | s) over the log's chance of a: how often the policy takes a, over how often the log does, among
    the states where the policy's chance of a is about the same."""
    n_actions = choice.shape[1]
    groups = np.rint(np.sqrt(choice) * grades).astype(np.int32) * n_actions + np.arange(n_actions, dtype=np.int32)
    own = groups[np.arange(len(log)), log.action]
    wanted = np.bincount(groups.ravel(), (choice * log.weight[:, None]).ravel())
    return (wanted[own] + 1) / (np.bincount(own, log.weight)[own] + 1)


def _closeness(log: Log, choice: np.ndarray) -> np.ndarray:
    """The same for continuous actions: a kernel in their distance from the policy's, with mean 1."""
    kernel = nearness((log.action - choice) / (log.action.std(0) + 1e-12)) ** KERNEL_POWER
    return kernel / kernel.mean()


def _exact_chances(study: Study, obs: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """In float64, since the value magnifies any shortfall from 1 by 1 / (1 - gamma)."""
    chances = study.chances(obs, rng).astype(np.float64)
    return chances / np.einsum("na->n", chances)[:, None]
