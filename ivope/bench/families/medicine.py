"""Medicine: a daily dose."""

from typing import ClassVar

import numpy as np

from ivope.bench.families.family import Family, sigmoid
from ivope.bench.tasks.task import Step
from ivope.ope.data.policies import Act
from ivope.ope.data.transitions import Transitions
from ivope.ope.returns import Return


class Dosing(Family):
    """Ten days of a drug with a narrow window. The state is its level, the weight, kidney function and the day."""

    name, rows, returns = "dosing", 8000, Return(1.0)
    covered: ClassVar = {"fixed": True, "by_weight": True, "titrated": True}

    def __init__(self, rng: np.random.Generator) -> None:
        self.clearance, self.toxic = rng.uniform(0.45, 0.6), rng.uniform(19, 22)

    def start(self, count: int, rng: np.random.Generator) -> np.ndarray:
        patient = rng.lognormal([np.log(75), 0], [0.18, 0.25], (count, 2))
        return np.column_stack([np.zeros(count), patient, np.zeros(count)])

    def step(self, state: np.ndarray, action: np.ndarray, rng: np.random.Generator) -> Step:
        level, weight, kidney, day = state.T
        level = level * np.exp(-self.clearance * kidney) + action[:, 0] / weight * rng.lognormal(0, 0.1, len(state))
        harmed = rng.random(len(state)) < 0.3 * sigmoid(level - self.toxic)
        reward = 1.0 * (level > 10) - 5.0 * harmed
        return np.column_stack([level, weight, kidney, day + 1]), reward, harmed | (day >= 9)

    def titrated(self, obs: np.ndarray) -> np.ndarray:
        return (obs[:, 1:2] * (13 - 0.6 * obs[:, :1])).clip(100, 800)

    def behaviour(self, obs: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        return (0.4 * self.titrated(obs) + 260) * rng.lognormal(-0.03, 0.3, (len(obs), 1))

    def policies(self, data: Transitions) -> dict[str, Act]:
        return {
            "fixed": lambda obs: np.full((len(obs), 1), 450.0),
            "by_weight": lambda obs: 6.5 * obs[:, 1:2] * np.sqrt(obs[:, 2:3].clip(0)),
            "titrated": self.titrated,
        }
