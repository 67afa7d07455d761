"""Pairwise SGD (Jebara and Rostykus 2017): minimise the sum over instruments m of (sum_i w_i z_im d_i)^2.

That loss is a sum over pairs of rows. A step takes every pair between two importance-sampled batches I and J, as
X_I' Z_I (Z_J' d_J), for the cost of their non-zeros. No matrix of features by features is ever formed.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import ClassVar

import numpy as np
import torch
from torch import Tensor

from ivope import progress
from ivope.iv.estimator import Estimator
from ivope.iv.fit import Fit
from ivope.iv.kernels import Blocks
from ivope.iv.pair_loss import PairLoss
from ivope.iv.prototypes import Design, SparseProblem, sparse_features
from ivope.iv.scaled import Scaled, floats
from ivope.iv.table import Table

# How far the target may move in the second half of the steps, in the problem's scale.
SETTLED = 0.05


@dataclass(frozen=True, kw_only=True)
class Pairwise(Estimator):
    """Steps with a control variate and momentum.

    Attributes:
        prototypes: the most prototypes at the finest resolution. Few rows, or many columns or outputs, get fewer.
        epochs: full gradients, each the control variate for the next `steps_per_epoch` steps.
        batch: rows on each side of a step's pairs.
        rate: the step, over the loss's greatest curvature. It is cut whenever the loss jumps.
        momentum_share: Nesterov's momentum.
    """

    name: ClassVar[str] = "pairwise"

    prototypes: int = 48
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
        loss = PairLoss(problem, generator)
        draw = loss.sampler(self.batch)
        rate = self.rate / loss.curvature()
        theta = velocity = torch.zeros_like(loss.scale)
        best, targets, run = theta, [], 0
        losses: list[float] = []
        for _ in progress.steps("pairwise steps", self.epochs * patience):
            value, full_gradient = loss.at(theta)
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
                change = loss.change(ahead - anchor, draw(), draw())
                velocity = momentum * velocity - rate * (full_gradient + change)
                theta = theta + velocity
        settled = np.ptp(targets[-max(8, len(targets) // 2) :]) < SETTLED and min(losses) < 0.5 * losses[0]
        return loss.table(best), tuple(losses), bool(settled)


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
