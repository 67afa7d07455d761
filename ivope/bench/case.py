"""One benchmark problem."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from ivope.ope.data.transitions import Transitions

GAMMA = 0.99


@dataclass(frozen=True)
class Case:
    """A log, the policies to evaluate on it, and their true values with the standard errors of those."""

    name: str
    data: "Transitions"
    policies: dict[str, Callable]
    truth: dict[str, float]
    truth_error: dict[str, float]
    gamma: float = GAMMA
