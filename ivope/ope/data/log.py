"""A log made ready for estimation: flat arrays, and everything that does not depend on the policy."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from ivope.errors import InputError
from ivope.iv import Points, Remembers, Term
from ivope.ope.data.observations import Layout, parts, take
from ivope.ope.data.policies import Policy, PolicyFailed
from ivope.ope.data.resets import reset_rows
from ivope.ope.data.runs import chained
from ivope.ope.data.transitions import Transitions
from ivope.ope.returns import Return

# Limits on rows x columns, which keep each working array within 4 GB.
MAX_NUMBERS = 10**9
MAX_ACTIONS = 2000


@dataclass(frozen=True, eq=False)
class Log(Remembers):
    """The rows that count. A terminal row's `next_obs` is its `obs`, as nothing may depend on it.

    `n_actions` is None for continuous actions. `weight` has mean 1. `episode` numbers each row's run, and
    `start_episode` each start state's, where that is known.
    """

    data: Transitions
    returns: Return
    layout: Layout
    n_actions: int | None
    obs: np.ndarray
    action: np.ndarray
    reward: np.ndarray
    next_obs: np.ndarray
    terminated: np.ndarray
    weight: np.ndarray
    episode: np.ndarray
    start_obs: np.ndarray
    start_episode: np.ndarray | None
    dropped: int
    outcomes: dict[str, np.ndarray]
    propensity: np.ndarray | None
    segments: list[Any]
    start_segment: np.ndarray | None

    @classmethod
    def of(cls, data: Transitions, policies: Sequence[Policy], returns: Return) -> "Log":
        for policy in policies:
            policy.check(data)
        layout, n_actions = Layout.of(data.obs), _count_actions(data, policies)
        _check_size(len(data), layout.size, n_actions or 1)
        resets = reset_rows(data)
        counts = ~resets if data.weight is None else ~resets & (data.weight > 0)
        rows = slice(None) if counts.all() else counts
        obs, next_obs = layout.flatten(take(data.obs, rows)), layout.flatten(take(data.next_obs, rows))
        terminated = data.terminated[rows]
        next_obs[terminated] = obs[terminated]
        weight = np.ones(len(obs)) if data.weight is None else data.weight[rows] / np.float64(data.weight[rows].max())
        segments, start_segment = np.zeros(0), None
        if data.start_segments is not None:
            segments, start_segment = np.unique(data.start_segments, return_inverse=True)
        return cls(
            data=data,
            returns=returns.on(terminated, int(data.runs.lengths.max())),
            layout=layout,
            n_actions=n_actions,
            obs=obs,
            action=data.action[rows],
            reward=data.reward[rows].astype(np.float64),
            next_obs=next_obs,
            terminated=terminated,
            weight=weight / weight.mean(),
            episode=data.episode_index[rows],
            start_obs=layout.flatten(data.start_obs),
            start_episode=None if data.start_rows is None else data.episode_index[data.start_rows],
            dropped=int(resets.sum()),
            outcomes={name: values[rows].astype(np.float64) for name, values in data.outcomes.items()},
            propensity=None if data.propensity is None else data.propensity[rows].astype(np.float64),
            segments=segments.tolist(),
            start_segment=start_segment,
        )

    def __len__(self) -> int:
        return len(self.reward)

    def with_reward(self, name: str) -> "Log":
        """The log with that outcome as its reward, and no outcomes. `data` stays as it is."""
        return self._with(reward=self.outcomes[name], outcomes={})

    def of_segment(self, index: int) -> "Log":
        """The same rows, with only the start states of `segments[index]`."""
        starts = np.flatnonzero(self.start_segment == index)
        return self._with(
            start_obs=self.start_obs[starts],
            start_episode=None if self.start_episode is None else self.start_episode[starts],
            segments=[self.segments[index]],
            start_segment=np.zeros(len(starts), int),
        )

    def _with(self, **changes: Any) -> "Log":
        """A copy that shares what has been computed from the states and actions."""
        log = replace(self, **changes)
        vars(log).update({name: vars(self)[name] for name in ("successor", "pixels", "logged") if name in vars(self)})
        return log

    @property
    def gamma(self) -> float:
        return self.returns.gamma

    @cached_property
    def signals(self) -> np.ndarray:
        """What is summed, `[n, 1 + outcomes]`: the reward, then each outcome."""
        return np.column_stack([self.reward, *self.outcomes.values()])

    @cached_property
    def successor(self) -> np.ndarray:
        """The row that goes on from each row, or -1 where none is known to."""
        order = np.argsort(self.episode, kind="stable")
        before, after = order[:-1], order[1:]
        linked = (self.episode[before] == self.episode[after]) & ~self.terminated[before]
        successor = np.full(len(self), -1)
        successor[before] = np.where(linked & chained(self.obs, self.next_obs, order)[1:], after, -1)
        return successor

    @cached_property
    def bounds(self) -> tuple[float, float]:
        return self.returns.bounds(self.reward)

    @cached_property
    def likely_bounds(self) -> tuple[float, float]:
        return self.returns.likely_bounds(self.reward, self.terminated)

    @property
    def span(self) -> float:
        """The width of `likely_bounds`, against which errors are judged large or small."""
        return self.likely_bounds[1] - self.likely_bounds[0] or 1.0

    @cached_property
    def pixels(self) -> np.ndarray:
        """Which columns belong to an image: a grid at least 5 by 5, of bytes or of numbers from 0 to 1."""
        marks = []
        for part in parts(self.data.obs).values():
            grid = part.ndim > 2 and sorted(part.shape[1:])[-2] >= 5
            marks.append(np.full(part[0].size, grid and (part.dtype == np.uint8 or 0 <= part.min() <= part.max() <= 1)))
        return np.concatenate(marks)

    def term(self, obs: np.ndarray, action: np.ndarray) -> Term:
        """Q(obs, action): Q has an output for each discrete action, and takes a continuous one as input."""
        if self.n_actions is None:
            points = Points(
                np.concatenate([obs, action], 1, dtype=obs.dtype), np.pad(self.pixels, (0, action.shape[1]))
            )
            return Term(points, np.ones((len(obs), 1), np.float32))
        chosen = np.zeros((len(obs), self.n_actions), np.float32)
        chosen[np.arange(len(obs)), action] = 1
        return Term(Points(obs, self.pixels), chosen)

    def choice_term(self, obs: np.ndarray, choice: np.ndarray) -> Term:
        """The mean of Q at `obs` under what `ask` returned."""
        return self.term(obs, choice) if self.n_actions is None else Term(Points(obs), choice)

    @cached_property
    def logged(self) -> Term:
        """Q(s, a) for each row."""
        return self.term(self.obs, self.action)

    def ask(self, policy: Policy, obs: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        """The policy at flat observations: probabilities `[n, A]`, or continuous actions `[n, k]`."""
        if self.n_actions is None:
            return policy.actions(self.layout.restore(obs), self.action.shape[1], rng)
        return policy.probabilities(self.layout.restore(obs), self.n_actions, rng)


def _count_actions(data: Transitions, policies: Sequence[Policy]) -> int | None:
    if data.n_actions is None or data.n_actions_declared:
        return data.n_actions
    # Every row is asked, as a policy may take an unlogged action only rarely.
    batches = [data.start_obs] if data.terminated.all() else [data.start_obs, take(data.next_obs, ~data.terminated)]
    shown = [data.n_actions]
    for policy in policies:
        with suppress(PolicyFailed):  # reported when the policy is evaluated
            for obs in batches:
                shown.append(policy.actions_shown(obs, np.random.default_rng(0)))
    return max(shown)


def _check_size(rows: int, width: int, n_actions: int) -> None:
    if n_actions > MAX_ACTIONS:
        raise InputError(
            f"there are {n_actions:,} discrete actions, and the limit is {MAX_ACTIONS:,}; number them from 0 with "
            "no gaps, or load the log with discrete=False if they are amounts"
        )
    if rows * max(width, n_actions) > MAX_NUMBERS:
        raise InputError(
            f"{rows:,} rows x {max(width, n_actions):,} observation columns or actions passes the limit of "
            f"{MAX_NUMBERS:,} numbers; evaluate on fewer episodes"
        )
