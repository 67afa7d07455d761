"""The pendulum row in Gymnasium: `gymnasium.make("ivope.bench.tasks.pendulum_row_env:PendulumRow-v0")`."""

from typing import Any

import gymnasium
import numpy as np

from ivope.bench.tasks.classic import PendulumRow


class PendulumRowEnv(gymnasium.Env):
    """Observes eight angles and eight spins; acts by setting three fans from -1 to 1."""

    def __init__(self) -> None:
        self.observation_space = gymnasium.spaces.Box(-np.inf, np.inf, (16,), np.float32)
        self.action_space = gymnasium.spaces.Box(-1, 1, (3,), np.float32)
        self.state = np.zeros(16)
        self._simulator = PendulumRow()

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[np.ndarray, dict]:
        super().reset(seed=seed)
        self.state = self._simulator.start(1, self.np_random)[0]
        return self._simulator.observe(self.state), {}

    def step(self, action: np.ndarray) -> tuple[np.ndarray, float, bool, bool, dict]:
        state, reward, _ = self._simulator.step(self.state[None], np.asarray(action)[None], self.np_random)
        self.state = state[0]
        return self._simulator.observe(self.state), float(reward[0]), False, False, {}


gymnasium.register("PendulumRow-v0", f"{__name__}:PendulumRowEnv", max_episode_steps=PendulumRow.time_limit)
