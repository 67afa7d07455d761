"""What a solver of a regression returns."""

import math
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from ivope.numerics.sampling import spread_rows
from ivope.regression.intervals import AndersonRubin, Effect, critical_value

WEAK_F = 10.0
CURVE_PREDICTIONS = 50_000


@dataclass(frozen=True, eq=False)
class Linear:
    """`covariance` and `errors` have the intercept last. NaN marks what is not known.

    Attributes:
        freedom: the degrees of freedom of the intervals, if they are Student's.
        anderson_rubin: given where it is a single treatment's interval, as the instruments are weak.
        caution: if given, that set only widens the usual interval, and may err this many times less often.
        bend: in a partially linear model, what the covariates add beyond a line.
    """

    coef: np.ndarray
    intercept: float
    errors: np.ndarray | None = None
    covariance: np.ndarray | None = None
    freedom: float | None = None
    anderson_rubin: AndersonRubin | None = None
    caution: float | None = None
    bend: Any = None

    def __call__(self, matrix: Any) -> np.ndarray:
        return np.asarray(matrix @ self.coef + self.intercept + (self.bend(matrix) if self.bend else 0))

    def table(self, level: float = 0.95) -> dict[str, np.ndarray]:
        """The fields of `Effect`, for each coefficient and then the intercept."""
        value = np.r_[self.coef, self.intercept]
        errors = np.full(len(value), np.nan) if self.errors is None else self.errors
        reach = critical_value(level, self.freedom) * errors
        low, high = value - reach, value + reach
        if self.anderson_rubin and self.caution:
            wider = self.anderson_rubin.set(1 - (1 - level) / self.caution)
            low[0], high[0] = np.fmin(low[0], wider["low"]), np.fmax(high[0], wider["high"])
        elif self.anderson_rubin and not math.isnan((kept := self.anderson_rubin.set(level))["low"]):
            low[0], high[0] = kept["low"], kept["high"]
        return {"value": value, "std_error": errors, "low": low, "high": high}

    @property
    def effect(self) -> Effect:
        """Of the first column."""
        return Effect(**{name: float(column[0]) for name, column in self.table().items()})


@dataclass(frozen=True, eq=False)
class Answer:
    """`function` maps rows of x beside covariates to predictions. `identified` is None where it was not tested.

    Attributes:
        effect: a single treatment's average effect, where `function` does not give it.
        line: beside a curve, the slope of a straight fit.
        band: points of that curve, each with `x`, `value`, `low`, `high`, and the straight fit's `line`.
    """

    function: Any
    flags: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    diagnostics: dict[str, Any] = field(default_factory=dict)
    curve: list[float] = field(default_factory=list)
    converged: bool = True
    identified: bool | None = None
    effect: Effect | None = None
    line: Effect | None = None
    band: list[dict[str, float]] = field(default_factory=list)


def mean_curve(function: Any, matrix: np.ndarray, column: int, grid: np.ndarray) -> np.ndarray:
    """The mean prediction with one column set to each value of `grid`. All rows set its level, and some its shape."""

    def means(rows: np.ndarray, values: np.ndarray) -> np.ndarray:
        rows = np.tile(rows.astype(float), (len(values), 1, 1))
        rows[..., column] = values[:, None]
        return np.asarray(function(rows.reshape(-1, matrix.shape[1]))).reshape(len(values), -1).mean(1)

    shape, middle = means(matrix[spread_rows(len(matrix), CURVE_PREDICTIONS // len(grid))], grid), len(grid) // 2
    return np.asarray(shape - shape[middle] + means(matrix, grid[middle : middle + 1]))


def weakness(f: float, least: float = WEAK_F) -> list[str]:
    text = (
        f"weak instruments: the first-stage F is {f:.3g}, below {least:g}, so the fit leans towards plain regression "
        "and standard errors mislead. Use stronger or fewer instruments, or more rows."
    )
    return [text] if f < least else []
