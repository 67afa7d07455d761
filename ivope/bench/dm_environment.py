"""The tasks as dm-env environments."""

from typing import Any

import dm_env
import numpy as np
from dm_env import specs

from ivope.bench.tasks import N_ACTIONS, load_task
from ivope.bench.tasks.episode import Episode


class DmEnvironment(dm_env.Environment):
    """A step after the last one starts a new episode, as dm-env asks."""

    def __init__(self, task: str, noise: float = 0.0, seed: int | None = None) -> None:
        self.task = load_task(task, noise)
        self._rng = np.random.default_rng(seed)
        self._episode: Episode | None = None

    def reset(self) -> dm_env.TimeStep:
        self._episode = Episode(self.task, self._rng)
        return dm_env.restart(self._episode.observe())

    def step(self, action: Any) -> dm_env.TimeStep:
        if self._episode is None or self._episode.ended:
            return self.reset()
        reward = self._episode.step(action)
        timestep = dm_env.termination if self._episode.ended else dm_env.transition
        return timestep(reward, self._episode.observe())

    def observation_spec(self) -> specs.BoundedArray:
        low, high = self.task.bounds()
        return specs.BoundedArray(low.shape, low.dtype, low, high, name="observation")

    def action_spec(self) -> specs.DiscreteArray:
        return specs.DiscreteArray(N_ACTIONS, name="action")
