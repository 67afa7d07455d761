"""Coordinates in which each column of a sparse matrix has mean 0 and variance 1, without filling it in."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor


@dataclass(frozen=True, eq=False)
class Standard:
    """Column k is (column - mean[k]) * scale[k]. One that never varies has scale 0."""

    mean: Tensor
    scale: Tensor

    @classmethod
    def of(cls, means: Tensor, squares: Tensor, centred: bool) -> "Standard":
        """From each column's mean and mean square."""
        mean = means * centred
        variance = squares - mean.square()
        return cls(mean, torch.where(variance > 1e-11 * squares, variance.rsqrt(), 0.0))

    @property
    def live(self) -> Tensor:
        return self.scale > 0

    def to(self, device: torch.device) -> "Standard":
        return Standard(self.mean.to(device), self.scale.to(device))

    def zeros(self) -> Tensor:
        return torch.zeros_like(self.scale)

    def lift(self, vector: Tensor) -> Tensor:
        coefficients = self.scale * vector
        return torch.cat([coefficients, -(self.mean @ coefficients)[None]])

    def lower(self, sums: Tensor) -> Tensor:
        return torch.addcmul(sums[:-1], self.mean, sums[-1], value=-1).mul_(self.scale)

    def exact_row_squares(self, matrix: Any) -> Tensor:
        """Each row's squared norm in these coordinates. Two passes."""
        precision = self.scale.square()
        squares = matrix.times(torch.cat([precision, (precision @ self.mean.square())[None]]), squared=True)
        return squares.sub_(matrix.times(torch.cat([precision * self.mean, precision.new_zeros(1)])), alpha=2)

    def row_squares(self, matrix: Any) -> Tensor:
        # What the means add is counted only for the zeros, which are most of a sparse row.
        means = (self.mean * self.scale).square().clamp(max=1).sum(0, keepdim=True)
        return matrix.times(torch.cat([1 / (self.scale**-2 + self.mean.square()), means]), squared=True)
