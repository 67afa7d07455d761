"""One benchmark problem."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from ivope.ope.returns import DEFAULT_GAMMA, Return

if TYPE_CHECKING:
    from ivope.ope.data.transitions import Transitions

GAMMA = DEFAULT_GAMMA


@dataclass(frozen=True)
class Case:
    """A log, the policies to evaluate on it, and their true values with the standard errors of those.

    Attributes:
        population: the true values from the task's start distribution, where `truth` is from the log's own starts.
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
    population: dict[str, float] = field(default_factory=dict)
    covered: dict[str, bool] = field(default_factory=dict)
    log_value: float | None = None

    @classmethod
    def of(
        cls,
        name: str,
        data: "Transitions",
        policies: Mapping[str, Callable],
        truths: Mapping[str, tuple[float, float]],
        returns: Return,
        **more: Any,
    ) -> "Case":
        """From each policy's value and standard error."""
        values, errors = ({policy: truths[policy][at] for policy in policies} for at in range(2))
        return cls(name, data, dict(policies), values, errors, returns.gamma, returns.horizon, **more)
