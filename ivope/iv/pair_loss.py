"""The pairwise loss on a sparse problem: its gradients, its sampler, and coordinates that condition it well."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ivope.iv.prototypes import COARSE_COLUMNS, Design, SparseProblem
from ivope.iv.scaled import row_sampler

PROBES = 8
PROBE_ROWS = 50_000
# Outputs share most of their features. Their differences get columns of this relative size.
DIFFERENCE_SCALE = 0.5
# The smoothest columns are the slowest to converge, so they are whitened together and given this size.
COARSE_SCALE = 2.0


class Rows(NamedTuple):
    """Row numbers, with weights that make a sum over them unbiased for the weighted sum over all rows."""

    rows: Tensor
    weight: Tensor


class PairLoss:
    """|Z'W (y - X theta)|^2, for theta `[cells, 1 + outputs, p]`: a block that outputs share, then their differences.

    Features are white within each cell, and each column of Z'X has about unit norm.
    """

    def __init__(self, problem: SparseProblem, generator: torch.Generator) -> None:
        self.problem, self.generator = problem, generator
        self.every = self.some = Rows(torch.arange(len(problem.y), device=problem.y.device), problem.weight)
        if len(problem.y) > PROBE_ROWS:
            drawn = row_sampler(problem.weight, generator)(PROBE_ROWS).sort().values
            self.some = Rows(drawn, problem.weight.new_full((PROBE_ROWS,), 1 / PROBE_ROWS))

        squares = torch.stack([self._pulled(self._noise(problem.z), self.some) ** 2 for _ in range(PROBES)]).mean(0)
        self.scale = (squares + 1e-3 * squares.mean()).rsqrt() * (squares > 0)
        width = self.scale.shape[2]
        self.coarse_cells = min(problem.coarse_cells, COARSE_COLUMNS // width)
        self.mixing = torch.eye(self.coarse_cells * width, dtype=squares.dtype, device=squares.device)
        if self.coarse_cells:
            self._whiten_coarse_columns()

    def _whiten_coarse_columns(self) -> None:
        columns = []
        for unit in self.mixing:
            theta = torch.zeros_like(self.scale)
            theta[: self.coarse_cells, 0] = unit.view(self.coarse_cells, -1)
            columns.append(self._moments(theta, self.some).flatten())
        design = torch.stack(columns)
        curvature, axes = torch.linalg.eigh(design @ design.T)
        self.mixing = COARSE_SCALE * axes * (curvature.clamp(min=0) + 1e-4).rsqrt()

    def _mixed(self, theta: Tensor, mixing: Tensor) -> Tensor:
        coarse, theta = theta[: self.coarse_cells, 0], theta.clone()
        theta[: self.coarse_cells, 0] = (mixing @ coarse.flatten()).view_as(coarse)
        return theta

    def table(self, theta: Tensor) -> Tensor:
        """The coefficients on local coordinates."""
        return _lifted(self.problem.x, self.scale * self._mixed(theta, self.mixing))

    def _moments(self, theta: Tensor, batch: Rows, y: Tensor | float = 0.0) -> Tensor:
        """Z'W (X theta - y)."""
        excess = self.problem.x.times(batch.rows, self.table(theta)) - y
        return _lowered(self.problem.z, self.problem.z.transposed_times(batch.rows, batch.weight * excess))

    def _pulled(self, moments: Tensor, batch: Rows) -> Tensor:
        """X'W Z moments, before the columns are scaled."""
        pull = batch.weight * self.problem.z.times(batch.rows, _lifted(self.problem.z, moments))
        return _lowered(self.problem.x, self.problem.x.transposed_times(batch.rows, pull))

    def _gradient(self, moments: Tensor, batch: Rows) -> Tensor:
        return self._mixed(self.scale * self._pulled(moments, batch), self.mixing.T)

    def at(self, theta: Tensor) -> tuple[float, Tensor]:
        """The loss and half its gradient, on all rows."""
        moments = self._moments(theta, self.every, self.problem.y)
        return float(moments.square().sum()), self._gradient(moments, self.every)

    def change(self, move: Tensor, left: Rows, right: Rows) -> Tensor:
        """What `move` adds to that half gradient, from every pair between two batches."""
        return self._gradient(self._moments(move, right), left)

    def curvature(self) -> float:
        """The top eigenvalue, by power iteration."""
        vector = self._noise(self.problem.x)
        for _ in range(10):
            vector = self.change(vector / vector.norm(), self.some, self.some)
        return float(vector.norm())

    def sampler(self, size: int) -> Callable[[], Rows]:
        """Batches drawn in proportion to w |z| |x|, or all the rows if they are no more than a batch."""
        if len(self.every.rows) <= size:
            return lambda: self.every
        x, z, (rows, weight) = self.problem.x, self.problem.z, self.every
        # A row's product with a random vector has its norm as its spread.
        x_squares = torch.stack([x.times(rows, self.table(self._noise(x))) ** 2 for _ in range(PROBES)]).sum(0)
        z_squares = torch.stack([z.times(rows, _lifted(z, self._noise(z))) ** 2 for _ in range(PROBES)]).sum(0)
        sizes = (x_squares * z_squares).sqrt()
        chance = sizes / (sizes @ weight) * 0.9 + 0.1
        pool = row_sampler(chance * weight, self.generator)(128 * size).view(128, size).sort().values
        batches = [Rows(drawn, 1 / (size * chance[drawn])) for drawn in pool]
        order = np.random.default_rng(self.generator.initial_seed())
        return lambda: batches[order.integers(len(batches))]

    def _noise(self, design: Design) -> Tensor:
        return _lowered(design, design.zeros()).normal_(generator=self.generator)


def _lifted(design: Design, theta: Tensor) -> Tensor:
    """`[cells, 1 + outputs, p]`, a shared block and then differences, as a table on local coordinates."""
    return (theta[:, :1] + DIFFERENCE_SCALE * theta[:, 1:]) @ design.whitening.mT


def _lowered(design: Design, table: Tensor) -> Tensor:
    """The transpose of `_lifted`."""
    white = table @ design.whitening
    return torch.cat([white.sum(1, keepdim=True), DIFFERENCE_SCALE * white], 1)
