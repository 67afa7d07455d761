"""Pairwise SGD (Jebara and Rostykus 2017): minimise the sum over instruments m of (sum_i w_i z_im d_i)^2.

That loss is a sum over pairs of rows. A step takes every pair between two importance-sampled batches I and J, as
X_I' Z_I (Z_J' d_J), for the cost of their non-zeros. No matrix of features by features is ever formed.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import ClassVar, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ivope import progress
from ivope.iv.estimator import Estimator
from ivope.iv.fit import Fit
from ivope.iv.kernels import Blocks
from ivope.iv.prototypes import Design, SparseProblem, sparse_features
from ivope.iv.scaled import Scaled, floats, row_sampler
from ivope.iv.table import Table

PROBES = 8
# How far the target may move in the last quarter of the steps, in the problem's scale.
SETTLED = 0.05
# Outputs share most of their features. Their differences get columns of this relative size.
DIFFERENCE_SCALE = 0.5


@dataclass(frozen=True, kw_only=True)
class Pairwise(Estimator):
    """Attributes:
    prototypes: the most prototypes at the finest resolution. Few rows, or many columns or outputs, get fewer.
    epochs: full gradients, each the control variate for the next `steps_per_epoch` steps.
    batch: rows on each side of a step's pairs.
    rate: the step, over the loss's greatest curvature. It is cut whenever the loss jumps.
    momentum_share: Nesterov's momentum.
    """

    name: ClassVar[str] = "pairwise"

    prototypes: int = 64
    epochs: int = 40
    steps_per_epoch: int = 15
    batch: int = 4096
    rate: float = 0.5
    momentum_share: float = 0.97

    def _fit_scaled(self, problems: Sequence[Scaled], generator: torch.Generator, seed: int) -> list[Fit]:
        fits = []
        for scaled in problems:
            features, instruments = sparse_features(scaled, self.prototypes, generator)
            table, losses, converged = self._descend(SparseProblem.of(scaled, features, instruments), generator)
            fits.append(Fit(scaled.in_caller_units(partial(features.evaluate, table)), losses, None, converged))
        return fits

    def _fit_table(self, table: Table, generator: torch.Generator) -> Fit:
        solution, losses, converged = self._descend(_indicators(table, generator.device), generator, patience=25)
        values = (solution[0] + solution[1:]).flatten().cpu().numpy() * table.problem.scale
        return table.fit(values * (table.mass > 0), losses, converged)

    def _descend(
        self, problem: SparseProblem, generator: torch.Generator, patience: int = 1
    ) -> tuple[Tensor, tuple[float, ...], bool]:
        """Returns the table of coefficients, the loss at each epoch, and whether the target had settled."""
        loss = _Loss(problem, generator)
        draw = loss.sampler(self.batch, generator)
        rate = self.rate / loss.curvature(generator)
        theta = velocity = torch.zeros_like(loss.scale)
        best, targets, run = theta, [], 0
        losses: list[float] = []
        for _ in progress.steps("pairwise steps", self.epochs * patience):
            value, full_gradient = loss.gradient(theta, loss.every, loss.every, problem.y)
            if losses and not value < 2 * min(losses):
                theta, velocity, rate, run = best, 0 * velocity, rate / 2, 0
                continue
            if losses and value > losses[-1]:
                velocity, run = 0 * velocity, 0
            if value <= min(losses, default=value):
                best = theta
            losses.append(value)
            targets.append(float((problem.target * loss.table(best)).sum()))
            if value <= 1e-14 * losses[0]:
                return loss.table(best), tuple(losses), True
            anchor = theta
            for _ in range(self.steps_per_epoch):
                run += 1
                momentum = min(run / (run + 3), self.momentum_share ** (1 / patience))
                ahead = theta + momentum * velocity
                _, change = loss.gradient(ahead - anchor, draw(), draw())
                velocity = momentum * velocity - rate * (full_gradient + change)
                theta = theta + velocity
        settled = np.ptp(targets[-max(8, len(targets) // 4) :]) < SETTLED and min(losses) < 0.5 * losses[0]
        return loss.table(best), tuple(losses), bool(settled)


class _Rows(NamedTuple):
    """Row numbers, with weights that make a sum over them unbiased for the weighted sum over all rows."""

    rows: Tensor
    weight: Tensor


class _Loss:
    """The loss in well-scaled coordinates: white within each cell, shared across outputs, and columns of Z'X alike."""

    def __init__(self, problem: SparseProblem, generator: torch.Generator) -> None:
        self.problem = problem
        self.every = _Rows(torch.arange(len(problem.y), device=problem.y.device), problem.weight)
        self.scale = torch.ones_like(_lowered(problem.x, problem.x.zeros()))
        # Norms of the columns of Z'X, and of each row's features, from products with random vectors.
        moments = torch.ones_like(_lowered(problem.z, problem.z.zeros()))
        columns, self.sizes = 0 * self.scale, 0 * problem.y
        for _ in range(PROBES):
            probe = problem.z.times(self.every.rows, _lifted(problem.z, _noise(moments, generator)))
            columns += _lowered(problem.x, problem.x.transposed_times(self.every.rows, problem.weight * probe)) ** 2
            self.sizes += probe**2
        columns /= PROBES
        self.scale = (columns + 1e-3 * columns.mean()).rsqrt() * (columns > 0)
        treatments = sum(
            problem.x.times(self.every.rows, self.table(_noise(self.scale, generator))) ** 2 for _ in range(PROBES)
        )
        self.sizes = (self.sizes * treatments).sqrt()

    def table(self, theta: Tensor) -> Tensor:
        return _lifted(self.problem.x, theta * self.scale)

    def gradient(self, theta: Tensor, left: _Rows, right: _Rows, y: Tensor | float = 0.0) -> tuple[float, Tensor]:
        """The loss on `right`, and half its gradient from the pairs between `left` and `right`."""
        x, z = self.problem.x, self.problem.z
        excess = x.times(right.rows, self.table(theta)) - y
        moments = _lowered(z, z.transposed_times(right.rows, right.weight * excess))
        pull = left.weight * z.times(left.rows, _lifted(z, moments))
        value = float(moments.square().sum()) if isinstance(y, Tensor) else 0.0
        return value, self.scale * _lowered(x, x.transposed_times(left.rows, pull))

    def curvature(self, generator: torch.Generator) -> float:
        """The top eigenvalue, by power iteration."""
        vector = _noise(self.scale, generator)
        for _ in range(8):
            _, vector = self.gradient(vector / vector.norm(), self.every, self.every)
        return float(vector.norm())

    def sampler(self, size: int, generator: torch.Generator) -> Callable[[], _Rows]:
        """Batches drawn in proportion to w |z| |x|, or all the rows if they are no more than a batch."""
        if len(self.sizes) <= size:
            return lambda: self.every
        chance = self.sizes + 0.1 * (self.sizes * self.every.weight).sum()
        chance /= (chance * self.every.weight).sum()
        pool = row_sampler(chance * self.every.weight, generator)(128 * size).view(128, size).sort().values
        batches = [_Rows(rows, 1 / (size * chance[rows])) for rows in pool]
        order = np.random.default_rng(generator.initial_seed())
        return lambda: batches[order.integers(len(batches))]


