"""Navigation: a floor with a wall and two doors, and a slippery ledge."""

from typing import ClassVar

import numpy as np

from ivope.bench.families.family import Family, exploring
from ivope.bench.families.fitted import tabular_greedy
from ivope.bench.tasks.task import Finite, Step
from ivope.ope.data.policies import Act
from ivope.ope.data.transitions import Transitions
from ivope.ope.returns import Return

MOVES = np.array([(1, 0), (0, 1), (-1, 0), (0, -1)])


def heading(offset: np.ndarray) -> np.ndarray:
    """The move [n] along the longer side of `offset` [n, 2]."""
    return (offset @ MOVES.T).argmax(axis=1)


class Doors(Family):
    """A robot crosses a thin wall by a narrow door nearby or a wide one far off. Each bump costs."""

    name, n_actions, time_limit, rows, returns = "doors", 4, 120, 20_000, Return(0.97)
    covered: ClassVar = {"narrow_door": True, "wide_door": True, "hurried": True}

    def __init__(self, rng: np.random.Generator) -> None:
        self.narrow, self.wide, self.slip = rng.uniform(0.2, 0.3), rng.uniform(0.7, 0.8), rng.uniform(0.012, 0.02)

    def start(self, count: int, rng: np.random.Generator) -> np.ndarray:
        return rng.uniform([0.05, 0.2], [0.2, 0.6], (count, 2))

    def step(self, state: np.ndarray, action: np.ndarray, rng: np.random.Generator) -> Step:
        after = (state + 0.06 * MOVES[action] + rng.normal(0, self.slip, state.shape)).clip(0, 1)
        in_door = (np.abs(after[:, 1] - self.narrow) < 0.04) | (np.abs(after[:, 1] - self.wide) < 0.12)
        bumped = ((state[:, 0] < 0.5) != (after[:, 0] < 0.5)) & ~in_door
        after[bumped] = state[bumped]
        arrived = (after[:, 0] > 0.82) & (np.abs(after[:, 1] - 0.35) < 0.1)
        return after, 10.0 * arrived - 0.1 - 0.5 * bumped, arrived

    @staticmethod
    def through(obs: np.ndarray, door: float, slack: float) -> np.ndarray:
        off = door - obs[:, 1]
        before = np.where((np.abs(off) > slack) & (obs[:, 0] > 0.3), np.where(off > 0, 1, 3), 0)
        return np.where(obs[:, 0] < 0.5, before, np.where(obs[:, 0] < 0.6, 0, heading(np.array([0.9, 0.35]) - obs)))

    def behaviour(self, obs: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        door = np.where(obs[:, 1] > 0.42, self.through(obs, self.wide, 0.08), self.through(obs, self.narrow, 0.04))
        return exploring(door, 0.45, 4)

    def policies(self, data: Transitions) -> dict[str, Act]:
        return {
            "narrow_door": lambda obs: self.through(obs, self.narrow, 0.035),
            "wide_door": lambda obs: self.through(obs, self.wide, 0.08),
            "hurried": lambda obs: exploring(self.through(obs, self.narrow, 0.07), 0.1, 4),
        }


class Ledge(Family, Finite):
    """A slippery grid beside a drop, with only 22 steps to reach the far end. The state is the column and the row."""

    name, n_actions, time_limit, rows, returns = "ledge", 4, 60, 10_000, Return(1.0, 22)
    shape = (10, 5)
    covered: ClassVar = {"along_the_edge": True, "high_road": True, "tabular_greedy": True}

    def __init__(self, rng: np.random.Generator) -> None:
        self.slip, self.fall = rng.uniform(0.1, 0.18), rng.uniform(5, 10)

    def starts(self) -> np.ndarray:
        return np.array([(0, 0), (0, 1), (0, 2)])

    def chances(self, state: np.ndarray, action: np.ndarray) -> np.ndarray:
        return exploring(action, self.slip, 4)

    def move(self, state: np.ndarray, action: np.ndarray, event: np.ndarray) -> Step:
        after = (state + MOVES[event]).clip(0, [9, 4])
        arrived, ended = (after == (9, 0)).all(axis=1), (after[:, 1] == 0) & (after[:, 0] > 0)
        return after, np.where(arrived, 10, -self.fall * ended) - 0.1, ended

    @staticmethod
    def along(obs: np.ndarray, row: int) -> np.ndarray:
        return np.where(obs[:, 0] >= 9, 3, obs[:, 1] < row)

    def behaviour(self, obs: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        return exploring(self.along(obs, 1), 0.35, 4) / 2 + exploring(self.along(obs, 3), 0.35, 4) / 2

    def policies(self, data: Transitions) -> dict[str, Act]:
        return {
            "along_the_edge": lambda obs: self.along(obs, 1),
            "high_road": lambda obs: self.along(obs, 4),
            "tabular_greedy": tabular_greedy(self, data, Return(0.97), lambda obs: self.along(obs, 2)),
        }
