"""The average effect of a fitted curve, with an interval, and the curve's band.

A learned curve is regularised, and so leans towards plain regression. An unpenalised sieve fit to its residuals takes
that lean out, and its covariance gives the intervals.
"""

import math
from collections.abc import Callable
from dataclasses import replace

import numpy as np

from ivope.errors import InputError
from ivope.numerics.sampling import spread_rows
from ivope.regression.answer import Answer, Linear, mean_curve
from ivope.regression.data.encoding import dense
from ivope.regression.data.inputs import Inputs
from ivope.regression.intervals import Effect, critical_value
from ivope.regression.linear.solvers import Line
from ivope.regression.nonlinear import terms as t
from ivope.regression.nonlinear.partially_linear import MOST_COLUMNS, covariates_of, width
from ivope.regression.nonlinear.sieve import FirstStage, Sieve

MOST_ROWS = 200_000
BAND_ROWS = 5000
BAND_SHARES = np.arange(1, 20) / 20
TAIL_SHARES = 0, 0.002, 0.01, 0.025, 0.975, 0.99, 0.998, 1
# A slope is taken over this many standard deviations to each side.
STEP = 0.1
MOST_VARYING = 12


def with_effect(
    inputs: Inputs,
    answer: Answer,
    correction: str,
    first: FirstStage | None = None,
    varying: list[t.Factor] | None = None,
) -> Answer:
    """For a single treatment. By default the effect may differ with every covariate, if they are few."""
    if inputs.layout.x.width != 1:
        return answer
    if len(inputs.y) > MOST_ROWS or not inputs.weight.all():
        rows = np.flatnonzero(inputs.weight)
        inputs, first = inputs.where(rows[spread_rows(len(rows), MOST_ROWS)]), None
    residual = inputs.y - answer.function(inputs.beside_covariates(inputs.x))
    slopes, shares = _slopes(inputs, answer.function), inputs.weight / inputs.weight.sum()
    mean = float(shares @ slopes)
    if not np.isfinite(residual).all():
        return replace(answer, effect=Effect(mean, math.nan, math.nan, math.nan))
    straight = _line(inputs, inputs.y, correction)
    answer = replace(answer, line=straight.effect)
    if width(inputs) > MOST_COLUMNS:
        line = _line(inputs, residual, correction)
        return replace(answer, effect=_effect(line, np.ones(1), slopes, shares))
    if varying is None:
        w = covariates_of(inputs)
        varying = [t.standard(w, column, t.CLIPPED) for column in range(w.shape[1] * (w.shape[1] <= MOST_VARYING))]
    sieve = Sieve.of(inputs, first or FirstStage.of(inputs), residual, varying, correction)
    term_slopes = _slopes(inputs, lambda matrix: t.evaluated(sieve.terms, dense(matrix)))
    gradient = shares @ term_slopes
    # The correction's own slopes differ among rows too, and only their mean is left to `_effect`.
    slopes = slopes + (term_slopes - gradient) @ sieve.line.coef[: len(gradient)]
    effect = _effect(sieve.line, gradient, slopes, shares)
    return replace(answer, effect=effect, band=_band(inputs, answer.function, sieve, straight))


def _line(inputs: Inputs, y: np.ndarray, correction: str) -> Linear:
    """The straight fit of `y`, without covariates if they are too many for it. NaN if the instruments are too."""
    whole = inputs.having(y=y)
    for own in (whole, whole.having(covariates=None)):
        try:
            line: Linear = Line.of(own, correction).solve()[1].function
        except InputError:
            continue
        return line
    return Linear(np.full(1, math.nan), math.nan)


def _slopes(inputs: Inputs, function: Callable[..., np.ndarray]) -> np.ndarray:
    """At each row, within the treatment's range. For a treatment of two values that is the change between them."""
    x = dense(inputs.x).astype(float)
    distinct = np.unique(x)
    step = max(STEP * x.std(), float(np.median(np.diff(distinct))))
    low, high = ((x + move).clip(distinct[0], distinct[-1]) for move in (-step, step))
    change = function(inputs.beside_covariates(high)) - function(inputs.beside_covariates(low))
    return np.asarray((change.T / (high - low)[:, 0]).T)


def _effect(line: Linear, gradient: np.ndarray, slopes: np.ndarray, shares: np.ndarray) -> Effect:
    """The mean of `slopes`, plus `gradient` times the first coefficients of the correction `line`."""
    mean, count = float(shares @ slopes), len(gradient)
    value = mean + float(np.nan_to_num(gradient @ line.coef[:count]))
    if count == 1 or line.covariance is None:
        variance = (gradient[0] * line.effect.std_error) ** 2 if count == 1 else math.nan
    else:
        variance = gradient @ line.covariance[:count, :count] @ gradient
    error = math.sqrt(max(variance, 0) + np.square(shares * (slopes - mean)).sum())
    if line.anderson_rubin:
        low, high = (mean + float(gradient[0]) * end for end in (line.effect.low, line.effect.high))
        return Effect(value, low, high, error)
    reach = critical_value(0.95, line.freedom) * error
    return Effect(value, value - reach, value + reach, error)


def _band(
    inputs: Inputs, function: Callable[..., np.ndarray], sieve: Sieve, straight: Linear
) -> list[dict[str, float]]:
    """Each point spans the fit's own curve and two 95% intervals: of that curve as corrected, and of the sieve's own.

    The first holds where the fit's error is smooth, and the second where the truth is.
    """
    matrix, weight = dense(inputs.beside_covariates(inputs.x)).astype(float), inputs.weight
    shown = np.unique(np.quantile(matrix[:, 0], BAND_SHARES, method="nearest"))
    grid = np.union1d(shown, np.quantile(matrix[:, 0], TAIL_SHARES, method="nearest"))
    shown = np.isin(grid, shown) if len(shown) > 1 else np.ones(len(grid), bool)
    some = matrix[spread_rows(len(matrix), BAND_ROWS)]
    if np.ptp(weight):
        some = matrix[np.searchsorted(np.cumsum(weight), np.arange(0.5, BAND_ROWS) * weight.sum() / BAND_ROWS)]
    curve = mean_curve(function, some, 0, grid)
    smooth = sieve.refit(sieve.inputs.y + np.interp(matrix[:, 0], grid, curve))
    grid, curve = grid[shown], curve[shown]

    others = np.average(sieve.inputs.beside_covariates(sieve.inputs.x), 0, weight)[len(sieve.terms) :]
    terms = [t.evaluated(sieve.terms, np.c_[np.full(len(some), x), some[:, 1:]]).mean(0) for x in grid]
    gradients, ends = np.array([np.r_[own, others, 1] for own in terms]), [curve]
    for start, line in (curve, sieve.line), (0, smooth):
        variance = math.nan if line.covariance is None else (gradients @ line.covariance * gradients).sum(1).clip(0)
        reach = critical_value(0.95, line.freedom) * np.sqrt(variance)
        ends += [start + gradients @ np.r_[line.coef, line.intercept] + sign * reach for sign in (-1, 1)]
    means = np.average(matrix, 0, weight)[: len(straight.coef)]
    on_line = straight.intercept + means @ straight.coef + (grid - means[0]) * straight.coef[0]
    points = np.column_stack([grid, curve, np.min(ends, 0), np.max(ends, 0), on_line]).tolist()
    return [dict(zip(("x", "value", "low", "high", "line"), point, strict=True)) for point in points]
