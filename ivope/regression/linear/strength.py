"""How strongly the instruments move the treatments, and what follows from that."""

import math
from dataclasses import dataclass

import scipy.special

from ivope.regression.answer import weakness
from ivope.regression.linear.totals import Totals

# The model is identified if a first stage of too low a rank is rejected at this level.
RANK_LEVEL = 0.01
# The bias of two-stage least squares that is put up with, in standard errors, however strong the confounding.
MOST_BIAS = 0.25


@dataclass(frozen=True, eq=False)
class Strength:
    """Of the weakest mix of treatments.

    Attributes:
        instruments: how many are excluded and independent.
        f: Cragg and Donald's.
        statistic: Anderson's, for the test of rank.
        effective_f: allows for uneven variance and for clusters.
    """

    totals: Totals
    instruments: int
    f: float
    statistic: float
    effective_f: float | None = None

    @property
    def rank_p(self) -> float:
        return float(scipy.special.chdtrc(max(self.instruments - self.totals.treatments + 1, 1), self.statistic))

    @property
    def least_f(self) -> float:
        return min(self.f, math.inf if self.effective_f is None else self.effective_f)

    @property
    def pooled_f(self) -> float:
        """The F of one instrument that is worth them all, to an estimator that many instruments do not bias."""
        f = self.least_f
        return max(f, self.instruments * max(f - 1, 0) ** 2 / (f + 1))

    @property
    def many(self) -> bool:
        """Whether two-stage least squares could be biased, by Nagar's (1959) approximation."""
        spare = self.instruments - self.totals.treatments - 1
        return spare > MOST_BIAS * math.sqrt(self.instruments * max(self.least_f, 0))

    def diagnostics(self) -> dict[str, float]:
        effective = {} if self.effective_f is None else {"effective_f": self.effective_f}
        return {"first_stage_f": self.f, "rank_p": self.rank_p, **effective}

    def faults(self) -> list[str]:
        """Why the model is not identified."""
        fault = (
            "not identified: the instruments move some treatment, or some mix of treatments, no more than chance "
            f"would (p = {self.rank_p:.2g}). Each treatment needs an instrument of its own."
        )
        counted = self.totals.instruments >= self.totals.treatments
        return self.totals.counting_faults() + [fault] * (counted and self.rank_p > RANK_LEVEL)

    def weakness(self, pooled: bool = False) -> list[str]:
        return weakness(self.pooled_f if pooled else self.least_f)
