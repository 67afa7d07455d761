"""Whole episodes, run side by side: their returns, and logs of them."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from ivope.bench.agents.network import QPolicy
from ivope.bench.case import GAMMA
from ivope.bench.tasks.bsuite import N_ACTIONS, Task, randomise
from ivope.ope.data.transitions import Transitions

FIRST_BATCH = 32  # episodes that show how many more a log needs


class Moment(NamedTuple):
    """One step of the episodes that are still running."""

    episode: np.ndarray
    obs: np.ndarray
    action: np.ndarray  # as intended, before the task's noise
    reward: np.ndarray
    next_obs: np.ndarray
    terminated: np.ndarray


def play(task: Task, policy: QPolicy, episodes: int, rng: np.random.Generator) -> Iterator[Moment]:
    """Steps a batch of episodes until all have ended."""
    episode = np.arange(episodes)
    state = task.start(episodes, rng)
    obs = task.observe(state)
    while len(episode):
        action = randomise(policy.greedy(obs), policy.epsilon, rng)
        state, reward, terminated = task.step(state, action, rng)
        next_obs = task.observe(state)
        yield Moment(episode, obs, action, reward, next_obs, terminated)
        obs = next_obs
        if terminated.any():
            running = np.flatnonzero(~terminated)
            episode, state, obs = episode[running], state.take(running, axis=1), obs.take(running, axis=0)


def returns(task: Task, policy: QPolicy, episodes: int, rng: np.random.Generator) -> np.ndarray:
    """The discounted return of each of `episodes` episodes."""
    total = np.zeros(episodes)
    for step, moment in enumerate(play(task, policy, episodes, rng)):
        total[moment.episode] += GAMMA**step * moment.reward
    return total


def record(task: Task, policy: QPolicy, rows: int, rng: np.random.Generator) -> Transitions:
    """A log of whole episodes, in time order, that stops with the episode that holds row number `rows`."""
    moments: list[Moment] = []
    recorded = episodes = 0
    while recorded < rows:
        batch = int(1.1 * (rows - recorded) * episodes / recorded) + 1 if recorded else FIRST_BATCH
        for moment in play(task, policy, batch, rng):
            moments.append(moment._replace(episode=moment.episode + episodes))
            recorded += len(moment.episode)
        episodes += batch
    log = Moment(*map(np.concatenate, zip(*moments, strict=True)))
    order = np.argsort(log.episode, kind="stable")
    kept = order[log.episode[order] <= log.episode[order[rows - 1]]]
    return Transitions(**{name: column[kept] for name, column in log._asdict().items()}, n_actions=N_ACTIONS)
