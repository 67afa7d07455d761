"""Control: a heated room, a linear plant and a tank."""

from typing import ClassVar

import numpy as np

from ivope.bench.families.family import Family, exploring, never
from ivope.bench.tasks.task import Step
from ivope.ope.data.policies import Act
from ivope.ope.data.transitions import Transitions
from ivope.ope.returns import Return


class Thermostat(Family):
    """A room with a comfort band and an evening tariff. The state is the temperatures in and out, and the hour."""

    name, n_actions, time_limit, rows, returns = "thermostat", 3, 168, 20_000, Return(0.97)
    covered: ClassVar = {"steady": True, "setback": True, "preheat": True}

    def __init__(self, rng: np.random.Generator) -> None:
        self.leak, self.power = rng.uniform(0.05, 0.08), rng.uniform(1.1, 1.4)
        self.climate, self.peak_price = rng.uniform(3, 8), rng.uniform(2.5, 3.5)

    def start(self, count: int, rng: np.random.Generator) -> np.ndarray:
        return np.column_stack([rng.normal(19, 1, count), rng.normal(self.climate - 2, 2, count), np.zeros(count)])

    def step(self, state: np.ndarray, action: np.ndarray, rng: np.random.Generator) -> Step:
        inside, outside, hour = state.T
        noise = rng.standard_normal((2, len(state)))
        inside = inside + self.leak * (outside - inside) + self.power * action + 0.2 * noise[0]
        outside = outside + 0.2 * (self.climate + 5 * np.sin((hour - 7) * np.pi / 12) - outside) + 0.6 * noise[1]
        bill = 0.2 * action * np.where((hour >= 17) & (hour < 21), self.peak_price, 1)
        discomfort = (hour >= 7) * ((inside < 19) | (inside > 23.5))
        return np.column_stack([inside, outside, (hour + 1) % 24]), -bill - discomfort, never(state)

    def toward(self, obs: np.ndarray, night: float, afternoon: float, evening: float) -> np.ndarray:
        target = np.repeat([night, 20.3, afternoon, evening], [5, 9, 3, 7])[obs[:, 2].astype(int) % 24]
        return np.rint(0.8 + (target - obs[:, 0]) / self.power).clip(0, 2)

    def behaviour(self, obs: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        return exploring(self.toward(obs, 19.5, 21, 20), 0.4, 3)

    def policies(self, data: Transitions) -> dict[str, Act]:
        return {
            "steady": lambda obs: self.toward(obs, 21.5, 21.5, 21.5),
            "setback": lambda obs: self.toward(obs, 17.5, 20, 19.3),
            "preheat": lambda obs: self.toward(obs, 19, 22, 20),
        }


class Plant(Family):
    """Six coupled states, two inputs and a quadratic cost. One gain is designed on a model fitted to the log."""

    name, action_size, time_limit, rows, returns = "plant", 2, 100, 10_000, Return(0.95)
    covered: ClassVar = {"identified": True, "gentle": True, "decentralised": True}

    def __init__(self, rng: np.random.Generator) -> None:
        self.a = 0.93 * np.linalg.qr(np.eye(6) + 0.15 * rng.standard_normal((6, 6)))[0] * rng.uniform(0.9, 1, 6)
        self.a *= np.sign(np.diag(self.a))
        self.b = 0.3 * np.eye(6, 2) + 0.2 * rng.standard_normal((6, 2))
        self.usual = self.gain(self.a, self.b, 6.0)

    @staticmethod
    def gain(a: np.ndarray, b: np.ndarray, effort: float) -> np.ndarray:
        """The linear-quadratic regulator, as a matrix [6, 2] on the right of the state."""
        from scipy.linalg import solve_discrete_are

        cost = solve_discrete_are(a, b, np.eye(6), effort * np.eye(2))
        return -np.linalg.solve(effort * np.eye(2) + b.T @ cost @ b, b.T @ cost @ a).T

    def start(self, count: int, rng: np.random.Generator) -> np.ndarray:
        return 0.5 * rng.standard_normal((count, 6))

    def step(self, state: np.ndarray, action: np.ndarray, rng: np.random.Generator) -> Step:
        cost = np.einsum("nd,nd->n", state, state) + 0.2 * np.einsum("nd,nd->n", action, action)
        return state @ self.a.T + action @ self.b.T + 0.2 * rng.standard_normal(state.shape), -cost, never(state)

    def behaviour(self, obs: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        return obs @ self.usual + 0.5 * rng.standard_normal((len(obs), 2))

    def policies(self, data: Transitions) -> dict[str, Act]:
        fit = np.linalg.lstsq(np.hstack([np.asarray(data.obs), data.action]), np.asarray(data.next_obs, float))[0].T
        identified, gentle = self.gain(fit[:, :6], fit[:, 6:], 0.5), self.gain(self.a, self.b, 20.0)
        return {
            "identified": lambda obs: obs @ identified,
            "gentle": lambda obs: obs @ gentle,
            "decentralised": lambda obs: obs @ (identified * np.eye(6, 2)),
        }


class Tank(Family):
    """A narrow log: a controller holds the level, with slight dither. Yield rises with the level until it spills."""

    name, time_limit, rows, returns = "tank", 200, 15_000, Return(0.9)
    covered: ClassVar = {"stiffer": True, "a_little_higher": True, "much_higher": False}

    def __init__(self, rng: np.random.Generator) -> None:
        self.drain, self.rim, self.gust = rng.uniform(0.15, 0.25), rng.uniform(1.55, 1.75), rng.uniform(0.02, 0.03)

    def start(self, count: int, rng: np.random.Generator) -> np.ndarray:
        return rng.normal([1, 0], [0.06, 0.04], (count, 2))

    def step(self, state: np.ndarray, action: np.ndarray, rng: np.random.Generator) -> Step:
        level, inflow = state.T
        valve = action[:, 0].clip(0, 1)
        reward = level - 0.5 * valve**2 - 3 * (level > self.rim)
        level = (level + 0.5 * valve + inflow - self.drain * np.sqrt(level)).clip(0, self.rim + 0.1)
        return np.column_stack([level, 0.7 * inflow + rng.normal(0, self.gust, len(state))]), reward, never(state)

    def hold(self, obs: np.ndarray, level: float, gain: float) -> np.ndarray:
        return (2 * self.drain * level**0.5 + gain * (level - obs[:, :1])).clip(0, 1)

    def behaviour(self, obs: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        return (self.hold(obs, 1, 0.7) + rng.normal(0, 0.06, (len(obs), 1))).clip(0, 1)

    def policies(self, data: Transitions) -> dict[str, Act]:
        return {
            "stiffer": lambda obs: self.hold(obs, 1, 1.1),
            "a_little_higher": lambda obs: self.hold(obs, 1.08, 0.7),
            "much_higher": lambda obs: self.hold(obs, 1.6, 0.7),
        }
