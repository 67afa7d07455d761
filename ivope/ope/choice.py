"""Choosing among policies: how each stands to the winner, the gate, and what more logging would settle."""

import math
from dataclasses import dataclass
from statistics import NormalDist
from typing import Literal

from ivope.ope.estimates import Difference, Estimate

LEVEL = 0.95
# Advice on logging aims to settle a question four times in five.
POWER = 0.8
FEWEST_EPISODES = 30

Standing = Literal["worse", "no worse", "unknown"]
Bounded = tuple[float | None, float | None, float | None]  # a value, its low end and its high end

_quantile = NormalDist().inv_cdf


def critical_value(comparisons: int = 1) -> float:
    """Standard errors for this many lower bounds to hold all at once (Bonferroni), and no fewer than an interval's."""
    return _quantile(1 - (1 - LEVEL) / max(comparisons, 2))


def standing(winner: Estimate, row: Estimate, gap: Difference | None) -> Standing:
    """How `row` compares with the winner, given the winner's lead over it."""
    if gap is None or gap.low is None:
        return "unknown"
    if gap.low > 0:
        return "worse"
    return "no worse" if winner.status == row.status == "ok" else "unknown"


@dataclass(frozen=True)
class Lead:
    """A candidate's value less the baseline's.

    Attributes:
        low, high: bounds that allow for the number of candidates. All the `low`s hold at once, as do the `high`s.
        percent: the lead as a share of the baseline's size, or None if the baseline may be 0.
        passes: whether the candidate is `ok`, and `low` is above the margin.
        more_data: for an `ok` candidate that leads by over the margin and does not pass, how many times as long the
            log would have to be, if the lead is as estimated. None if more of the same rows would not do.
    """

    policy: str
    value: float
    low: float | None = None
    high: float | None = None
    percent: float | None = None
    passes: bool = False
    more_data: float | None = None

    @classmethod
    def of(cls, row: Estimate, gain: Difference, base: Bounded | None, candidates: int, margin: float) -> "Lead":
        percent = _percent(gain.value, *base) if base else None
        if gain.low is None or gain.high is None:
            return cls(row.policy, gain.value, percent=percent)
        one, many = critical_value(), critical_value(candidates)
        # Where the interval's parts are not known, all of it is taken to scale.
        error = (gain.value - gain.low) / one if gain.standard_error is None else gain.standard_error
        low, high = gain.low - (many - one) * error, gain.high + (many - one) * error
        sound = row.status == "ok"
        passes = sound and low > margin
        # What the lead has to spare, after the part of its interval that more rows do not shrink.
        room = min(gain.low + one * error, gain.value) - margin
        more_data = ((many + _quantile(POWER)) * error / room) ** 2 if sound and not passes and room > 0 else None
        return cls(row.policy, gain.value, low, high, percent, passes, more_data)


def _percent(lead: float, base: float | None, low: float | None, high: float | None) -> float | None:
    if not base or (low is not None and high is not None and low <= 0 <= high):
        return None
    return 100 * lead / abs(base)


def episodes_to_tell(gap: float, deviation: float) -> int:
    """Episodes of each of two policies that would show a `gap` between them, if returns have this deviation."""
    return max(FEWEST_EPISODES, math.ceil(2 * ((critical_value() + _quantile(POWER)) * deviation / gap) ** 2))
