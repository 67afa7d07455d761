"""The one simulator protocol."""

from abc import ABC, abstractmethod
from typing import Any

import numpy as np

from ivope.ope.data.observations import Observations
from ivope.ope.data.policies import Policy, draw_actions

Step = tuple[np.ndarray, np.ndarray, np.ndarray]  # next state [n, ...], reward [n], terminated [n]


class Task(ABC):
    """A simulator that steps a batch of n episodes at once. Their state is an array [n, ...] that the caller holds.

    Attributes:
        n_actions: how many discrete actions there are. None means continuous actions [n, action_size].
        time_limit: where a recorded episode is truncated. True values ignore it.
        batch: how many episodes are best run side by side.
        budget: the steps that one true value may take, where nothing promises its precision.
        negligible: the discount at which a rollout stops.
    """

    name: str
    n_actions: int | None = None
    action_size: int = 1
    time_limit: int | None = None
    batch: int = 2000
    budget: int = 5_000_000
    negligible: float = 1e-4

    @abstractmethod
    def start(self, count: int, rng: np.random.Generator) -> np.ndarray:
        """Draws `count` start states."""

    @abstractmethod
    def step(self, state: np.ndarray, action: np.ndarray, rng: np.random.Generator) -> Step:
        """One step of every episode."""

    def observe(self, state: np.ndarray) -> Any:
        """What a policy sees and a log holds: an array [n, ...], or a dict of them."""
        return state.astype(np.float32)

    def truncated(self, state: np.ndarray) -> np.ndarray:
        """Which recorded episodes the task itself cuts short here, [n]."""
        return np.zeros(len(state), bool)

    def draw(self, policy: Policy, obs: Observations, rng: np.random.Generator) -> np.ndarray:
        """One of the policy's actions for each observation."""
        if self.n_actions:
            return draw_actions(policy.probabilities(obs, self.n_actions, rng), rng)
        return policy.actions(obs, self.action_size, rng)


class Finite(Task):
    """A task whose chance is one draw from K events a step, so that dynamic programming gives its values exactly.

    A state is whole numbers [n, d], each below its entry of `shape`.
    """

    shape: tuple[int, ...]
    n_actions: int

    @abstractmethod
    def starts(self) -> np.ndarray:
        """The start states [m, d]."""

    @abstractmethod
    def chances(self, state: np.ndarray, action: np.ndarray) -> np.ndarray:
        """The chance of each event, [n, K]."""

    @abstractmethod
    def move(self, state: np.ndarray, action: np.ndarray, event: np.ndarray) -> Step:
        """The step that follows from the events [n]."""

    def start_chances(self) -> np.ndarray:
        """The chance of each start state, [m]."""
        return np.full(len(self.starts()), 1 / len(self.starts()))

    def states(self) -> np.ndarray:
        """Every state [S, d], in the order of `index`."""
        return np.indices(self.shape).reshape(len(self.shape), -1).T

    def index(self, state: np.ndarray) -> np.ndarray:
        return np.ravel_multi_index(tuple(state.astype(np.intp).T), self.shape)

    def start(self, count: int, rng: np.random.Generator) -> np.ndarray:
        return rng.choice(self.starts(), count, p=self.start_chances())

    def step(self, state: np.ndarray, action: np.ndarray, rng: np.random.Generator) -> Step:
        return self.move(state, action, draw_actions(self.chances(state, action), rng))
