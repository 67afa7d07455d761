"""What the tasks share: three actions, action noise, and states that are stepped in batches."""

import numbers
from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from ivope.errors import InputError

N_ACTIONS = 3  # left, stay, right

Step = tuple[np.ndarray, np.ndarray, np.ndarray]  # next state [d, n], reward [n], terminated [n]


@dataclass(frozen=True)
class Task(ABC):
    """A simulator that holds no state. A batch of n states is an array [d, n], one row for each variable."""

    name: ClassVar[str]
    noise: float  # the probability that an action is replaced by a uniform draw

    def __post_init__(self) -> None:
        if not isinstance(self.noise, numbers.Real) or not 0 <= self.noise <= 1:
            raise InputError(f"noise is a probability, so it must be from 0 to 1; got {self.noise!r}")
        object.__setattr__(self, "noise", abs(float(self.noise)))  # 0, 0.0 and -0.0 must name the same files

    @abstractmethod
    def start(self, count: int, rng: np.random.Generator) -> np.ndarray:
        """Draws `count` start states."""

    @abstractmethod
    def move(self, state: np.ndarray, action: np.ndarray) -> Step:
        """One step without noise."""

    @abstractmethod
    def observe(self, state: np.ndarray) -> np.ndarray:
        """The observations, float32 [n, size]."""

    @abstractmethod
    def bounds(self) -> tuple[np.ndarray, np.ndarray]:
        """The least and greatest observation, float32 [size] each."""

    def step(self, state: np.ndarray, action: np.ndarray, rng: np.random.Generator) -> Step:
        """One step in which each intended action may be replaced."""
        return self.move(state, randomise(action, self.noise, rng))


def randomise(action: np.ndarray, probability: float, rng: np.random.Generator) -> np.ndarray:
    """Replaces each action, with the given probability, by one drawn from all three."""
    replaced = rng.random(len(action)) < probability
    return np.where(replaced, rng.integers(N_ACTIONS, size=len(action)), action)
