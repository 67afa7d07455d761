"""Intervals for one effect: from its standard error, or from a test that weak instruments do not distort."""

import math
from dataclasses import dataclass

import numpy as np
import scipy.special


@dataclass(frozen=True)
class Effect:
    """An estimate with its 95% interval. A bound may be infinite, or NaN where it is not known."""

    value: float
    low: float
    high: float
    std_error: float


def critical_value(level: float, freedom: float | None) -> float:
    """Student's, or with no degrees of freedom the normal one."""
    share = (1 + level) / 2
    return float(scipy.special.ndtri(share) if freedom is None else scipy.special.stdtrit(freedom, share))


@dataclass(frozen=True, eq=False)
class AndersonRubin:
    """The effects b that leave y - b x unrelated to the instruments (Anderson and Rubin 1949).

    With r = (centre - b, 1), b is kept if r' explained r / r' noise r is below a quantile of chi-squared / `freedom`.

    Attributes:
        explained: `[2, 2]`, the mean product of an instrument's moments with x and with the residual at `centre`.
        noise: what chance alone would give.
        robust: whether `noise` allows for clusters and uneven variance.
    """

    centre: float
    explained: np.ndarray
    noise: np.ndarray
    freedom: float
    robust: bool

    def set(self, level: float = 0.95) -> dict[str, float]:
        """`low` and `high`, NaN if it is empty. A set of two rays lacks what is between `gap_low` and `gap_high`."""
        form = self.explained - scipy.special.chdtri(self.freedom, 1 - level) / self.freedom * self.noise
        square, half, constant = float(form[0, 0]), float(form[0, 1]), float(form[1, 1])
        everything = {"low": -math.inf, "high": math.inf}
        if not square or (discriminant := half**2 - square * constant) < 0:
            return {"low": math.nan, "high": math.nan} if square > 0 else everything
        low, high = sorted(self.centre + (half + sign * discriminant**0.5) / square for sign in (-1, 1))
        return {"low": low, "high": high} if square > 0 else everything | {"gap_low": low, "gap_high": high}
