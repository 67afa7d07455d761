"""One benchmark problem."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from ivope.ope.data.transitions import Transitions

GAMMA = 0.99


@dataclass(frozen=True)
class Case:
    """A log, the policies to evaluate on it, and their true values with the standard errors of those.

    Attributes:
        covered: whether the log covers each policy, where the problem's definition says.
        log_value: the true value of the policy that made the log, where it is known.
    """

    name: str
    data: "Transitions"
    policies: dict[str, Callable]
    truth: dict[str, float]
    truth_error: dict[str, float]
    gamma: float = GAMMA
    horizon: int | None = None
    covered: dict[str, bool] = field(default_factory=dict)
    log_value: float | None = None
