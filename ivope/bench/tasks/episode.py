"""A batch of one, for the interfaces that take one step at a time."""

from typing import Any

import numpy as np

from ivope.bench.tasks import N_ACTIONS, Bsuite
from ivope.errors import InputError


class Episode:
    """One episode of a task, from a start state drawn with `rng`."""

    def __init__(self, task: Bsuite, rng: np.random.Generator) -> None:
        self._task, self._rng = task, rng
        self._state = task.start(1, rng)
        self.ended = False

    def observe(self) -> np.ndarray:
        return self._task.observe(self._state)[0]

    def step(self, action: Any) -> float:
        """Takes the action, subject to the task's noise, and returns the reward."""
        intended = np.ravel(action)
        if intended.shape != (1,) or intended[0] not in range(N_ACTIONS):
            raise InputError(f"the action is {action!r}; choose from 0 (left), 1 (stay), 2 (right)")
        self._state, reward, terminated = self._task.step(self._state, intended.astype(int), self._rng)
        self.ended = bool(terminated[0])
        return float(reward[0])
