"""What the bsuite tasks share: three actions, and action noise."""

import numbers
from abc import abstractmethod
from dataclasses import dataclass

import numpy as np

from ivope.bench.tasks.task import Step, Task
from ivope.errors import InputError
from ivope.ope.data.observations import Observations
from ivope.ope.data.policies import Policy

N_ACTIONS = 3  # left, stay, right


@dataclass(frozen=True)
class Bsuite(Task):
    """The clock is part of the state, so every episode terminates."""

    n_actions, batch = N_ACTIONS, 4096
    negligible = 1e-5  # at gamma 0.99, beyond the longest episode
    noise: float  # the probability that an action is replaced by a uniform draw

    def __post_init__(self) -> None:
        if not isinstance(self.noise, numbers.Real) or not 0 <= self.noise <= 1:
            raise InputError(f"noise is a probability, so it must be from 0 to 1; got {self.noise!r}")
        object.__setattr__(self, "noise", abs(float(self.noise)))  # 0, 0.0 and -0.0 must name the same files

    @abstractmethod
    def push(self, state: np.ndarray, action: np.ndarray) -> Step:
        """One step without noise."""

    @abstractmethod
    def observe(self, state: np.ndarray) -> np.ndarray:
        """The observations, float32 [n, size]."""

    @abstractmethod
    def bounds(self) -> tuple[np.ndarray, np.ndarray]:
        """The least and greatest observation, float32 [size] each."""

    def step(self, state: np.ndarray, action: np.ndarray, rng: np.random.Generator) -> Step:
        """One step in which each intended action may be replaced."""
        return self.push(state, randomise(action, self.noise, rng))

    def draw(self, policy: Policy, obs: Observations, rng: np.random.Generator) -> np.ndarray:
        if isinstance(policy.act, Exploring):
            return randomise(policy.act.greedy(np.asarray(obs)), policy.act.epsilon, rng)
        return super().draw(policy, obs, rng)


class Exploring:
    """An epsilon-greedy policy, whose actions can be drawn without a table of probabilities."""

    epsilon: float

    def greedy(self, obs: np.ndarray) -> np.ndarray:
        raise NotImplementedError


def randomise(action: np.ndarray, probability: float, rng: np.random.Generator) -> np.ndarray:
    """Replaces each action, with the given probability, by one drawn from all three."""
    replaced = rng.random(len(action)) < probability
    return np.where(replaced, rng.integers(N_ACTIONS, size=len(action)), action)
