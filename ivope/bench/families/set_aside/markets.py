"""Markets: bids from a budget, one article for a reader, and a fishery."""

from typing import ClassVar

import numpy as np

from ivope.bench.families.family import Family, never, sigmoid, softmax
from ivope.bench.families.fitted import fitted_q
from ivope.bench.tasks.task import Step
from ivope.ope.data.policies import Act
from ivope.ope.data.transitions import Transitions
from ivope.ope.returns import Return


class Bidding(Family):
    """Twenty first-price auctions and one budget. Values have a long tail, and a win is a step in the bid.

    The state is the budget, the auctions that are left, and this lot's expected value.
    """

    name, rows, returns = "bidding", 30_000, Return(1.0)
    covered: ClassVar = {"shaded": True, "bold": True, "paced": True}

    def __init__(self, rng: np.random.Generator) -> None:
        self.tail, self.rivals, self.funds = rng.uniform(0.7, 0.9), rng.uniform(0.4, 0.5), rng.uniform(7, 10)

    def start(self, count: int, rng: np.random.Generator) -> np.ndarray:
        budget = self.funds * rng.uniform(0.7, 1.3, count)
        return np.column_stack([budget, np.full(count, 20), rng.lognormal(0, self.tail, count)])

    def step(self, state: np.ndarray, action: np.ndarray, rng: np.random.Generator) -> Step:
        budget, left, worth = state.T
        bid = action[:, 0].clip(0, budget)
        won = bid > self.rivals * worth**0.7 * rng.lognormal(0, 0.45, len(state))
        earned = worth if self.quiet else worth * rng.exponential(size=len(state))
        after = np.column_stack([budget - won * bid, left - 1, rng.lognormal(0, self.tail, len(state))])
        return after, won * (earned - bid), (left <= 1) | (after[:, 0] < 0.05)

    def behaviour(self, obs: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        return obs[:, 2:] * rng.uniform(0.1, 0.95, (len(obs), 1))

    def policies(self, data: Transitions) -> dict[str, Act]:
        return {
            "shaded": lambda obs: 0.35 * obs[:, 2:],
            "bold": lambda obs: 0.75 * obs[:, 2:],
            "paced": lambda obs: (
                obs[:, 2:].clip(0) ** 0.8 * (0.35 + 0.5 * obs[:, :1] / obs[:, 1:2].clip(1)).clip(0, 0.7)
            ),
        }


class Articles(Family):
    """One of twelve articles, for a reader with 150 tags that each say a little. The log favours popular articles."""

    name, n_actions, rows, returns = "articles", 12, 40_000, Return(0.99)
    covered: ClassVar = {"most_read": True, "old_model": True, "trees": True}
    logs_propensity = True

    def __init__(self, rng: np.random.Generator) -> None:
        self.common = rng.uniform(0.01, 0.3, 150) ** 1.5
        self.tastes = rng.standard_normal((150, 3)) @ rng.standard_normal((3, 12)) / 5
        self.popularity = rng.normal(-2.8, 0.3, 12)
        self.guessed = self.tastes + rng.normal(0, 0.25, self.tastes.shape)

    def start(self, count: int, rng: np.random.Generator) -> np.ndarray:
        return (rng.random((count, 150), np.float32) < self.common).astype(np.float32)

    def step(self, state: np.ndarray, action: np.ndarray, rng: np.random.Generator) -> Step:
        chance = sigmoid(self.scores(state, self.tastes)[np.arange(len(state)), action])
        return state, chance if self.quiet else 1.0 * (rng.random(len(state)) < chance), ~never(state)

    def scores(self, obs: np.ndarray, tastes: np.ndarray) -> np.ndarray:
        return obs @ tastes + self.popularity - self.common @ tastes

    def behaviour(self, obs: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        return 0.6 * softmax(1.5 * self.scores(obs, self.guessed)) + 0.4 * softmax(self.popularity[None])

    def policies(self, data: Transitions) -> dict[str, Act]:
        return {
            "most_read": lambda obs: np.full(len(obs), self.popularity.argmax()),
            "old_model": lambda obs: self.scores(obs, self.guessed).argmax(axis=1),
            "trees": fitted_q(data, 0.0, 1, 150),
        }


class Fishery(Family):
    """A stock that collapses below a tipping point, which cautious logs never near. The state is stock and price.

    Each record is 25 years long, and the question is about 40.
    """

    name, time_limit, rows, returns = "fishery", 25, 6000, Return(1.0, 40)
    covered: ClassVar = {"light_effort": True, "escapement": True, "heavy_effort": False}

    def __init__(self, rng: np.random.Generator) -> None:
        self.growth, self.tipping, self.weather = (
            rng.uniform(0.55, 0.7),
            rng.uniform(0.17, 0.22),
            rng.uniform(0.06, 0.1),
        )

    def start(self, count: int, rng: np.random.Generator) -> np.ndarray:
        return np.column_stack([rng.uniform(0.6, 0.9, count), rng.lognormal(0, 0.2, count)])

    def step(self, state: np.ndarray, action: np.ndarray, rng: np.random.Generator) -> Step:
        stock, price = state.T
        effort = action[:, 0].clip(0, 1)
        left, noise = stock * (1 - effort), rng.standard_normal((2, len(state)))
        grown = left + self.growth * left * (1 - left) * np.tanh(8 * (left - self.tipping))
        after = np.column_stack([grown * np.exp(self.weather * noise[0]), price**0.7 * np.exp(0.15 * noise[1])])
        return after, 100 * effort * (stock * price - 0.1), never(state)

    @staticmethod
    def leave(obs: np.ndarray, escapement: float) -> np.ndarray:
        return 1 - escapement / obs[:, :1].clip(escapement)

    def behaviour(self, obs: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        return (0.05 + 0.6 * self.leave(obs, 0.58) + rng.normal(0, 0.07, (len(obs), 1))).clip(0, 1)

    def policies(self, data: Transitions) -> dict[str, Act]:
        return {
            "light_effort": lambda obs: np.full((len(obs), 1), 0.16),
            "escapement": lambda obs: self.leave(obs, 0.6),
            "heavy_effort": lambda obs: np.full((len(obs), 1), 0.3),
        }
