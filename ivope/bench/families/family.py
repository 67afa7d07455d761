"""What a family of problems defines, and the pieces that its rules are written with."""

from abc import abstractmethod
from typing import ClassVar

import numpy as np

from ivope.bench.tasks.task import Task
from ivope.ope.data.policies import Act
from ivope.ope.data.transitions import Transitions
from ivope.ope.returns import Return


class Family(Task):
    """A task whose parameters are drawn from a generator, with a logging policy and three proposals.

    Attributes:
        covered: for each proposal, whether the log covers it.
        logs_propensity: whether the log holds the chance of each logged action.
        quiet: set while true values are rolled out. The task may then pay mean rewards and leave out idle columns.
    """

    returns: ClassVar[Return]
    rows: ClassVar[int]
    covered: ClassVar[dict[str, bool]]
    logs_propensity: ClassVar[bool] = False
    quiet = False
    batch = 4000

    @abstractmethod
    def __init__(self, rng: np.random.Generator) -> None: ...

    @abstractmethod
    def behaviour(self, obs: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        """The logging policy: probabilities [n, A], or continuous actions [n, size]."""

    @abstractmethod
    def policies(self, data: Transitions) -> dict[str, Act]:
        """The proposals, which may be fitted on the log."""


def exploring(action: np.ndarray, epsilon: float, n_actions: int) -> np.ndarray:
    """Probabilities [n, A] that take `action` [n], or with chance `epsilon` any action."""
    return ((1 - epsilon) * np.eye(n_actions) + epsilon / n_actions).take(action.astype(np.intp), axis=0)


def softmax(scores: np.ndarray) -> np.ndarray:
    weights = np.exp(scores - scores.max(axis=1, keepdims=True))
    return weights / weights.sum(axis=1, keepdims=True)


def near(target: np.ndarray, width: float, n_actions: int) -> np.ndarray:
    """Probabilities [n, A] that fall off with an action's distance from `target` [n]."""
    return softmax(-np.abs(np.arange(n_actions) - target[:, None]) / width)


def sigmoid(x: np.ndarray) -> np.ndarray:
    return 0.5 + 0.5 * np.tanh(x / 2)


def poisson(mean: np.ndarray, size: int) -> np.ndarray:
    """The chances [n, size] of the counts from 0, given that the count is below `size`."""
    counts = np.arange(size)
    return softmax(np.log(mean)[:, None] * counts - np.log(counts.clip(1)).cumsum())


def never(state: np.ndarray) -> np.ndarray:
    """No episode terminates."""
    return np.zeros(len(state), bool)
