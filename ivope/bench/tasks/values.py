"""True values: by dynamic programming on a finite task, and from rollouts on any other."""

import json
import math
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from ivope import progress
from ivope.bench.cache import cached, fingerprint
from ivope.bench.tasks.rollouts import roll_out, steps_of
from ivope.bench.tasks.task import Finite, Task
from ivope.files import atomic_path
from ivope.ope.data.policies import Policy
from ivope.ope.returns import Return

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
    steps: float = math.inf,
    starts: np.ndarray | None = None,
) -> dict[str, Truth]:
    """Each policy's value by name, from the states `starts` or else from the task's own start distribution.

    Rollouts go on until each standard error is within `error`, or within `share` of the spread between the best
    policy and the worst. `batches` are the least and the most batches of episodes for one policy, which also
    gets no more once it has taken `steps` steps.
    """
    if isinstance(task, Finite):
        process = Process.of(task)
        tables = {each.name: each.probabilities(task.observe(task.states()), task.n_actions, rng) for each in policies}
        return {name: Truth(process.value(table, returns), 0.0) for name, table in tables.items()}

    taken = {policy.name: 0 for policy in policies}

    def batch(policy: Policy) -> np.ndarray:
        """Returns as [start, repeat]. Drawn starts count as repeats, so their variation is part of the error."""
        state = task.start(task.batch, rng) if starts is None else starts.repeat(max(2, task.batch // len(starts)), 0)
        totals, count = roll_out(task, policy, state, returns, rng)
        taken[policy.name] += count
        return totals.reshape(1 if starts is None else len(starts), -1)

    def needs_more(name: str) -> bool:
        enough = max(error, share * float(np.ptp([truth.value for truth in truths.values()])))
        return truths[name].error > enough and len(samples[name]) < batches[1] and taken[name] < steps

    def summary(policy: Policy) -> Truth:
        table = np.hstack(samples[policy.name])
        return Truth(float(table.mean()), math.sqrt(table.var(axis=1, ddof=1).mean() / table.size))

    samples = {policy.name: [batch(policy) for _ in range(batches[0])] for policy in policies}
    truths = {policy.name: summary(policy) for policy in policies}
    while vague := [policy for policy in policies if needs_more(policy.name)]:
        vaguest = max(vague, key=lambda policy: truths[policy.name].error)
        samples[vaguest.name].append(batch(vaguest))
        truths[vaguest.name] = summary(vaguest)
    return truths


def cached_values(name: str, key: Any, find: Callable[[], dict[str, Truth]]) -> dict[str, Truth]:
    """What `find` returns, kept in the cache. The text of `key` must change with all that shapes it."""

    def make(path: Path) -> None:
        with progress.stage(f"finding true values on {name}"):
            truths = find()
        with atomic_path(path) as scratch:
            scratch.write_text(json.dumps(truths), encoding="utf-8")

    kept = json.loads(cached(f"truth/{fingerprint(name, key)}.json", make).read_bytes())
    return {policy: Truth(*pair) for policy, pair in kept.items()}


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

    def within(self, allowed: np.ndarray) -> "Process":
        """With only the moves of the pairs that are `allowed` [S, A]."""
        kept = allowed.ravel()[self.pair]
        return self._replace(pair=self.pair[kept], reached=self.reached[kept], chance=self.chance[kept])

    def q_values(self, probabilities: np.ndarray | None, returns: Return) -> np.ndarray:
        """Q [S, A] of the policy with `probabilities` [S, A], or of the best one, by value iteration."""
        q = self.reward
        for _ in range(steps_of(returns, EXACT) - 1):
            later = np.bincount(self.pair, self.chance * _mean(q, probabilities)[self.reached], q.size)
            q, before = self.reward + returns.gamma * later.reshape(q.shape), q
            if np.abs(q - before).max() <= EXACT * np.abs(q).max():
                break
        return q

    def value(self, probabilities: np.ndarray | None, returns: Return) -> float:
        process = self
        if probabilities is not None:
            # Single precision would leak value at every step.
            probabilities = probabilities / probabilities.sum(axis=1, keepdims=True, dtype=np.float64)
            process = self.within(probabilities > 0)
        return float(self.start @ _mean(process.q_values(probabilities, returns), probabilities))


def _mean(q: np.ndarray, probabilities: np.ndarray | None) -> np.ndarray:
    return q.max(axis=1) if probabilities is None else np.einsum("sa,sa->s", q, probabilities)
