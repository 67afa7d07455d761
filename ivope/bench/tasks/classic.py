"""Batched forms of the Gymnasium benchmark's tasks, each tested step for step against the real environment.

A state is [n, d] in float64, or on FrozenLake the square's number [n, 1].
"""

from functools import cached_property

import numpy as np

from ivope.bench.tasks.task import Finite, Step, Task


class Classic(Task):
    """Continuous actions lie within `action_bound` of 0."""

    action_bound = 1.0
    negligible = 1.01e-4  # 917 steps at gamma 0.99


class CartPole(Classic):
    """CartPole-v1. The state is position, speed, angle and spin."""

    name, time_limit, n_actions = "CartPole-v1", 500, 2

    def start(self, count: int, rng: np.random.Generator) -> np.ndarray:
        return rng.uniform(-0.05, 0.05, (count, 4))

    def step(self, state: np.ndarray, action: np.ndarray, rng: np.random.Generator) -> Step:
        _, speed, angle, spin = state.T
        sin, cos = np.sin(angle), np.cos(angle)
        mass, pole_mass, half_length = 1.1, 0.1, 0.5
        push = (20.0 * action - 10 + pole_mass * half_length * spin**2 * sin) / mass
        spin_up = (9.8 * sin - cos * push) / (half_length * (4 / 3 - pole_mass * cos**2 / mass))
        speed_up = push - pole_mass * half_length * spin_up * cos / mass
        state = state + 0.02 * np.column_stack([speed, speed_up, spin, spin_up])
        fell = (np.abs(state[:, 0]) > 2.4) | (np.abs(state[:, 2]) > np.radians(12))
        return state, np.ones(len(state)), fell


class Pendulum(Classic):
    """Pendulum-v1. The state is the angle from upright, and the spin."""

    name, time_limit, action_bound = "Pendulum-v1", 200, 2.0

    def start(self, count: int, rng: np.random.Generator) -> np.ndarray:
        return rng.uniform([-np.pi, -1], [np.pi, 1], (count, 2))

    def observe(self, state: np.ndarray) -> np.ndarray:
        return np.column_stack([np.cos(state[:, 0]), np.sin(state[:, 0]), state[:, 1]]).astype(np.float32)

    def step(self, state: np.ndarray, action: np.ndarray, rng: np.random.Generator) -> Step:
        angle, spin = state.T
        torque = np.clip(action[:, 0], -2, 2).astype(np.float64)
        reward = -(_wrapped(angle) ** 2 + 0.1 * spin**2 + 0.001 * torque**2)
        spin = np.clip(spin + 0.05 * (15 * np.sin(angle) + 3 * torque), -8, 8)
        return np.column_stack([angle + 0.05 * spin, spin]), reward, np.zeros(len(state), bool)


class Acrobot(Classic):
    """Acrobot-v1. The state is the shoulder's and the elbow's angle, and then their spins."""

    name, time_limit, n_actions = "Acrobot-v1", 500, 3

    def start(self, count: int, rng: np.random.Generator) -> np.ndarray:
        return rng.uniform(-0.1, 0.1, (count, 4))

    def observe(self, state: np.ndarray) -> np.ndarray:
        shoulder, elbow, *spins = state.T
        columns = [np.cos(shoulder), np.sin(shoulder), np.cos(elbow), np.sin(elbow), *spins]
        return np.column_stack(columns).astype(np.float32)

    def step(self, state: np.ndarray, action: np.ndarray, rng: np.random.Generator) -> Step:
        now, torque, seconds = np.ascontiguousarray(state.T), action - 1.0, 0.2
        k1 = self._rates(now, torque)  # one Runge-Kutta step
        k2 = self._rates(now + seconds / 2 * k1, torque)
        k3 = self._rates(now + seconds / 2 * k2, torque)
        k4 = self._rates(now + seconds * k3, torque)
        after = now + seconds / 6 * (k1 + 2 * k2 + 2 * k3 + k4)
        top_spins = np.pi * np.array([[4], [9]])
        after[:2], after[2:] = _wrapped(after[:2]), np.clip(after[2:], -top_spins, top_spins)
        high_enough = np.cos(after[0]) + np.cos(after[0] + after[1]) < -1
        return after.T, high_enough - 1.0, high_enough

    @staticmethod
    def _rates(state: np.ndarray, torque: np.ndarray) -> np.ndarray:
        """Solves inertia @ acceleration = force for two links of unit mass, length and moment. Shapes are [4, n]."""
        shoulder, elbow, shoulder_spin, elbow_spin = state
        bend_cos, bend_sin = np.cos(elbow), np.sin(elbow)
        upper, coupling, lower = 3.5 + bend_cos, 1.25 + bend_cos / 2, 1.25
        lower_weight = 4.9 * np.sin(shoulder + elbow)
        on_shoulder = bend_sin * elbow_spin * (elbow_spin / 2 + shoulder_spin) - 14.7 * np.sin(shoulder) - lower_weight
        on_elbow = torque - bend_sin * shoulder_spin**2 / 2 - lower_weight
        determinant = upper * lower - coupling**2
        shoulder_rate = (lower * on_shoulder - coupling * on_elbow) / determinant
        elbow_rate = (upper * on_elbow - coupling * on_shoulder) / determinant
        return np.stack([shoulder_spin, elbow_spin, shoulder_rate, elbow_rate])


