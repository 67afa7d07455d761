"""Coordinates that condition the pairwise loss on prototype features. They change the path, not the minimiser."""

from dataclasses import dataclass, replace
from functools import reduce

import torch
from torch import Tensor

from ivope.iv.features.prototypes import COARSE_COLUMNS, Design, SparseProblem
from ivope.iv.sparse.pair_loss import PairLoss, Rows, Shards
from ivope.numerics.sampling import row_sampler

PROBES = 8
PROBE_ROWS = 30_000
# Outputs share most of their features. Their differences get columns of this relative size.
DIFFERENCE_SCALE = 0.5
# The smoothest columns are the slowest to converge, so they are whitened together and given this size.
COARSE_SCALE = 2.0


@dataclass(frozen=True, eq=False)
class BlockAxes:
    """`[cells, 1 + outputs, p]`: a block that outputs share, then their differences, all white within each cell.

    `mixing` turns the shared blocks of the first few cells, and then `scale` multiplies every coordinate.
    """

    whitening: Tensor
    scale: Tensor
    mixing: Tensor
    generator: torch.Generator

    @classmethod
    def of(cls, design: Design, generator: torch.Generator) -> "BlockAxes":
        cells, outputs, width = design.zeros().shape
        ones = design.whitening.new_ones(cells, 1 + outputs, width)
        return cls(design.whitening, ones, ones.new_zeros(0, 0), generator)

    def zeros(self) -> Tensor:
        return torch.zeros_like(self.scale)

    def noise(self) -> Tensor:
        return self.zeros().normal_(generator=self.generator)

    def lift(self, vector: Tensor) -> Tensor:
        theta = self._mixed(vector.clone(), self.mixing).mul_(self.scale)
        return torch.add(theta[:, :1], theta[:, 1:], alpha=DIFFERENCE_SCALE) @ self.whitening.mT

    def lower(self, sums: Tensor) -> Tensor:
        white = sums @ self.whitening
        theta = torch.cat([white.sum(1, keepdim=True), DIFFERENCE_SCALE * white], 1).mul_(self.scale)
        return self._mixed(theta, self.mixing.T)

    def row_squares(self, matrix: Design) -> Tensor:
        # A row's product with a random vector has its norm as its spread.
        return reduce(Tensor.add_, (matrix.times(self.lift(self.noise())).square_() for _ in range(PROBES))) / PROBES

    def _mixed(self, theta: Tensor, mixing: Tensor) -> Tensor:
        if len(mixing):
            coarse = theta[: len(mixing) // theta.shape[2], 0]
            coarse.copy_((mixing @ coarse.flatten()).view_as(coarse))
        return theta


def block_loss(problem: SparseProblem, generator: torch.Generator, ridge: float) -> PairLoss:
    """The problem's loss, in coordinates where each column of Z'X has about unit norm."""
    some = every = Rows(problem.x, problem.z, problem.y, problem.weight)
    if len(problem.y) > PROBE_ROWS:
        drawn = row_sampler(problem.weight, generator)(PROBE_ROWS).sort().values
        some = every.take(drawn, problem.weight.new_full((PROBE_ROWS,), 1 / PROBE_ROWS))
    x_axes, z_axes = BlockAxes.of(problem.x, generator), BlockAxes.of(problem.z, generator)
    probe = PairLoss(Shards([some]), x_axes, z_axes)
    squares = torch.stack([probe.gradient(x_axes.zeros(), z_axes.noise()) ** 2 for _ in range(PROBES)]).mean(0)
    x_axes = replace(x_axes, scale=(squares + 1e-3 * squares.mean()).rsqrt() * (squares > 0))

    width = squares.shape[2]
    if cells := min(problem.coarse_cells, COARSE_COLUMNS // width):
        units = squares.new_zeros(cells * width, *squares.shape)
        units[:, :cells, 0] = torch.eye(cells * width, device=squares.device).unflatten(1, (cells, width))
        columns = torch.stack([replace(probe, x_axes=x_axes).moments(unit, with_y=False).flatten() for unit in units])
        curvature, axes = torch.linalg.eigh(columns @ columns.T)
        x_axes = replace(x_axes, mixing=COARSE_SCALE * axes * (curvature.clamp(min=0) + 1e-4).rsqrt())
    return PairLoss(Shards([every]), x_axes, z_axes, ridge=ridge)
