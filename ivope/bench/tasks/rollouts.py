"""Episodes of a task, run side by side: their returns, and logs of them."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from ivope.bench.tasks.task import Task
from ivope.ope.data.observations import Observations, apply, take
from ivope.ope.data.policies import Policy
from ivope.ope.data.transitions import Transitions
from ivope.ope.returns import MAX_HORIZON, Return

FIRST_WAVE = 32  # episodes that show how many more a log needs


class Rows(NamedTuple):
    """One step of the episodes that are still running."""

    episode: np.ndarray
    obs: Observations
    action: np.ndarray
    reward: np.ndarray
    next_obs: Observations
    terminated: np.ndarray
    truncated: np.ndarray


def play(
    task: Task, policies: Sequence[Policy], state: np.ndarray, rng: np.random.Generator, steps: int | None = None
) -> Iterator[Rows]:
    """An episode from each state, for `steps` steps or else until the task truncates it.

    Episode i follows policy i, counting round the list.
    """
    episode, obs = np.arange(len(state)), task.observe(state)
    for step in itertools.count(1):
        action = _actions(task, policies, obs, episode, rng)
        state, reward, terminated = task.step(state, action, rng)
        next_obs = task.observe(state)
        cut = step == steps if steps else task.truncated(state) | (step == task.time_limit)
        yield Rows(episode, obs, action, reward, next_obs, terminated, ~terminated & cut)
        obs, ended = next_obs, terminated | cut
        if ended.all():
            return
        if ended.any():
            running = np.flatnonzero(~ended)
            episode, state, obs = episode[running], state[running], take(obs, running)


def steps_of(returns: Return, negligible: float) -> int:
    """The steps that matter. An undiscounted episode with no limit is followed as far as any horizon may reach."""
    return replace(returns, patience=returns.patience or MAX_HORIZON).length(negligible)


def roll_out(
    task: Task, policy: Policy, state: np.ndarray, returns: Return, rng: np.random.Generator
) -> tuple[np.ndarray, int]:
    """The return of one episode from each state, [n], and the steps that they took in all."""
    total, taken = np.zeros(len(state)), 0
    for step, rows in enumerate(play(task, [policy], state, rng, steps_of(returns, task.negligible))):
        total[rows.episode] += returns.gamma**step * rows.reward
        taken += len(rows.episode)
    return total, taken


def rollout_returns(
    task: Task, policy: Policy, state: np.ndarray, returns: Return, rng: np.random.Generator
) -> np.ndarray:
    return roll_out(task, policy, state, returns, rng)[0]


def record(
    task: Task, behaviours: Sequence[Policy], rows: int, rng: np.random.Generator, wave: int | None = None
) -> tuple[Transitions, np.ndarray]:
    """A log in time order under the task's time limit, and the state in which each of its episodes started.

    The behaviours take turns by episode. The log stops with the episode that holds row number `rows`. With `wave`,
    so many episodes run at a time, and the log is cut at that row.
    """
    steps: list[Rows] = []
    starts: list[np.ndarray] = []
    recorded = episodes = 0
    while recorded < rows:
        count = wave or (int(1.1 * (rows - recorded) * episodes / recorded) + 1 if recorded else FIRST_WAVE)
        starts.append(task.start(count, rng))
        for step in play(task, behaviours, starts[-1], rng):
            steps.append(step._replace(episode=step.episode + episodes))
            recorded += len(step.episode)
        episodes += count
    joined: list[Any] = [apply(lambda *pieces: np.concatenate(pieces), *column) for column in zip(*steps, strict=True)]
    log = Rows(*joined)
    order = np.argsort(log.episode, kind="stable")
    last = log.episode[order[rows - 1]]
    kept = order[:rows] if wave else order[log.episode[order] <= last]
    log.truncated[kept[-1]] = not log.terminated[kept[-1]]
    columns: dict[str, Any] = {name: take(column, kept) for name, column in log._asdict().items()}
    data = Transitions(**columns, n_actions=task.n_actions, discrete=task.n_actions is not None)
    return data, np.concatenate(starts)[: last + 1]


def _actions(
    task: Task, policies: Sequence[Policy], obs: Observations, episode: np.ndarray, rng: np.random.Generator
) -> np.ndarray:
    if len(policies) == 1:
        return task.draw(policies[0], obs, rng)
    turn = episode % len(policies)
    drawn = [task.draw(policy, take(obs, np.flatnonzero(turn == at)), rng) for at, policy in enumerate(policies)]
    return np.concatenate(drawn)[np.argsort(np.argsort(turn, kind="stable"))]
