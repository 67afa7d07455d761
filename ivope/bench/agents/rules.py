"""Written-out policies for the Gymnasium benchmark. Each acts on a batch, and can be pickled."""

from dataclasses import dataclass

import numpy as np

from ivope.bench.tasks.classic import PendulumRow
from ivope.ope.data.policies import Act


@dataclass(frozen=True)
class Threshold:
    """The action `above` where weights . obs + bias is positive, else action 0."""

    weights: tuple[float, ...]
    bias: float = 0.0
    above: int = 1

    def __call__(self, obs: np.ndarray) -> np.ndarray:
        return (obs @ np.array(self.weights) + self.bias > 0) * self.above


@dataclass(frozen=True)
class Arrows:
    """A FrozenLake policy drawn on the lake, row by row. A dot is a hole or the goal."""

    drawing: str

    def __call__(self, obs: np.ndarray) -> np.ndarray:
        actions = np.array([max("<v>^".find(arrow), 0) for arrow in self.drawing.replace(" ", "")])
        return actions.take(np.asarray(obs, np.int64).reshape(-1), mode="clip")


@dataclass(frozen=True)
class SwingUp:
    """Pumps the pendulum toward an energy (0 reaches the top) and, if `catches`, balances it near the top."""

    torque: float = 2.0
    energy: float = 0.0
    catches: bool = True

    def __call__(self, obs: np.ndarray) -> np.ndarray:
        cos, sin, spin = obs.T
        shortfall = self.energy - (spin**2 / 2 + 15 * (cos - 1))
        push = np.where(self.catches & (cos > 0.9), -10 * sin - 2 * spin, shortfall * np.tanh(2 * spin))
        return np.clip(push, -self.torque, self.torque)[:, None]


@dataclass(frozen=True)
class Fans:
    """Cancels a share of the wind on the pendulum row, and blows against the angles and spins near each fan."""

    wind_share: float
    angle_gain: float = 0.0
    spin_gain: float = 0.0

    def __call__(self, obs: np.ndarray) -> np.ndarray:
        force = self.wind_share * PendulumRow.WIND + self.angle_gain * obs[:, :8] + self.spin_gain * obs[:, 8:]
        return np.clip(-force @ _FANS_FOR_FORCE, -1, 1)


_FANS_FOR_FORCE = np.linalg.pinv(PendulumRow.FANS)


@dataclass(frozen=True)
class Jittered:
    """A continuous policy plus Gaussian noise, clipped to the task's bounds."""

    act: Act
    deviation: float
    bound: float

    def __call__(self, obs: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        actions = self.act(obs, rng) if isinstance(self.act, Jittered) else self.act(obs)
        return np.clip(actions + self.deviation * rng.standard_normal(actions.shape), -self.bound, self.bound)