class FrozenLake(Classic, Finite):
    """FrozenLake-v1 on slippery ice, read from the environment's own table. An event is the square reached."""

    name, time_limit, n_actions, shape = "FrozenLake-v1", 100, 4, (16,)

    @cached_property
    def tables(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The chance of each move [square, action, next square], and the reward and end on reaching each square."""
        import gymnasium

        outcomes = gymnasium.make("FrozenLake-v1").unwrapped.P  # type: ignore[attr-defined]
        chances, reward, ends = np.zeros((16, 4, 16)), np.zeros(16), np.zeros(16, bool)
        for square, action in np.ndindex(16, 4):
            for chance, reached, prize, ended in outcomes[square][action]:
                chances[square, action, reached] += chance
                reward[reached], ends[reached] = max(reward[reached], prize), ended
        return chances, reward, ends

    def starts(self) -> np.ndarray:
        return np.zeros((1, 1), np.int64)

    def start(self, count: int, rng: np.random.Generator) -> np.ndarray:
        return self.starts().repeat(count, axis=0)

    def observe(self, state: np.ndarray) -> np.ndarray:
        return state[:, 0]

    def chances(self, state: np.ndarray, action: np.ndarray) -> np.ndarray:
        return self.tables[0][state[:, 0], action]

    def move(self, state: np.ndarray, action: np.ndarray, event: np.ndarray) -> Step:
        _, reward, ends = self.tables
        return event[:, None], reward[event], ends[event]


class PendulumRow(Classic):
    """Eight hanging pendulums joined by springs, in a gusty wind. Three fans should keep them plumb.

    The state is eight angles and then eight spins. Every one of them is in the reward.
    """

    name, time_limit, action_size = "PendulumRow-v0", 200, 3
    WIND = np.array([1.5, 1.2, 0.4, -0.8, -1.1, -0.2, 0.9, 1.3])
    STIFFNESS = np.linspace(2.0, 4.0, 8)
    FANS = 2.5 * np.exp(-0.5 * ((np.arange(8) - np.array([[0.5], [3.5], [6.5]])) / 1.2) ** 2)  # [fan, pendulum]
    GUST = 0.08

    def start(self, count: int, rng: np.random.Generator) -> np.ndarray:
        return rng.uniform(-0.3, 0.3, (count, 16))

    def step(self, state: np.ndarray, action: np.ndarray, rng: np.random.Generator) -> Step:
        angle, spin, blow = state[:, :8], state[:, 8:], np.clip(action, -1, 1)
        reward = -(_mean_square(angle) + 0.1 * _mean_square(spin) + 0.02 * _mean_square(blow))
        force = (self.WIND + blow @ self.FANS) * np.cos(angle) - self.STIFFNESS * np.sin(angle) - 0.5 * spin
        stretch = np.diff(angle, axis=1)
        force[:, :-1] += stretch
        force[:, 1:] -= stretch
        spin = spin + 0.1 * force + self.GUST * rng.standard_normal(spin.shape)
        return np.hstack([angle + 0.1 * spin, spin]), reward, np.zeros(len(state), bool)


def _wrapped(angle: np.ndarray) -> np.ndarray:
    return angle - 2 * np.pi * np.rint(angle / (2 * np.pi))


def _mean_square(rows: np.ndarray) -> np.ndarray:
    return np.einsum("nd,nd->n", rows, rows) / rows.shape[1]
