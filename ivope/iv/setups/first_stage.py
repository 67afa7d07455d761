"""What the instruments of a regression predict: test functions for its moments, and control functions."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from ivope.iv.features.dense import Features, nystrom
from ivope.iv.scaled import Scaled
from ivope.iv.solvers.evidence import KEPT_SHARE, kernel_lengths
from ivope.numerics.chunks import floats, in_chunks
from ivope.numerics.sampling import generator_for
from ivope.numerics.whitening import Whitener

SEARCH_ROWS = 3000
CENTRES = 300
FEW_VALUES = 30
# Moments need more of the instruments than predictions do, so they bear this share of the predictions' ridge.
MOMENT_RIDGE_SHARE = 0.03


@dataclass(frozen=True, eq=False)
class FirstStage:
    """A kernel regression on z of the treatments, their squares and y.

    Attributes:
        points: z `[n, d]`.
        order: the rows, shuffled.
        lengths: the kernel's, for each column of z.
        ridge: stage 1's penalty for the moments, times the number of rows.
        treatments: how many of x's first columns control functions can serve.
    """

    scaled: Scaled
    points: Tensor
    order: Tensor
    lengths: Tensor
    ridge: float
    treatments: int

    @classmethod
    def of(cls, scaled: Scaled, treatments: int, pixels: bool) -> "FirstStage":
        """With `pixels`, z is a raw image, which is reduced first."""
        points = scaled.instrument.points
        if pixels:
            values = scaled.problem.instrument.points.values
            points = floats(Whitener.of(values, np.ones(values.shape[1], bool))(values), scaled.device)
        order = torch.randperm(len(scaled), generator=generator_for(0, scaled.device), device=scaled.device)
        some = order[:SEARCH_ROWS]
        x = scaled.stencil[0].points[some, : min(treatments or 1, 4)]
        targets = torch.cat([x, (x - x.mean(0)).square(), scaled.y[some, None]], 1)
        lengths, ridge = kernel_lengths(points[some], targets, None, scaled.weight[some])
        return cls(scaled, points, order, lengths, MOMENT_RIDGE_SHARE * ridge, treatments)

    def features(self, count: int) -> Features:
        return nystrom(self.points[self.order[: 40 * count]], count, self.lengths)

    @cached_property
    def instruments(self) -> Features:
        return self.features(min(CENTRES, len(self.points)))

    def test_functions(self, rows: Tensor) -> Tensor:
        """`[rows, k]`: smooth functions of z, centred, times the root of the weights, and orthonormal."""
        weight = self.scaled.weight[rows, None].double()
        z = in_chunks(self.instruments, self.points[rows])[:, 1:].double()
        z = (z - (weight * z).sum(0) / weight.sum()) * (weight / weight.mean()).sqrt()
        variance, axes = torch.linalg.eigh(z.T @ z)
        kept = variance / (variance + self.ridge) > KEPT_SHARE
        kept[: max(0, len(kept) - len(rows) // 4)] = False
        return z @ (axes[:, kept] / variance[kept].sqrt())

    @cached_property
    def controls(self) -> Tensor:
        """`[n, k]`: powers of what z leaves of each treatment, centred and whitened."""
        scaled, count = self.scaled, self.treatments
        gram = cross = torch.zeros((), dtype=torch.float64, device=scaled.device)
        for rows in self.order.split(4096):
            z = self.instruments(self.points[rows])
            weighted = (z * scaled.weight[rows, None]).T
            gram, cross = gram + weighted @ z, cross + (weighted @ scaled.stencil[0].points[rows, :count]).double()
        ridge = gram.new_full((len(gram),), self.ridge / MOMENT_RIDGE_SHARE + 1e-6 * len(scaled))
        ridge[0] = 0
        predict = self.instruments.times(torch.linalg.solve(gram.double() + ridge.diag(), cross))
        left = scaled.stencil[0].points[:, :count] - in_chunks(predict, self.points)
        left = (left / left.std(0).clamp(min=1e-6)).clamp(-5, 5)
        # What is left of a treatment with few values gives the treatment away, and its powers would absorb the effect.
        smooth = [len(column.unique()) > FEW_VALUES for column in scaled.stencil[0].points[self.order[:2000], :count].T]
        powers = torch.cat([left, left[:, smooth] ** 2, left[:, smooth] ** 3], 1)
        powers = powers - (scaled.weight @ powers) / len(scaled)
        variance, axes = torch.linalg.eigh((powers.T * scaled.weight @ powers).double() / len(scaled))
        kept = variance > 1e-4 * variance[-1]
        return powers @ (axes[:, kept] / variance[kept].sqrt()).float()


def violation(test_functions: Tensor, weight: Tensor, residual: Tensor) -> tuple[float, float]:
    """The sum of the residual's squared moments with `test_functions` and with 1, and what noise adds for each."""
    weighted = (weight.sqrt() * residual).double()
    squares = (weighted @ test_functions).square().sum() + (weight * residual).sum().square() / weight.sum()
    return float(squares), float(weighted.square().mean())
