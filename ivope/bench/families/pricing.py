"""Pricing: a quote with steps in demand, and seats sold against a clock."""

from typing import ClassVar

import numpy as np

from ivope.bench.families.family import Family, near, never, poisson, sigmoid
from ivope.bench.families.fitted import fitted_q
from ivope.bench.tasks.task import Finite, Step
from ivope.ope.data.policies import Act
from ivope.ope.data.transitions import Transitions
from ivope.ope.returns import Return


class Quote(Family):
    """One step, with a continuous price. Demand drops at each round ten, and again above the rival's price."""

    name, rows, returns = "quote", 20_000, Return(0.99)
    covered: ClassVar = {"undercut": True, "cost_plus": True, "ends_in_nine": True}

    def __init__(self, rng: np.random.Generator) -> None:
        self.slope, self.step_down = rng.uniform(0.04, 0.07), rng.uniform(0.3, 0.6)
        self.rivalry, self.keenness = rng.uniform(0.8, 1.4), rng.normal(1.5, 0.4, 4)

    def start(self, count: int, rng: np.random.Generator) -> np.ndarray:
        cost = rng.uniform(15, 30, count)
        return np.column_stack([cost, cost * rng.uniform(1.4, 2, count), rng.integers(4, size=count)])

    def step(self, state: np.ndarray, action: np.ndarray, rng: np.random.Generator) -> Step:
        (cost, rival, channel), price = state.T, action[:, 0]
        appeal = self.keenness[channel.astype(int)] - self.slope * (price - 30) - self.step_down * (price // 10 - 3)
        chance = sigmoid(appeal - self.rivalry * (price > rival))
        sold = chance if self.quiet else rng.random(len(state)) < chance
        return state, sold * (price - cost), ~never(state)

    def behaviour(self, obs: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        return obs[:, :1] * rng.uniform(1.1, 2.3, (len(obs), 1))

    def policies(self, data: Transitions) -> dict[str, Act]:
        return {
            "undercut": lambda obs: obs[:, 1:2] - 1,
            "cost_plus": lambda obs: 1.35 * obs[:, :1],
            "ends_in_nine": lambda obs: np.maximum(10 * np.rint(0.17 * obs[:, :1]) - 1, 1.2 * obs[:, :1]),
        }


class Seats(Family, Finite):
    """Five fares, and buyers who pay more as the day nears. The state is the seats and the days that are left."""

    name, n_actions, rows, returns = "seats", 5, 20_000, Return(1.0)
    shape = (31, 21)
    covered: ClassVar = {"flat": True, "paced": True, "fitted_q": True}
    FARES = np.array([60.0, 80, 100, 130, 170])

    def __init__(self, rng: np.random.Generator) -> None:
        self.interest, self.late = rng.uniform(4, 5), rng.uniform(50, 90)

    def starts(self) -> np.ndarray:
        return np.array([(seats, 20) for seats in range(24, 31)])

    def chances(self, state: np.ndarray, action: np.ndarray) -> np.ndarray:
        budget = 60 + self.late * (1 - state[:, 1] / 20) ** 2
        return poisson(self.interest * np.exp(-((self.FARES[action] / budget) ** 1.3)), 10)

    def move(self, state: np.ndarray, action: np.ndarray, event: np.ndarray) -> Step:
        sold = np.minimum(event, state[:, 0])
        after = np.column_stack([state[:, 0] - sold, state[:, 1] - 1])
        return after, sold * self.FARES[action], after.min(axis=1) <= 0

    @staticmethod
    def paced(obs: np.ndarray) -> np.ndarray:
        return np.rint(5.2 - obs[:, 1] / 10 - 1.6 * obs[:, 0] / obs[:, 1].clip(1)).clip(0, 4)

    def behaviour(self, obs: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        return near(self.paced(obs), 1.5, 5)

    def policies(self, data: Transitions) -> dict[str, Act]:
        return {"flat": lambda obs: np.ones(len(obs)), "paced": self.paced, "fitted_q": fitted_q(data, 1.0, 20, 20)}
