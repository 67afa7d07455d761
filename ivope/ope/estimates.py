"""The rows of a result."""

import dataclasses
import math
from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True)
class Estimate:
    """One estimator's answer for one policy. docs/results.md describes the fields."""

    policy: str
    estimator: str
    value: float | None
    low: float | None = None
    high: float | None = None
    truth: float | None = None
    seconds: float = 0.0
    status: str = "ok"
    flags: list[str] = field(default_factory=list)
    raw_value: float | None = None
    interval: str | None = None
    chosen: str | None = None
    why: str | None = None
    diagnostics: dict[str, Any] = field(default_factory=dict)
    curve: list[float] = field(default_factory=list)
    outcome: str | None = None
    segment: str | None = None

    def to_dict(self) -> dict[str, Any]:
        fields = dataclasses.asdict(self)
        return {key: value for key, value in fields.items() if value is not None or key not in ("outcome", "segment")}

    @property
    def rank_key(self) -> tuple[int, float, float]:
        """Best first. An unreliable row counts for its `low`, and comes last if it has none."""
        if self.value is None:
            return 2, 0.0, 0.0
        if self.status == "ok":
            return 0, -self.value, -math.inf
        return (1, -self.value, 0.0) if self.low is None else (0, -self.low, -self.value)


@dataclass(frozen=True)
class Difference:
    """A policy's value less that of `other`, or less the log's own return if `other` is None.

    `standard_error` is the part of the interval that scales with the confidence level: `low` is `value`, less 1.96
    standard errors, less a fixed allowance for what the log does not show.
    """

    policy: str
    other: str | None
    value: float
    low: float | None
    high: float | None
    standard_error: float | None = None

    def reversed(self) -> "Difference":
        assert self.other is not None
        low, high = (None if end is None else -end for end in (self.high, self.low))
        return Difference(self.other, self.policy, -self.value, low, high, self.standard_error)
