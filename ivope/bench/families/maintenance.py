"""Maintenance: a bearing among idle sensors, and a press that is always mended early."""

from typing import ClassVar

import numpy as np

from ivope.bench.families.family import Family, never, sigmoid
from ivope.bench.tasks.task import Finite, Step
from ivope.ope.data.policies import Act
from ivope.ope.data.transitions import Transitions
from ivope.ope.returns import Return


class Bearing(Family):
    """Run or replace. Failures are rare and dear. The state is wear, load and 100 sensors that tell nothing."""

    name, n_actions, time_limit, rows, returns = "bearing", 2, 150, 20_000, Return(0.95)
    covered: ClassVar = {"early": True, "late": True, "by_load": True}

    def __init__(self, rng: np.random.Generator) -> None:
        self.rate, self.limit, self.loss = rng.uniform(0.06, 0.09), rng.uniform(1.15, 1.3), rng.uniform(25, 40)

    def sensors(self, count: int, rng: np.random.Generator) -> np.ndarray:
        return rng.standard_normal((count, 0 if self.quiet else 100))

    def start(self, count: int, rng: np.random.Generator) -> np.ndarray:
        return np.column_stack([rng.uniform(0, 0.5, count), rng.uniform(0.5, 1.5, count), self.sensors(count, rng)])

    def step(self, state: np.ndarray, action: np.ndarray, rng: np.random.Generator) -> Step:
        wear, load = state[:, :2].T
        risk = (action == 0) * sigmoid(8 * (wear + 0.3 * (load - 1) - self.limit))
        failed = rng.random(len(state)) < risk
        reward = np.where(action == 1, -5, load * (1 - 0.3 * wear)) - self.loss * (risk if self.quiet else failed)
        wear = np.where(failed | (action == 1), 0, wear + self.rate * load * rng.exponential(size=len(state)))
        load = 0.8 * load + 0.2 * rng.uniform(0, 2, len(state))
        idle = 0.8 * state[:, 2:] + 0.6 * self.sensors(len(state), rng)
        return np.column_stack([wear, load, idle]), reward, never(state)

    def behaviour(self, obs: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        replace = 0.01 + 0.5 * sigmoid(7 * (obs[:, 0] - 0.75))
        return np.column_stack([1 - replace, replace])

    def policies(self, data: Transitions) -> dict[str, Act]:
        return {
            "early": lambda obs: obs[:, 0] > 0.35,
            "late": lambda obs: obs[:, 0] > 0.95,
            "by_load": lambda obs: obs[:, 0] + 0.3 * obs[:, 1] > 0.95,
        }


class Press(Family, Finite):
    """Run, patch or overhaul, by grade of wear and patches so far. The log never runs a press beyond grade 5."""

    name, n_actions, time_limit, rows, returns = "press", 3, 100, 5000, Return(0.97)
    shape = (10, 4)
    covered: ClassVar = {"overhaul_early": True, "patch_first": True, "run_longer": False}

    def __init__(self, rng: np.random.Generator) -> None:
        self.decay, self.overhaul, self.breakdown = rng.uniform(0.2, 0.3), rng.uniform(9, 13), rng.uniform(30, 60)

    def starts(self) -> np.ndarray:
        return np.array([(0, 0), (1, 0), (2, 0)])

    def chances(self, state: np.ndarray, action: np.ndarray) -> np.ndarray:
        """The press holds, worsens by a grade, or breaks."""
        worse, breaks = self.decay * (1 + 0.3 * state[:, 1]), 0.04 * (state[:, 0] - 5).clip(0)
        return np.column_stack([1 - worse - breaks, worse, breaks])

    def move(self, state: np.ndarray, action: np.ndarray, event: np.ndarray) -> Step:
        grade, patches = state.T
        broke = (action == 0) & (event == 2)
        reward = np.choose(action, [2 - 0.15 * grade, -2.0, -self.overhaul]) - self.breakdown * broke
        grade = np.choose(action, [grade + event, grade - 3 + patches, 0]).clip(0, 9)
        after = np.column_stack([grade, (patches + (action == 1)).clip(0, 3)])
        return after * ~(broke | (action == 2))[:, None], reward, never(state)

    def behaviour(self, obs: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        mend = np.array([0, 0, 0.06, 0.12, 0.25, 0.5, 1, 1, 1, 1])[obs[:, 0].astype(int).clip(0, 9)]
        patch = np.where(obs[:, 1] < 2, 0.6, 0.1)
        return np.column_stack([1 - mend, mend * patch, mend * (1 - patch)])

    def policies(self, data: Transitions) -> dict[str, Act]:
        return {
            "overhaul_early": lambda obs: 2 * (obs[:, 0] >= 3),
            "patch_first": lambda obs: np.where(obs[:, 1] < 2, obs[:, 0] >= 3, 2 * (obs[:, 0] >= 5)),
            "run_longer": lambda obs: 2 * (obs[:, 0] >= 8),
        }
