"""A log made ready for estimation: flat arrays, and everything that does not depend on the policy."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from ivope.errors import InputError
from ivope.ope.data.actions import MAX_EVALUATED, Labels
from ivope.ope.data.clock import hidden_steps
from ivope.ope.data.observations import Layout, Observations, count, parts, same, take
from ivope.ope.data.policies import Policy, PolicyFailed
from ivope.ope.data.resets import reset_rows
from ivope.ope.data.runs import chained
from ivope.ope.data.transitions import Transitions
from ivope.ope.returns import Return

MAX_NUMBERS = 10**9  # rows x columns, which keeps each working array within 4 GB


@dataclass(frozen=True, eq=False)
class Log:
    """The rows that count, with flat observations as `layout` lays them out. Its arrays may be shared: never write.

    Attributes:
        n_actions, labels: None for continuous actions. They include those that only some policy takes.
        next_obs: for a terminal row, its `obs`, as nothing may depend on it.
        weight: has mean 1. Copies of an episode are left out, and add to its weight.
        episode, start_episode: each row's run, and each start state's where that is known.
        borrowed: the rows whose `next_obs` is that of a like row, and so says nothing new about the dynamics.
        notes: what was changed or assumed, beyond the notes of `data`.
    """

    data: Transitions
    returns: Return
    layout: Layout
    n_actions: int | None
    labels: Labels | None
    obs: np.ndarray
    action: np.ndarray
    reward: np.ndarray
    next_obs: np.ndarray
    terminated: np.ndarray
    borrowed: np.ndarray
    weight: np.ndarray
    episode: np.ndarray
    start_obs: np.ndarray
    start_episode: np.ndarray | None
    dropped: int
    outcomes: dict[str, np.ndarray]
    propensity: np.ndarray | None
    segments: list[Any]
    start_segment: np.ndarray | None
    notes: tuple[str, ...]

    @classmethod
    def of(cls, data: Transitions, policies: Sequence[Policy], returns: Return) -> "Log":
        for policy in policies:
            policy.check(data)
        step = hidden_steps(data)
        layout = replace(data.layout, clock=step is not None)
        _check_size(len(data), layout.size, data.n_actions or 1)
        resets, copies = reset_rows(data), np.bincount(data.originals, minlength=len(data.originals))
        weight = copies[data.episode_index] * ~resets * (1.0 if data.weight is None else _scaled(data.weight))
        rows = slice(None) if weight.all() else np.flatnonzero(weight)
        obs, next_obs, start_obs = _flat_states(data, layout, rows, step)
        terminated = data.terminated[rows]
        labels = _actions_taken(data, layout, policies, [start_obs, next_obs[~terminated]])
        n_actions = None if labels is None else len(labels.names)
        _check_size(len(data), layout.size, n_actions or 1)
        if labels and layout.masked:
            for policy in policies:
                with suppress(PolicyFailed):
                    policy.check_allowed(obs, layout, labels)
        segments, start_segment = np.zeros(0), None
        if data.start_segments is not None:
            segments, start_segment = np.unique(data.start_segments, return_inverse=True)
        return cls(
            data=data,
            returns=returns.on(terminated, int(data.runs.lengths.max())),
            layout=layout,
            n_actions=n_actions,
            labels=labels,
            obs=obs,
            action=data.action[rows],
            reward=data.reward[rows].astype(np.float64),
            next_obs=next_obs,
            terminated=terminated,
            borrowed=data.borrowed[rows],
            weight=weight[rows] / weight[rows].mean(),
            episode=data.episode_index[rows],
            start_obs=start_obs,
            start_episode=None if data.start_rows is None else data.originals,
            dropped=int(resets.sum()),
            outcomes={name: values[rows].astype(np.float64) for name, values in data.outcomes.items()},
            propensity=None if data.propensity is None else data.propensity[rows].astype(np.float64),
            segments=segments.tolist(),
            start_segment=start_segment,
            notes=tuple(notes_on(data, step)),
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
        vars(log).update({name: vars(self)[name] for name in ("successor", "pixels") if name in vars(self)})
        return log

    @property
    def gamma(self) -> float:
        return self.returns.gamma

    @property
    def action_labels(self) -> list[Any] | None:
        """What each discrete action is called."""
        return None if self.labels is None else list(self.labels.names)

    @cached_property
    def signals(self) -> np.ndarray:
        """What is summed, `[n, 1 + outcomes]`: the reward, then each outcome."""
        return np.column_stack([self.reward, *self.outcomes.values()])

    @cached_property
    def successor(self) -> np.ndarray:
        """The row that goes on from each row, or -1 where none is known to."""
        if self.terminated.all():
            return np.full(len(self), -1)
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
        return np.pad(np.concatenate(marks), (0, self.layout.size - self.layout.observed))

    def ask(self, policy: Policy, obs: np.ndarray, rng: np.random.Generator, dtype: type = np.float32) -> np.ndarray:
        """The policy at flat observations: probabilities `[n, A]`, or continuous actions `[n, k]`."""
        if self.n_actions is None:
            return policy.actions(obs, self.action.shape[1], rng, self.layout)
        return policy.probabilities(obs, self.n_actions, rng, self.layout, self.labels, dtype)

    def flat(self, obs: Any) -> np.ndarray:
        """Observations in the form of `data.obs`, or a frame, as `ask` takes them.

        The allowed actions and kept columns are those of the rows that hold the observations, or of the most like.
        """
        data, flat = self.data, self.layout.encode(obs)
        if data.allowed is None and data.kept is None:
            return flat
        batch = self.layout.restore(flat)

        def equals(logged: Observations) -> bool:
            return count(logged) == len(flat) and bool(same(logged, batch).all())

        rows = slice(None) if equals(data.obs) else data.next_rows if equals(data.next_obs) else data.rows_like(batch)
        return _flat(data, self.layout, batch, rows, 0)


def notes_on(data: Transitions, step: np.ndarray | None) -> list[str]:
    """What evaluation makes of copies, and of a deadline that `hidden_steps` found."""
    notes = []
    if copies := int((data.originals != np.arange(len(data.originals))).sum()):
        notes.append(
            f"Episodes that are exact copies of others: {copies:,} of {len(data.originals):,}. They add weight to "
            "their originals, and no certainty."
        )
    if step is not None:
        notes.append(
            f"Every episode that reaches step {step.max() + 1:,} terminates there, and no column tells the step, so "
            "the step was added to the state. Policies do not see it."
        )
    return notes


def _scaled(weight: np.ndarray) -> np.ndarray:
    return weight / np.float64(weight.max())


def _flat(data: Transitions, layout: Layout, obs: Observations, rows: Any, step: Any) -> np.ndarray:
    """`obs`, with the allowed actions and kept columns of `rows`."""
    allowed = 1 if data.allowed is None else data.allowed[rows]
    return layout.flatten(obs, allowed, step, None if data.kept is None else data.kept.values[rows])


def _flat_states(data: Transitions, layout: Layout, rows: Any, step: np.ndarray | None) -> tuple[np.ndarray, ...]:
    """The flat obs and next_obs of `rows`, and the start states. In a one-step log, all three are one array."""
    by_row = data.allowed is not None or data.kept is not None
    now = 0 if step is None else step[rows]
    obs = next_obs = _flat(data, layout, take(data.obs, rows), rows, now)
    if not (terminated := data.terminated[rows]).all():
        next_obs = _flat(data, layout, take(data.next_obs, rows), data.next_rows[rows] if by_row else None, now + 1)
        next_obs[terminated] = obs[terminated]
    if data.start_obs is data.obs and len(obs) == len(data):
        return obs, next_obs, obs
    starts = data.rows_like(data.start_obs) if by_row and data.start_rows is None else data.start_rows
    return obs, next_obs, _flat(data, layout, data.start_obs, starts, 0)


def _actions_taken(
    data: Transitions, layout: Layout, policies: Sequence[Policy], batches: list[np.ndarray]
) -> Labels | None:
    """The log's discrete actions, and any more that a policy takes. Every row is asked, as that may be rare."""
    if data.action_labels is None:
        return None
    labels = Labels(tuple(data.action_labels), len(data.action_labels))
    for policy in () if data.n_actions_declared or layout.masked else policies:
        with suppress(PolicyFailed):  # reported when the policy is evaluated
            for obs in batches:
                labels = policy.actions_shown(obs, np.random.default_rng(0), layout, labels)
    return labels


def _check_size(rows: int, width: int, n_actions: int) -> None:
    if n_actions > MAX_EVALUATED:
        raise InputError(
            f"there are {n_actions:,} discrete actions, and the limit is {MAX_EVALUATED:,}; if they are ids with "
            "gaps, load the log with discrete=True (--discrete); if amounts, with discrete=False (--continuous)"
        )
    if rows * max(width, n_actions) > MAX_NUMBERS:
        raise InputError(
            f"{rows:,} rows x {max(width, n_actions):,} observation columns or actions passes the limit of "
            f"{MAX_NUMBERS:,} numbers; evaluate on fewer episodes"
        )
