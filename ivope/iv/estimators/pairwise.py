"""Pairwise SGD (Jebara and Rostykus 2017): minimise the sum over instruments m of (sum_i w_i z_im d_i)^2.

That loss is a sum over pairs of rows. A step takes every pair between two importance-sampled batches I and J, as
X_I' Z_I (Z_J' d_J), for the cost of their non-zeros. No matrix of features by features is ever formed.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import ClassVar, Literal

import numpy as np
import torch
from torch import Tensor

from ivope.errors import InputError
from ivope.iv.estimator import Estimator
from ivope.iv.features.prototypes import Design, SparseProblem, sparse_features
from ivope.iv.fit import Fit
from ivope.iv.setups.setup import Setup
from ivope.iv.solvers.block_axes import block_loss
from ivope.iv.solvers.counts import Table
from ivope.iv.sparse.blocks import Blocks
from ivope.iv.sparse.descent import Epoch, Iterative, descend
from ivope.iv.sparse.pair_loss import PairLoss
from ivope.iv.sparse.pair_sampler import adagrad
from ivope.iv.sparse.sketch import Sketch, recency

# How far the target may move in the last third of the epochs, in the problem's scale.
SETTLED = 0.05
FEATURE_EPOCHS = 16
TABLE_EPOCHS = 300


@dataclass(frozen=True, kw_only=True)
class Pairwise(Iterative, Estimator):
    """Steps with Nesterov's momentum, and with each epoch's full gradient as a control variate.

    Attributes:
        sampler: `instrument` is the paper's, one pair a step with AdaGrad, and `uniform` is its baseline.
        rate: the step, over the loss's greatest curvature; or AdaGrad's, over a third of a typical coefficient.
        prototypes: the most at the finest resolution, where the features are not given.
    """

    name: ClassVar[str] = "pairwise"

    sampler: Literal["batches", "instrument", "uniform"] = "batches"
    rate: float = 0.7
    prototypes: int = 48

    def descent(self, loss: PairLoss, sketch: Callable[[], Sketch], generator: torch.Generator) -> Iterator[Epoch]:
        if self.sampler != "batches":
            return adagrad(loss, self.sampler, self.rate, generator)
        sample = sketch()

        def steps(epoch: Epoch, length: float) -> Tensor:
            rate, count = self.rate / sample.curvature, sample.count(length)
            move = mean = velocity = -rate * epoch.gradient
            batches = sample.batches(count)
            for run in range(2, count + 1):
                velocity = run / (run + 3) * velocity
                change = loss.change(move + velocity, next(batches), next(batches))
                velocity = velocity.sub_(change.add_(epoch.gradient), alpha=rate)
                move = move + velocity
                mean = mean.lerp(move, recency(run))
            return mean

        return descend(loss, steps)

    def _fit(self, setups: Sequence[Setup], generator: torch.Generator) -> list[Fit]:
        fits = []
        for scaled in (setup.scaled for setup in setups):
            features, instruments = sparse_features(scaled, self.prototypes, generator)
            problem = SparseProblem.of(scaled, features, instruments)
            table, losses, converged = self._solve(problem, self.epochs or FEATURE_EPOCHS, generator)
            fits.append(Fit(scaled.in_caller_units(partial(features.evaluate, table)), losses, None, converged))
        return fits

    def _fit_table(self, table: Table, generator: torch.Generator) -> Fit:
        problem = _indicators(table)
        solution, losses, converged = self._solve(problem, self.epochs or TABLE_EPOCHS, generator)
        values = (solution[0] + solution[1:]).flatten().cpu().numpy() * table.problem.scale
        return table.fit(values * (table.mass > 0), losses, converged)

    def _solve(
        self, problem: SparseProblem, epochs: int, generator: torch.Generator
    ) -> tuple[Tensor, tuple[float, ...], bool]:
        """Returns the table of coefficients, the loss at each epoch, and whether the target had settled."""
        if self.sampler != "batches":
            raise InputError(f"the {self.sampler} sampler is for ivope.regress; leave Pairwise's sampler out here")
        loss = block_loss(problem, generator, self.ridge or 0.0)
        targets = []

        def solved(epoch: Epoch, losses: list[float]) -> bool:
            targets.append(float((problem.target * loss.x_axes.lift(epoch.theta)).sum()))
            return epoch.loss <= 1e-14 * losses[0]

        last, losses = self.minimise(loss, partial(Sketch.of_all, loss, generator), generator, epochs, solved)
        settled = np.ptp(targets[-max(2, len(targets) // 3) :]) < SETTLED and losses[-1] < 0.5 * losses[0]
        return loss.x_axes.lift(last.theta), tuple(losses), bool(settled or solved(last, losses))


def _indicators(table: Table) -> SparseProblem:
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
    ones = torch.ones(len(own), 2)

    def blocks(cells: np.ndarray, coefficients: np.ndarray) -> Blocks:
        index = torch.from_numpy(np.column_stack([0 * cells, 1 + cells])).int()
        return Blocks(index, ones, ones[:, :1].contiguous(), torch.from_numpy(coefficients[:, None]).float())

    doubles = torch.from_numpy
    first = blocks(own, np.ones(len(own)))
    x = Design([first, blocks(reached, coefficients / shares)], doubles(np.ones((table.size + 1, 1, 1))))
    z = Design([first], doubles(np.r_[1, np.full(table.size, len(seen) ** 0.5)][:, None, None]))
    target = table.design(table.problem.target).mean(0) * (table.mass > 0)
    y = table.outcome[own] / table.problem.scale
    return SparseProblem(
        x, z, doubles(y), doubles(shares / len(seen)), doubles(np.r_[target.sum(), target][:, None, None])
    )
