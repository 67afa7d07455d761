"""Marketing: one coupon for a customer with many columns, and a subscriber who may leave."""

from typing import ClassVar

import numpy as np

from ivope.bench.families.family import Family, never, sigmoid, softmax
from ivope.bench.families.fitted import fitted_q, regression_greedy
from ivope.bench.tasks.task import Step
from ivope.ope.data.policies import Act
from ivope.ope.data.transitions import Transitions
from ivope.ope.returns import Return


class Coupons(Family):
    """One step and 120 columns, of which five matter. Few customers buy, and their spend is log-normal."""

    name, n_actions, rows, returns = "coupons", 3, 50_000, Return(0.99)
    covered: ClassVar = {"everyone": True, "lapsed": True, "regression": True}
    logs_propensity = True

    def __init__(self, rng: np.random.Generator) -> None:
        self.base, self.lift, self.spread = rng.uniform(-2.2, -1.8), rng.uniform(1.3, 1.7), rng.uniform(0.7, 1)

    def start(self, count: int, rng: np.random.Generator) -> np.ndarray:
        columns = rng.standard_normal((count, 120), np.float32)
        columns[:, 3::2] = columns[:, 3::2] > 0.7
        return columns

    def step(self, state: np.ndarray, action: np.ndarray, rng: np.random.Generator) -> Step:
        lapse, thrift, wealth, member, visits = state[:, :5].T
        response = self.lift * np.array([0, 0.6, 1])[action] * ((lapse > 0) * 1.3 + 0.4 * np.tanh(thrift))
        chance = sigmoid(self.base + 0.6 * member + 0.4 * visits - 0.3 * lapse + response)
        margin = 40 * np.exp(0.3 * wealth) * np.array([0.4, 0.33, 0.25])[action]
        if not self.quiet:
            chance = (rng.random(len(state)) < chance) * rng.lognormal(-(self.spread**2) / 2, self.spread, len(state))
        return state, chance * margin, ~never(state)

    def behaviour(self, obs: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        return softmax(np.outer(0.4 * obs[:, 4], [1, 0, -1]) + np.array([0.4, 0, 0]))

    def policies(self, data: Transitions) -> dict[str, Act]:
        return {
            "everyone": lambda obs: np.ones(len(obs)),
            "lapsed": lambda obs: 2 * (obs[:, 0] > 0),
            "regression": regression_greedy(data, 100.0),
        }


class Retention(Family):
    """Stay silent, write or give a discount. The state is engagement, fatigue, a region's code and a one-hot plan."""

    name, n_actions, time_limit, rows, returns = "retention", 3, 36, 30_000, Return(0.92)
    covered: ClassVar = {"newsletter": True, "rescue": True, "fitted_q": True}

    def __init__(self, rng: np.random.Generator) -> None:
        self.regions, self.fees = rng.normal(0, 0.4, 8), np.array([8, 12, 20]) * rng.uniform(0.9, 1.1, 3)
        self.annoyance = rng.uniform(0.35, 0.5)

    def start(self, count: int, rng: np.random.Generator) -> np.ndarray:
        plan = np.eye(3)[rng.choice(3, count, p=[0.5, 0.3, 0.2])]
        return np.column_stack([rng.beta(3, 3, count), np.zeros(count), rng.integers(8, size=count), plan])

    def step(self, state: np.ndarray, action: np.ndarray, rng: np.random.Generator) -> Step:
        engagement, fatigue, region = state[:, :3].T
        risk = -0.6 - 5 * engagement + self.annoyance * fatigue + self.regions[region.astype(int)] - 1.2 * (action == 2)
        after = state.copy()
        nudge = np.array([0, 0.09, 0.14])[action] * (1 - engagement)
        after[:, 0] = (0.93 * engagement + nudge + rng.normal(0, 0.05, len(state))).clip(0, 1)
        after[:, 1] = (fatigue + np.where(action == 1, 1, -1)).clip(0, 5)
        return after, state[:, 3:] @ self.fees - 4.0 * (action == 2), rng.random(len(state)) < sigmoid(risk)

    def behaviour(self, obs: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        return softmax(np.outer(0.5 - obs[:, 0], [0, 0, 3]) + np.array([0.3, 0.3, 0]))

    def policies(self, data: Transitions) -> dict[str, Act]:
        return {
            "newsletter": lambda obs: obs[:, 1] < 2,
            "rescue": lambda obs: np.where(obs[:, 0] < 0.5, 2, obs[:, 1] == 0),
            "fitted_q": fitted_q(data, self.returns.gamma, 6, 100),
        }
