"""Operations: a depot with one truck, calls routed to teams, and a station of three pumps."""

from typing import ClassVar

import numpy as np

from ivope.bench.families.family import Family, exploring, never, softmax
from ivope.bench.families.fitted import fitted_q
from ivope.bench.tasks.task import Step
from ivope.ope.data.policies import Act
from ivope.ope.data.transitions import Transitions
from ivope.ope.returns import Return


class Depot(Family):
    """Three products share a truck, and arrive a day late. Unmet demand waits. Their scales differ a hundredfold.

    The state is each product's stock, its load on the road, and whether a promotion runs. An action is three amounts.
    """

    name, action_size, time_limit, rows, returns = "depot", 3, 80, 16_000, Return(0.93)
    covered: ClassVar = {"thin_cover": True, "thick_cover": True, "regression": True}

    def __init__(self, rng: np.random.Generator) -> None:
        self.daily = np.array([5, 60, 500]) * rng.uniform(0.8, 1.2, 3)
        self.boost, self.truck, self.shortage = rng.uniform(0.3, 0.9, 3), rng.uniform(4.5, 5), rng.uniform(3, 5)

    def start(self, count: int, rng: np.random.Generator) -> np.ndarray:
        return np.column_stack([self.daily * rng.uniform(0, 1.2, (count, 3)), np.tile([*self.daily, 0], (count, 1))])

    def step(self, state: np.ndarray, action: np.ndarray, rng: np.random.Generator) -> Step:
        promotion, order = state[:, 6:], action.clip(0)
        order = order / (order @ (1 / self.daily) / self.truck).clip(1)[:, None]
        demand = self.daily * (1 + self.boost * promotion) * rng.lognormal(-0.045, 0.3, (len(state), 3))
        stock = state[:, :3] + state[:, 3:6] - demand
        cost = np.maximum(stock, -self.shortage * stock) @ (1 / self.daily)
        promotion = rng.random((len(state), 1)) < np.where(promotion, 0.75, 0.08)
        return np.hstack([stock, order, promotion]), -cost, never(state)

    @staticmethod
    def top_up(obs: np.ndarray, target: np.ndarray) -> np.ndarray:
        return (target - obs[:, :3] - obs[:, 3:6]).clip(0)

    def behaviour(self, obs: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        return self.top_up(obs, self.daily * (2.7 + 0.3 * obs[:, 6:] + rng.normal(0, 0.5, (len(obs), 3))))

    def policies(self, data: Transitions) -> dict[str, Act]:
        before, after = np.asarray(data.obs, float), np.asarray(data.next_obs, float)
        demand = before[:, :3] + before[:, 3:6] - after[:, :3]
        lift, usual = np.polyfit(before[:, 6], demand, 1)
        return {
            "thin_cover": lambda obs: self.top_up(obs, 2.3 * self.daily),
            "thick_cover": lambda obs: self.top_up(obs, 3.2 * self.daily),
            "regression": lambda obs: self.top_up(obs, 2.45 * (usual + 0.8 * lift * obs[:, 6:])),
        }


class Routing(Family):
    """Each call goes to one of four teams of unequal speed, and is worth more with the team that knows its topic.

    The state is each team's queue and the topic. Every episode starts empty, and there are only twenty.
    """

    name, n_actions, time_limit, rows, returns = "routing", 4, 1500, 30_000, Return(0.96)
    covered: ClassVar = {"shortest_queue": True, "by_topic": True, "balanced": True}
    logs_propensity = True

    def __init__(self, rng: np.random.Generator) -> None:
        self.speeds = rng.permutation([0.25, 0.35, 0.45, 0.6]) * rng.uniform(0.95, 1.1, 4)
        self.patience = rng.uniform(0.06, 0.1)

    def start(self, count: int, rng: np.random.Generator) -> np.ndarray:
        return np.column_stack([np.zeros((count, 4)), rng.integers(4, size=count)])

    def step(self, state: np.ndarray, action: np.ndarray, rng: np.random.Generator) -> Step:
        each, queues = np.arange(len(state)), state[:, :4].copy()
        stays = np.exp(-self.patience * queues[each, action] / self.speeds[action])
        joined = rng.random(len(state)) < stays
        reward = (stays if self.quiet else joined) * (1 + 0.5 * (action == state[:, 4]))
        queues[each, action] += joined
        queues = (queues - (rng.random(queues.shape) < self.speeds)).clip(0)
        return np.column_stack([queues, rng.integers(4, size=len(state))]), reward, never(state)

    def appeal(self, obs: np.ndarray) -> np.ndarray:
        return 0.4 * (np.arange(4) == obs[:, 4:]) - 0.08 * obs[:, :4] / self.speeds

    def behaviour(self, obs: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        return softmax(2 * self.appeal(obs))

    def policies(self, data: Transitions) -> dict[str, Act]:
        return {
            "shortest_queue": lambda obs: softmax(-20 * obs[:, :4].astype(float)),
            "by_topic": lambda obs: np.rint(obs[:, 4]).clip(0, 3),
            "balanced": lambda obs: self.appeal(obs).argmax(axis=1),
        }


class Pumps(Family):
    """Two of three pumps must run. A visit has a fee, and renews any set of them, so there are eight actions.

    The state is each pump's age, or -1 once it has failed.
    """

    name, n_actions, time_limit, rows, returns = "pumps", 8, 120, 24_000, Return(0.96)
    covered: ClassVar = {"on_failure": True, "grouped": True, "fitted_q": True}
    BITS = np.array([1, 2, 4])

    def __init__(self, rng: np.random.Generator) -> None:
        self.lives, self.visit, self.outage = rng.uniform(11, 17, 3), rng.uniform(5, 7), rng.uniform(20, 30)

    def start(self, count: int, rng: np.random.Generator) -> np.ndarray:
        return rng.integers(8, size=(count, 3)).astype(float)

    def step(self, state: np.ndarray, action: np.ndarray, rng: np.random.Generator) -> Step:
        renewed = (action[:, None] & self.BITS) > 0
        cost = self.visit * (action > 0) + (renewed * (1 + 4 * (state < 0))) @ np.ones(3)
        age = np.where(renewed, 0, state)
        failed = (age < 0) | (rng.random(age.shape) < 3 * (age / self.lives) ** 2 / self.lives)
        return np.where(failed, -1, age + 1), -cost - self.outage * (failed @ np.ones(3) > 1), never(state)

    def renew(self, obs: np.ndarray, due: float, along: float) -> np.ndarray:
        """Visits when a pump has failed or is `due`, and then renews each that is as old as `along`."""
        age = np.where(obs < 0, np.inf, obs)
        return ((age >= along) @ self.BITS) * ((age >= due) @ self.BITS > 0)

    def behaviour(self, obs: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        rules = [exploring(self.renew(obs, *ages), 0.1, 8) for ages in ((99, 99), (12, 6), (9, 2))]
        return 0.6 * rules[0] + 0.25 * rules[1] + 0.15 * rules[2]

    def policies(self, data: Transitions) -> dict[str, Act]:
        return {
            "on_failure": lambda obs: self.renew(obs, 99, 99),
            "grouped": lambda obs: self.renew(obs, 11, 5),
            "fitted_q": self.guarded(fitted_q(data, self.returns.gamma, 12, 25)),
        }

    def guarded(self, act: Act) -> Act:
        """`act` as a table of ages up to 38, which also renews every failed pump."""
        ages = np.indices((40, 40, 40)).reshape(3, -1).T - 1
        table = (act(ages) | self.renew(ages, 99, 99)).reshape(40, 40, 40)
        return lambda obs: table[tuple((np.rint(obs).astype(int) + 1).clip(0, 39).T)]
