"""bsuite's mountain car (Moore 1990)."""

from dataclasses import dataclass

import numpy as np

from ivope.bench.tasks.bsuite import Bsuite
from ivope.bench.tasks.task import Step


@dataclass(frozen=True)
class MountainCar(Bsuite):
    """The state is position, velocity and steps taken. The observation shows the last as a share of the limit."""

    name = "mountain_car"
    start_low: float
    start_high: float
    min_position: float
    max_position: float
    goal_position: float
    max_speed: float
    force: float
    gravity: float
    max_steps: int

    def start(self, count: int, rng: np.random.Generator) -> np.ndarray:
        return np.vstack([rng.uniform(self.start_low, self.start_high, count), np.zeros((2, count))]).T

    def push(self, state: np.ndarray, action: np.ndarray) -> Step:
        position, velocity, steps = state.T
        acceleration = (action - 1) * self.force - self.gravity * np.cos(3 * position)
        velocity = (velocity + acceleration).clip(-self.max_speed, self.max_speed)
        position = (position + velocity).clip(self.min_position, self.max_position)
        velocity[(position == self.min_position) & (velocity < 0)] = 0  # the left wall stops the car dead
        steps = steps + 1
        terminated = (position >= self.goal_position) | (steps >= self.max_steps)
        return np.array([position, velocity, steps]).T, np.full(len(steps), -1.0), terminated

    def observe(self, state: np.ndarray) -> np.ndarray:
        position, velocity, steps = state.T
        return np.stack([position, velocity, steps / self.max_steps], axis=1, dtype=np.float32)

    def bounds(self) -> tuple[np.ndarray, np.ndarray]:
        low = np.array([self.min_position, -self.max_speed, 0], np.float32)
        return low, np.array([self.max_position, self.max_speed, 1], np.float32)
