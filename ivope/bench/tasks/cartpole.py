"""bsuite's cartpole (Barto, Sutton and Anderson 1983)."""

from dataclasses import dataclass

import numpy as np

from ivope.bench.tasks.bsuite import Bsuite
from ivope.bench.tasks.task import Step


@dataclass(frozen=True)
class Cartpole(Bsuite):
    """The state is x, speed, angle, spin and seconds. The observation has the angle's sine and cosine in its place."""

    name = "cartpole"
    start_range: float
    cart_mass: float
    pole_mass: float
    pole_length: float
    force: float
    gravity: float
    min_height: float
    max_distance: float
    step_seconds: float
    max_seconds: float

    def start(self, count: int, rng: np.random.Generator) -> np.ndarray:
        return np.vstack([rng.uniform(-self.start_range, self.start_range, (4, count)), np.zeros(count)]).T

    def push(self, state: np.ndarray, action: np.ndarray) -> Step:
        _, speed, angle, spin, _ = state.T
        sin, cos = np.sin(angle), np.cos(angle)
        mass = self.cart_mass + self.pole_mass
        pole_share = self.pole_mass / mass
        push = (action - 1) * (self.force / mass) + pole_share * self.pole_length * spin**2 * sin
        spin_rate = (self.gravity * sin - cos * push) / (self.pole_length * (4 / 3 - pole_share * cos**2))
        speed_rate = push - pole_share * self.pole_length * spin_rate * cos
        # Seconds add up step by step, as in bsuite, where rounding makes the limit 1,001 steps.
        moved = state.T + self.step_seconds * np.array([speed, speed_rate, spin, spin_rate, np.ones_like(spin)])
        x, _, angle, _, seconds = moved
        upright = (np.abs(angle) < np.arccos(self.min_height)) & (np.abs(x) < self.max_distance)
        return moved.T, upright.astype(float), ~upright | (seconds > self.max_seconds)

    def observe(self, state: np.ndarray) -> np.ndarray:
        x, speed, angle, spin, seconds = state.T
        cart = x / self.max_distance, speed / self.max_distance
        pole = np.sin(angle), np.cos(angle), spin
        return np.stack([*cart, *pole, seconds / self.max_seconds], axis=1, dtype=np.float32)

    def bounds(self) -> tuple[np.ndarray, np.ndarray]:
        # Speeds have no set limit, and the last step overshoots the track or the clock.
        free = np.finfo(np.float32).max
        high = np.array([free, free, 1, 1, free, free], np.float32)
        return -high, high
