"""Inventory: a shelf with a weekly rhythm, and goods that spoil."""

from typing import ClassVar

import numpy as np

from ivope.bench.families.family import Family, exploring, near, never, poisson
from ivope.bench.families.fitted import tabular_greedy
from ivope.bench.tasks.task import Finite, Step
from ivope.ope.data.policies import Act
from ivope.ope.data.transitions import Transitions
from ivope.ope.returns import Return


class Shelf(Family, Finite):
    """The state is the stock and the weekday. An order is up to five cases of three, and a delivery has a fee."""

    name, n_actions, time_limit, rows, returns = "shelf", 6, 91, 15_000, Return(0.95)
    shape = (25, 7)
    covered: ClassVar = {"top_up": True, "reorder_point": True, "tabular_greedy": True}

    def __init__(self, rng: np.random.Generator) -> None:
        self.demand = rng.uniform(3, 4) * np.array([0.7, 0.7, 0.8, 1, 1.3, 1.8, 0.9])
        self.fee, self.holding = rng.uniform(3, 5), rng.uniform(0.08, 0.15)

    def starts(self) -> np.ndarray:
        return np.array([(stock, 0) for stock in range(4, 12)])

    def chances(self, state: np.ndarray, action: np.ndarray) -> np.ndarray:
        return poisson(self.demand[state[:, 1]], 18)

    def move(self, state: np.ndarray, action: np.ndarray, event: np.ndarray) -> Step:
        stock = np.minimum(state[:, 0] + 3 * action, 24)
        sold = np.minimum(stock, event)
        reward = 3.0 * sold - 3 * action - self.fee * (action > 0) - self.holding * (stock - sold)
        return np.column_stack([stock - sold, (state[:, 1] + 1) % 7]), reward, never(state)

    @staticmethod
    def order(obs: np.ndarray, below: int, up_to: int) -> np.ndarray:
        return (obs[:, 0] < below) * np.ceil((up_to - obs[:, 0]) / 3).clip(0, 5)

    def behaviour(self, obs: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        return 0.5 * exploring(self.order(obs, 5, 13), 0.1, 6) + 0.5 * near(self.order(obs, 9, 10), 0.8, 6)

    def policies(self, data: Transitions) -> dict[str, Act]:
        return {
            "top_up": lambda obs: self.order(obs, 7, 8),
            "reorder_point": lambda obs: self.order(obs, 4, 15),
            "tabular_greedy": tabular_greedy(self, data, self.returns, lambda obs: self.order(obs, 5, 13)),
        }


class Bakery(Family):
    """Loaves keep for three days, and the oldest sell first. The state is their counts by age, and a forecast."""

    name, n_actions, time_limit, rows, returns = "bakery", 7, 60, 12_000, Return(0.9)
    covered: ClassVar = {"lean": True, "generous": True, "standing_order": True}

    def __init__(self, rng: np.random.Generator) -> None:
        self.mean, self.shape, self.cost = rng.uniform(9, 13), rng.uniform(6, 12), rng.uniform(0.4, 0.55)

    def start(self, count: int, rng: np.random.Generator) -> np.ndarray:
        return np.column_stack([rng.poisson([4, 1], (count, 2)), self.mean * rng.lognormal(0, 0.3, count)])

    def step(self, state: np.ndarray, action: np.ndarray, rng: np.random.Generator) -> Step:
        newer, older, forecast = state.T
        demand = rng.poisson(forecast * rng.gamma(self.shape, 1 / self.shape, len(state)))
        fresh = 4.0 * action
        sold = np.minimum(demand, older + newer + fresh)
        reward = sold - self.cost * fresh - 0.5 * (demand - sold) - 0.3 * (older - sold).clip(0)
        left = fresh - (sold - older - newer).clip(0), (newer - (sold - older).clip(0)).clip(0)
        forecast = self.mean * (forecast / self.mean) ** 0.7 * rng.lognormal(0, 0.22, len(state))
        return np.column_stack([*left, forecast]), reward, never(state)

    @staticmethod
    def trays(obs: np.ndarray, cover: float) -> np.ndarray:
        return np.rint((cover * obs[:, 2] - obs[:, 0] - obs[:, 1]) / 4).clip(0, 6)

    def behaviour(self, obs: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        return near(self.trays(obs, 1.3), 1.1, 7)

    def policies(self, data: Transitions) -> dict[str, Act]:
        return {
            "lean": lambda obs: self.trays(obs, 0.95),
            "generous": lambda obs: self.trays(obs, 1.7),
            "standing_order": lambda obs: np.full(len(obs), round(self.mean / 4)),
        }
