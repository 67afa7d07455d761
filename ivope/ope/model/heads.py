"""A step's mean signals and its chance of ending: regressions of several kinds, stacked on held-out rows."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from scipy.optimize import nnls
from torch import Tensor

from ivope.nn.ensemble import Rows
from ivope.numerics.chunks import floats
from ivope.numerics.sampling import spread_rows
from ivope.ope.model.regressors import Network, Polynomial, Regression, Trees, Widths
from ivope.ope.supervised.trees import INSTALLED

LEAST_ROWS = 60  # fewer only give a mean
CHECK_NUMBERS = 2**22  # rows x inputs, for each member
LEAST_WEIGHT = 0.03
EXACT = 1e-6  # of the variance: with so little left, nothing more is fitted
TREES_GAIN = 12  # trees are slow to ask, so they must cut the held-out loss by so many rows' worth
HEAVY_TAIL = 20  # a kurtosis


@dataclass(frozen=True, eq=False)
class Head:
    """offset + the sum of regression(inputs) @ weights, kept between `low` and `high`. Each has an entry per output."""

    offset: Tensor
    low: Tensor
    high: Tensor
    parts: tuple[tuple[Regression, Tensor], ...] = ()

    @classmethod
    def constant(cls, values: np.ndarray, device: torch.device) -> "Head":
        return cls(*torch.from_numpy(np.tile(values.astype(float), (3, 1))).to(device))

    def __call__(self, inputs: Tensor) -> Tensor:
        """`[members, n, inputs]` to float64 `[members * n, outputs]`."""
        total = self.offset.expand(inputs.shape[0] * inputs.shape[1], -1)
        for regression, weights in self.parts:
            total = total + regression(inputs).flatten(0, 1).double() @ weights
        return total.clamp(self.low, self.high) if self.parts else total


@dataclass(frozen=True, eq=False)
class _HeldOut:
    """As many held-out rows for each member: `index` is `[members, n]`, and `inputs` `[members, n, inputs]`.

    Rows that are repeated to fill a member have no `weight`.
    """

    index: np.ndarray
    inputs: Tensor
    weight: np.ndarray

    @classmethod
    def of(cls, rows: Rows) -> "_HeldOut | None":
        fold = rows.fold.cpu().numpy()
        owns = [np.flatnonzero(fold == member) for member in range(rows.members)]
        if min(map(len, owns)) < LEAST_ROWS / 12 or len(fold) < LEAST_ROWS:
            return None
        count = min(CHECK_NUMBERS // max(rows.inputs.shape[1], 64), max(map(len, owns)))
        index = np.stack([np.resize(own[spread_rows(len(own), count)], count) for own in owns])
        weight = rows.weight.double().cpu().numpy()[index] * (np.arange(count) < [[len(own)] for own in owns])
        return cls(index, rows.inputs[index.ravel()].unflatten(0, index.shape), weight)

    @torch.no_grad()
    def means(self, regression: Regression) -> np.ndarray:
        return regression(self.inputs).double().nan_to_num(0, 0, 0).cpu().numpy()


# From candidates' means `[n, k]`, targets and row weights, to the candidates' weights and the loss that they leave.
Stacker = Callable[[np.ndarray, np.ndarray, np.ndarray], tuple[np.ndarray, float]]


def fit_signals(rows: Rows, signals: np.ndarray, widths: Widths, steps: int, generator: torch.Generator) -> Head:
    """The means of `signals` `[n, signals]`. A constant one is exact."""
    device, weight = generator.device, rows.weight.double().cpu().numpy()
    if not len(signals):
        return Head.constant(np.zeros(signals.shape[1]), device)
    low, high, held = signals.min(0), signals.max(0), _HeldOut.of(rows)
    mean = np.where(high > low, np.average(signals, 0, weight), low)
    varying = np.flatnonzero(high > low)
    if held is None or not len(varying):
        return Head.constant(mean, device)

    scale = np.sqrt(np.average((signals - mean) ** 2, 0, weight))
    standard = (signals - mean)[:, varying] / scale[varying]
    # Where a heavy-tailed signal is large is learned far better with its tail cut. The stack scales it back.
    heavy = np.flatnonzero(np.mean(standard**4, 0) > HEAVY_TAIL)
    targets = np.column_stack([standard, *(_without_tail(standard[:, index]) for index in heavy)])
    owner = np.r_[np.arange(len(varying)), heavy]
    rows = replace(rows, targets=floats(targets, device))

    found: list[Regression] = [*Polynomial.fits(rows, widths)]
    means = [held.means(regression) for regression in found]
    errors = [np.square(own - targets[held.index]).mean((0, 1)) for own in means]
    network = None
    if not errors or np.min(errors, 0).max() > EXACT:
        found.append(network := Network.of_means(rows, widths, steps, generator))
        means.append(held.means(network))
    shared = np.zeros((len(found), len(owner), len(mean)))
    parts, offset = [], mean.copy()
    for index, signal in enumerate(varying):
        target, own = standard[:, index][held.index], owner == index
        columns = np.concatenate([candidate[..., own] for candidate in means], 2)
        output = int(np.flatnonzero(own)[-1])
        trees = Trees(network, output, []) if network and INSTALLED else None
        alone = replace(rows, targets=rows.targets[:, output, None])
        trees, columns, weights = _stacked(columns, target, held, alone, trees, "l2", _least_squares)
        offset[signal] += scale[signal] * np.average(target - columns @ weights, weights=held.weight)
        weights = weights * scale[signal]
        shared[:, own, signal] = weights[: len(found) * own.sum()].reshape(len(found), -1)
        if trees:
            parts.append((trees, weights[-1] * np.eye(len(mean))[[signal]]))
    used: list[tuple[Any, np.ndarray]] = [pair for pair in (*zip(found, shared, strict=True), *parts) if pair[1].any()]
    limits = np.stack([offset, low - (high - low) / 2, high + (high - low) / 2])
    level, least, most = torch.from_numpy(limits).to(device)
    return Head(level, least, most, tuple((own, torch.from_numpy(weights).to(device)) for own, weights in used))


def fit_chance(rows: Rows, ended: np.ndarray, widths: Widths, steps: int, generator: torch.Generator) -> Head:
    """The chance of an event, such as the end, which happened in the rows `ended`."""
    device, held = generator.device, _HeldOut.of(rows)
    rate = float(np.average(ended, weights=rows.weight.cpu().numpy())) if len(ended) else 0.0
    if held is None or ended.all() or not ended.any():
        return Head.constant(np.array([rate]), device)
    rate = min(max(rate, 1e-9), 1 - 1e-6)
    rows = replace(rows, targets=floats(ended[:, None], device))
    network = Network.of_chance(rows, widths, rate, steps, generator)

    def stacker(chances: np.ndarray, target: np.ndarray, weight: np.ndarray) -> tuple[np.ndarray, float]:
        # Bounded for the same reason as the network's own judge.
        likelihood = np.abs(1 - target[:, None] - (chances + rate) / 2)
        options = np.linspace([1, 0], [0, 1], 11) if chances.shape[1] == 2 else np.ones((1, 1))
        losses = -weight @ np.log(likelihood @ options.T + 1e-300) / weight.sum()
        return options[losses.argmin()], float(losses.min())

    target = 1.0 * ended[held.index]
    trees = Trees(network, 0, []) if INSTALLED else None
    trees, _, weights = _stacked(held.means(network), target, held, rows, trees, "binary", stacker)
    parts = [(own, share) for own, share in zip((network, trees), weights, strict=False) if own and share]
    zero = torch.zeros(1, dtype=torch.float64, device=device)
    return Head(zero, zero, zero + 1, tuple((own, zero[None] + float(share)) for own, share in parts))


def _stacked(
    columns: np.ndarray,
    target: np.ndarray,
    held: _HeldOut,
    rows: Rows,
    trees: Trees | None,
    objective: str,
    stacker: Stacker,
) -> tuple[Trees | None, np.ndarray, np.ndarray]:
    """Weights for the held-out means `columns` `[members, n, k]`, with trees as one more if they help one member."""

    def stack(columns: np.ndarray) -> tuple[np.ndarray, float]:
        count = len(columns)
        return stacker(columns.reshape(-1, columns.shape[2]), target[:count].ravel(), held.weight[:count].ravel())

    weights, loss = stack(columns)
    if trees and loss > EXACT and len(rows.inputs) >= 10 * LEAST_ROWS:
        trees, count = trees.grown(rows, objective, 1), target.shape[1]
        if stack(np.concatenate([columns[:1], held.means(trees)], 2))[1] < stack(columns[:1])[1] * (1 - 1 / count):
            trees = trees.grown(rows, objective, rows.members)
            wider = np.concatenate([columns, held.means(trees)], 2)
            shares, left = stack(wider)
            if left < loss * (1 - TREES_GAIN / target.size):
                return trees, wider, shares
    return None, columns, weights


def _least_squares(means: np.ndarray, target: np.ndarray, weight: np.ndarray) -> tuple[np.ndarray, float]:
    """Stacked regression (Breiman 1996): weights of at least zero, and an intercept. Small weights are dropped."""
    table = np.column_stack([means, target])
    table = (table - np.average(table, 0, weight)) * np.sqrt(weight / weight.sum())[:, None]
    triangle = np.asarray(np.linalg.qr(table, mode="r"))
    weights = nnls(triangle[:, :-1], triangle[:, -1], maxiter=1000)[0]
    weights, norm = nnls(triangle[:, :-1] * (weights > LEAST_WEIGHT), triangle[:, -1], maxiter=1000)
    return weights, norm**2


def _without_tail(values: np.ndarray) -> np.ndarray:
    """Cut at the median size of the departures that are not small, and standardised."""
    departure = values - np.median(values)
    limit = np.median(np.abs(departure)[np.abs(departure) > np.abs(departure).mean()])
    cut = departure.clip(-limit, limit)
    return (cut - cut.mean()) / cut.std()
