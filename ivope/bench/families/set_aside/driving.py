"""Vehicles: a car that follows another, and a boat that sails upwind."""

from typing import ClassVar

import numpy as np

from ivope.bench.families.family import Family, exploring
from ivope.bench.tasks.task import Step
from ivope.ope.data.policies import Act
from ivope.ope.data.transitions import Transitions
from ivope.ope.returns import Return


class Following(Family):
    """A lagging engine, and a leader who now and then brakes hard. A crash is rare and ends the episode.

    The state is the gap, both speeds, the car's acceleration and whether the leader is braking.
    """

    name, time_limit, rows, returns = "following", 150, 30_000, Return(0.95)
    covered: ClassVar = {"close": True, "relaxed": True, "constant_gap": True}

    def __init__(self, rng: np.random.Generator) -> None:
        self.lag, self.braking, self.cruise = rng.uniform(0.4, 0.6), rng.uniform(3.2, 4), rng.uniform(20, 26)

    def start(self, count: int, rng: np.random.Generator) -> np.ndarray:
        speed = rng.normal(self.cruise, 2, count)
        return np.column_stack([speed * rng.uniform(0.9, 1.7, count), speed, speed, np.zeros((count, 2))])

    def step(self, state: np.ndarray, action: np.ndarray, rng: np.random.Generator) -> Step:
        gap, speed, lead, push, braking = state.T
        push = push + (1 - self.lag) * (action[:, 0].clip(-4, 2) - push)
        drift = 0.08 * (self.cruise - lead) + 0.3 * rng.standard_normal(len(state))
        speed, lead = (speed + 0.5 * push).clip(0), (lead + np.where(braking, -0.5 * self.braking, drift)).clip(0)
        gap = gap + 0.5 * (lead - speed)
        braking = rng.random(len(state)) < np.where(braking, 0.7, 0.02)
        reward = 1 - gap.clip(0, 80) / 60 - 0.03 * push**2 - 20 * (gap <= 0)
        return np.column_stack([gap, speed, lead, push, braking]), reward, gap <= 0

    @staticmethod
    def follow(obs: np.ndarray, margin: float, headway: float, damping: float) -> np.ndarray:
        gap, speed, lead = obs[:, :3].T
        return (0.12 * (gap - margin - headway * speed) + damping * (lead - speed)).clip(-4, 2)[:, None]

    def behaviour(self, obs: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        return (self.follow(obs, 3, 1.0, 0.45) + rng.normal(0, 1.1, (len(obs), 1))).clip(-4, 2)

    def policies(self, data: Transitions) -> dict[str, Act]:
        return {
            "close": lambda obs: self.follow(obs, 3, 0.8, 0.6),
            "relaxed": lambda obs: self.follow(obs, 4, 1.25, 0.4),
            "constant_gap": lambda obs: self.follow(obs, 26, 0, 0.5),
        }


class Sailing(Family):
    """Beat to a line upwind, in a wind that shifts. A tack loses the boat's speed, and the shores are slow.

    The state is the position across and along, the wind's angle, the tack and the speed. An action is a tack, and a
    close or a full course on it.
    """

    name, n_actions, time_limit, rows, returns = "sailing", 4, 300, 25_000, Return(1.0)
    covered: ClassVar = {"long_boards": True, "on_the_shifts": True, "up_the_middle": True}

    def __init__(self, rng: np.random.Generator) -> None:
        self.shifts, self.pickup, self.shore = rng.uniform(0.06, 0.1), rng.uniform(0.4, 0.6), rng.uniform(4, 6)

    def start(self, count: int, rng: np.random.Generator) -> np.ndarray:
        across, wind, tack = rng.uniform(-2, 2, count), rng.normal(0, 0.15, count), rng.choice([-1, 1], count)
        return np.column_stack([across, np.zeros(count), wind, tack, np.full(count, 0.5)])

    def step(self, state: np.ndarray, action: np.ndarray, rng: np.random.Generator) -> Step:
        across, along, wind, old_tack, speed = state.T
        tack, full = 2 * (action % 2) - 1, action // 2
        top = (0.8 + 0.3 * full) * np.where(np.abs(across) > self.shore, 0.5, 1)
        speed = np.where(tack == old_tack, speed + self.pickup * (top - speed), 0.55 * speed)
        course = wind + tack * (0.7 + 0.22 * full)
        across, along = across + speed * np.sin(course), along + speed * np.cos(course)
        wind = 0.9 * wind + rng.normal(0, self.shifts, len(state))
        return np.column_stack([across, along, wind, tack, speed]), -np.ones(len(state)), along >= 12

    @staticmethod
    def tack(obs: np.ndarray, lane: float, header: float) -> np.ndarray:
        """1 for the tack that leads right. The boat turns at the lane's edge, or when the wind heads it."""
        across, wind, tack = obs[:, 0], obs[:, 2], obs[:, 3]
        turn = (tack * across > lane) | ((tack * wind > header) & (tack * across > -lane))
        return (tack > 0) ^ turn

    def behaviour(self, obs: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        right = exploring(self.tack(obs, 3.5, 0.25), 0.25, 2)
        return np.hstack([right, right]) / 2

    def policies(self, data: Transitions) -> dict[str, Act]:
        return {
            "long_boards": lambda obs: self.tack(obs, 3.5, 9),
            "on_the_shifts": lambda obs: self.tack(obs, 3.5, 0.1) + 2 * (obs[:, 4] < 0.7),
            "up_the_middle": lambda obs: self.tack(obs, 1, 9) + 2,
        }
