"""True values: by dynamic programming on a finite task, and from rollouts on any other."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from ivope.bench.tasks.rollouts import rollout_returns
from ivope.bench.tasks.task import Finite, Task
from ivope.ope.data.policies import Policy
from ivope.ope.returns import MAX_HORIZON, Return

EXACT = 1e-13  # the relative change in values at which dynamic programming stops


class Truth(NamedTuple):
    """A policy's value and its standard error."""

    value: float
    error: float


def true_values(
    task: Task,
    policies: Sequence[Policy],
    returns: Return,
    rng: np.random.Generator,
    *,
    share: float = 0.002,
    error: float = 0.0,
    batches: tuple[int, int] = (1, 1000),
    starts: np.ndarray | None = None,
) -> dict[str, Truth]:
    """Each policy's value by name, from the states `starts` or else from the task's own start distribution.

    Rollouts go on until each standard error is within `error`, or within `share` of the spread between the best
    policy and the worst. `batches` are the least and the most batches of episodes for one policy.
    """
    returns = replace(returns, patience=returns.patience or MAX_HORIZON)
    if isinstance(task, Finite):
        process = Process.of(task)
        tables = {each.name: each.probabilities(task.observe(task.states()), task.n_actions, rng) for each in policies}
        return {name: Truth(process.value(table, returns), 0.0) for name, table in tables.items()}

    def batch(policy: Policy) -> np.ndarray:
        """Returns as [start, repeat]. Drawn starts count as repeats, so their variation is part of the error."""
        if starts is None:
            return rollout_returns(task, policy, task.start(task.batch, rng), returns, rng)[None]
        repeated = starts.repeat(max(2, task.batch // len(starts)), axis=0)
        return rollout_returns(task, policy, repeated, returns, rng).reshape(len(starts), -1)

    def summary(policy: Policy) -> Truth:
        table = np.hstack(samples[policy.name])
        return Truth(float(table.mean()), math.sqrt(table.var(axis=1, ddof=1).mean() / table.size))

    samples = {policy.name: [batch(policy) for _ in range(batches[0])] for policy in policies}
    truths = {policy.name: summary(policy) for policy in policies}
    while True:
        enough = max(error, share * float(np.ptp([truth.value for truth in truths.values()])))
        vague = [each for each in policies if truths[each.name].error > enough and len(samples[each.name]) < batches[1]]
        if not vague:
            return truths
        vaguest = max(vague, key=lambda policy: truths[policy.name].error)
        samples[vaguest.name].append(batch(vaguest))
        truths[vaguest.name] = summary(vaguest)


class Process(NamedTuple):
    """A finite decision process: mean rewards [S, A], and the moves that do not end an episode, listed.

    Move i leads from `pair[i]`, which is state * A + action, to the state `reached[i]` with `chance[i]`.
    """

    start: np.ndarray
    reward: np.ndarray
    pair: np.ndarray
    reached: np.ndarray
    chance: np.ndarray

    @classmethod
    def of(cls, task: Finite) -> "Process":
        states = task.states()
        state, action = states.repeat(task.n_actions, axis=0), np.tile(np.arange(task.n_actions), len(states))
        chances = task.chances(state, action)
        pair, event = np.nonzero(chances)
        after, reward, ended = task.move(state[pair], action[pair], event)
        chance = chances[pair, event]
        return cls(
            np.bincount(task.index(task.starts()), task.start_chances(), len(states)),
            np.bincount(pair, chance * reward, len(state)).reshape(len(states), -1),
            pair[~ended],
            task.index(after[~ended]),
            chance[~ended],
        )

    def q_values(self, probabilities: np.ndarray | None, returns: Return) -> np.ndarray:
        """Q [S, A] of the policy with `probabilities` [S, A], or of the best one, by value iteration."""
        q = self.reward
        for _ in range(replace(returns, patience=MAX_HORIZON).length(EXACT) - 1):
            later = np.bincount(self.pair, self.chance * _mean(q, probabilities)[self.reached], q.size)
            q, before = self.reward + returns.gamma * later.reshape(q.shape), q
            if np.abs(q - before).max() <= EXACT * np.abs(q).max():
                break
        return q

    def value(self, probabilities: np.ndarray | None, returns: Return) -> float:
        if probabilities is not None:  # single precision would leak value at every step
            probabilities = probabilities / probabilities.sum(axis=1, keepdims=True, dtype=np.float64)
        return float(self.start @ _mean(self.q_values(probabilities, returns), probabilities))


def _mean(q: np.ndarray, probabilities: np.ndarray | None) -> np.ndarray:
    return q.max(axis=1) if probabilities is None else np.einsum("sa,sa->s", q, probabilities)
