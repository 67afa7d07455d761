"""What a solver of a regression returns, and the words for what can be wrong with it."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np

from ivope.regression.linear.totals import Totals

WEAK_F = 10.0
AVERAGED_ROWS = 300


@dataclass(frozen=True, eq=False)
class Linear:
    """`covariance` and `errors` have the intercept last. NaN marks what is not known."""

    coef: np.ndarray
    intercept: float
    errors: np.ndarray | None = None
    covariance: np.ndarray | None = None

    @classmethod
    def of(cls, totals: Totals, standardised: np.ndarray) -> "Linear":
        coef, layout = standardised * totals.x.scale.numpy(), totals.layout
        return cls(coef, totals.y_mean + layout.y_shift - float((totals.x.mean.numpy() + layout.shift) @ coef))

    def __call__(self, matrix: Any) -> np.ndarray:
        return np.asarray(matrix @ self.coef + self.intercept)


@dataclass(frozen=True, eq=False)
class Answer:
    """`function` maps rows of x beside covariates to predictions. `identified` is None where it was not tested."""

    function: Any
    flags: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    diagnostics: dict[str, float] = field(default_factory=dict)
    curve: list[float] = field(default_factory=list)
    converged: bool = True
    identified: bool | None = None


def mean_curve(function: Any, matrix: np.ndarray, column: int, grid: np.ndarray) -> np.ndarray:
    """The mean prediction over some of the rows, with one column set to each value of `grid`."""
    rows = np.tile(matrix[:: -(-len(matrix) // AVERAGED_ROWS)].astype(float), (len(grid), 1, 1))
    rows[..., column] = grid[:, None]
    return np.asarray(function(rows.reshape(-1, matrix.shape[1]))).reshape(len(grid), -1).mean(1)


def counting_faults(totals: Totals) -> list[str]:
    """Why the counts of columns alone show that a linear model is not identified."""
    faults = []
    if totals.instruments < totals.treatments:
        faults.append(
            f"not identified: {totals.treatments:,} treatments have only {totals.instruments:,} instruments, so only "
            "the ridge makes the coefficients unique. Add instruments, or merge treatments."
        )
    if constant := totals.layout.x.width - totals.treatments:
        faults.append(f"not identified: {constant:,} columns of x never vary, and get coefficient 0. Remove them.")
    return faults


def weakness(f: float, least: float = WEAK_F) -> list[str]:
    text = (
        f"weak instruments: the first-stage F is {f:.3g}, below {least:g}, so the fit leans towards plain regression "
        "and any intervals are too narrow. Use stronger or fewer instruments, or more rows."
    )
    return [text] if f < least else []