def _noise(like: Tensor, generator: torch.Generator) -> Tensor:
    return torch.randn(like.shape, generator=generator, device=like.device, dtype=like.dtype)


def _lifted(design: Design, theta: Tensor) -> Tensor:
    """`[cells, 1 + outputs, p]`, a shared block and then differences, as a table on local coordinates."""
    return (theta[:, :1] + DIFFERENCE_SCALE * theta[:, 1:]) @ design.whitening.mT


def _lowered(design: Design, table: Tensor) -> Tensor:
    """The transpose of `_lifted`."""
    white = table @ design.whitening
    return torch.cat([white.sum(1, keepdim=True), DIFFERENCE_SCALE * white], 1)


def _indicators(table: Table, device: torch.device) -> SparseProblem:
    """A finite problem, with a row for each non-zero of its mean stencils. Rows that are alike are thus merged.

    Cell 0 is a constant on the cells that the instrument shows, and cell 1 + c is the indicator of the table's cell c.
    Each instrument's moment is the mean residual of its cell.
    """
    seen = np.flatnonzero(table.mass)
    others = table.others.tocoo()
    keep = table.mass[others.col] > 0
    own, reached = np.r_[seen, others.row[keep]], np.r_[seen, others.col[keep]]
    coefficients = np.r_[np.zeros(len(seen)), others.data[keep]]
    # A cell's rows share its weight: by the size of their coefficients, and a little for the row with none.
    sizes = np.abs(coefficients) + 0.01
    shares = sizes / np.bincount(own, sizes)[own]
    ones = torch.ones(len(own), 2, device=device)

    def blocks(cells: np.ndarray, coefficients: np.ndarray) -> Blocks:
        index = torch.from_numpy(np.column_stack([0 * cells, 1 + cells])).int().to(device)
        return Blocks(index, ones, ones[:, :1].contiguous(), floats(coefficients[:, None], device))

    def doubles(values: np.ndarray) -> Tensor:
        return torch.from_numpy(values).to(device)

    first = blocks(own, np.ones(len(own)))
    x = Design([first, blocks(reached, coefficients / shares)], doubles(np.ones((table.size + 1, 1, 1))))
    z = Design([first], doubles(np.r_[1, np.full(table.size, len(seen) ** 0.5)][:, None, None]))
    target = table.design(table.problem.target).mean(0) * (table.mass > 0)
    y = table.outcome[own] / table.problem.scale
    return SparseProblem(
        x, z, doubles(y), doubles(shares / len(seen)), doubles(np.r_[target.sum(), target][:, None, None])
    )
