"""Queues: a clerk with two lines, and servers under bursts of load."""

from typing import ClassVar

import numpy as np

from ivope.bench.families.family import Family, exploring, never
from ivope.bench.tasks.task import Finite, Step
from ivope.ope.data.policies import Act
from ivope.ope.data.transitions import Transitions
from ivope.ope.returns import Return


class TwoLines(Family, Finite):
    """One clerk, two lines and a step lost on each switch, in long episodes. The state is both lengths and the post."""

    name, n_actions, time_limit, rows, returns = "two_lines", 2, 1000, 40_000, Return(0.98)
    shape = (9, 9, 2)
    covered: ClassVar = {"priority": True, "exhaustive": True, "longest_first": True}

    def __init__(self, rng: np.random.Generator) -> None:
        self.arrivals, self.service = rng.uniform(0.14, 0.19, 2), rng.uniform(0.65, 0.8, 2)
        self.costs = np.array([rng.uniform(2, 3), 1])

    def starts(self) -> np.ndarray:
        return np.array([(2, 2, 0), (1, 3, 1)])

    def chances(self, state: np.ndarray, action: np.ndarray) -> np.ndarray:
        """Eight events, whose bits are an arrival at each line and a finished service."""
        each = np.column_stack(
            [np.tile(self.arrivals, (len(state), 1)), self.service[action] * (action == state[:, 2])]
        )
        bits = np.arange(8)[:, None] >> np.arange(3) & 1
        return np.where(bits, each[:, None], 1 - each[:, None]).prod(axis=2)

    def move(self, state: np.ndarray, action: np.ndarray, event: np.ndarray) -> Step:
        bits = event[:, None] >> np.arange(3) & 1
        lines = (state[:, :2] - bits[:, 2:] * (action[:, None] == np.arange(2))).clip(0) + bits[:, :2]
        reward = -(state[:, :2] @ self.costs) - 10.0 * (lines > 8).sum(axis=1)
        return np.column_stack([lines.clip(0, 8), action]), reward, never(state)

    @staticmethod
    def exhaustive(obs: np.ndarray) -> np.ndarray:
        return np.where(obs[:, 2] > 0, (obs[:, 1] > 0) | (obs[:, 0] == 0), (obs[:, 0] == 0) & (obs[:, 1] > 0))

    def behaviour(self, obs: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        return exploring(self.exhaustive(obs), 0.3, 2)

    def policies(self, data: Transitions) -> dict[str, Act]:
        return {
            "priority": lambda obs: (obs[:, 0] == 0) & (obs[:, 1] > 0),
            "exhaustive": self.exhaustive,
            "longest_first": lambda obs: obs[:, 1] + obs[:, 2] / 2 > obs[:, 0] + 0.25,
        }


class Autoscaling(Family):
    """Add, keep or drop a server. Bursts of work have a heavy tail. The state is backlog, servers and load."""

    name, n_actions, time_limit, rows, returns = "autoscaling", 3, 120, 30_000, Return(0.95)
    covered: ClassVar = {"tight": True, "headroom": True, "reactive": True}

    def __init__(self, rng: np.random.Generator) -> None:
        self.load, self.tail, self.fine = rng.uniform(35, 50), rng.uniform(2.2, 3), rng.uniform(6, 10)

    def start(self, count: int, rng: np.random.Generator) -> np.ndarray:
        load = self.load * rng.lognormal(0, 0.2, count)
        return np.column_stack([np.zeros(count), np.ceil(load / 8), load])

    def step(self, state: np.ndarray, action: np.ndarray, rng: np.random.Generator) -> Step:
        backlog, servers, load = state.T
        burst = (rng.random(len(state)) < 0.04) * 60 * rng.pareto(self.tail, len(state))
        backlog = (backlog + load * rng.lognormal(0, 0.15, len(state)) + burst - 10 * servers).clip(0)
        reward = -servers - 0.02 * backlog - self.fine * (backlog > 15)
        load = self.load * (load / self.load) ** 0.9 * rng.lognormal(0, 0.09, len(state))
        return np.column_stack([backlog, (servers + action - 1).clip(1, 14), load]), reward, never(state)

    @staticmethod
    def scale(obs: np.ndarray, headroom: float) -> np.ndarray:
        return 1 + np.sign(np.ceil((headroom * obs[:, 2] + obs[:, 0] / 4) / 10) - obs[:, 1])

    def behaviour(self, obs: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        return exploring(self.scale(obs, 1.2), 0.45, 3)

    def policies(self, data: Transitions) -> dict[str, Act]:
        return {
            "tight": lambda obs: self.scale(obs, 0.95),
            "headroom": lambda obs: self.scale(obs, 1.25),
            "reactive": lambda obs: np.where(obs[:, 0] > 5, 2, np.where(obs[:, 0] > 0, 1, obs[:, 1] < obs[:, 2] / 10)),
        }
