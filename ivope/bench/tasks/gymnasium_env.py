"""The tasks as Gymnasium environments. `import ivope` registers them."""

from typing import Any

import gymnasium
import numpy as np

from ivope.bench.tasks import N_ACTIONS, load_task
from ivope.bench.tasks.episode import Episode


class GymnasiumEnv(gymnasium.Env):
    """The clock is observed, so the time limit terminates an episode and nothing truncates one."""

    def __init__(self, task: str, noise: float = 0.0) -> None:
        self.task = load_task(task, noise)
        self.observation_space = gymnasium.spaces.Box(*self.task.bounds())
        self.action_space = gymnasium.spaces.Discrete(N_ACTIONS)
        self._episode: Episode | None = None

    def reset(self, *, seed: int | None = None, options: dict | None = None) -> tuple[np.ndarray, dict]:
        super().reset(seed=seed)
        self._episode = Episode(self.task, self.np_random)
        return self._episode.observe(), {}

    def step(self, action: Any) -> tuple[np.ndarray, float, bool, bool, dict]:
        if self._episode is None or self._episode.ended:
            raise gymnasium.error.ResetNeeded("no episode is running; call reset() first")
        reward = self._episode.step(action)
        return self._episode.observe(), reward, self._episode.ended, False, {}
