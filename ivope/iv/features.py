"""Dense feature maps. Column 0 of each is the constant 1."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from ivope.iv.centres import k_means, squared_distances
from ivope.iv.scaled import Function, in_chunks
from ivope.iv.whitening import spread_rows


@dataclass(frozen=True, eq=False)
class Features:
    """raw(points) @ matrix + offset."""

    raw: Function
    matrix: Tensor
    offset: Tensor

    @classmethod
    def centred(cls, raw: Function, mean: Tensor, axes: Tensor) -> "Features":
        """The constant, then (raw - mean) @ axes."""
        matrix = functional.pad(axes, (1, 0))
        offset = -mean @ matrix
        offset[0] = 1
        return cls(raw, matrix.float(), offset.float())

    def __call__(self, points: Tensor) -> Tensor:
        return torch.addmm(self.offset, self.raw(points), self.matrix)

    def times(self, coefficients: Tensor) -> "Features":
        """Linear functions of the features, which cost no more than the raw ones do."""
        matrix, offset = (part.double() @ coefficients.double() for part in (self.matrix, self.offset))
        return Features(self.raw, matrix.float(), offset.float())


def orthonormal(raw: Function, points: Tensor, most: int, floor: float = 1e-7) -> Features:
    """A constant, then at most `most - 1` principal components of `raw`, with unit variance over `points`."""
    sample = in_chunks(raw, points[spread_rows(len(points), 20_000)]).double()
    mean = sample.mean(0)
    variance, axes = torch.linalg.eigh((sample - mean).T @ (sample - mean) / len(sample))
    keep = (variance > max(floor * float(variance[-1]), 1e-12)).nonzero()[:, 0].flip(0)[: max(most - 1, 0)]
    return Features.centred(raw, mean, axes[:, keep] / variance[keep].sqrt())


def nystrom(sample: Tensor, count: int, bandwidth: float = 1.0) -> Features:
    """A constant, then features whose coefficients' norm is the norm of the Laplace kernel's space.

    The kernel's length is `bandwidth` times the typical distance between whitened points.
    """
    length, centres = bandwidth * (2 * sample.shape[1]) ** 0.5, k_means(sample, count)

    def kernel(points: Tensor) -> Tensor:
        distances = squared_distances(points / length, centres.to(points.dtype) / length)
        # The square root would magnify rounding near a centre, so its cusp is slightly blunted.
        return distances.add_(1e-4).sqrt_().neg_().exp_()

    gram = kernel(centres.double())
    variance, axes = torch.linalg.eigh(gram)
    keep = variance > 1e-8 * variance[-1]
    return Features.centred(kernel, gram.mean(0), axes[:, keep] * variance[keep].rsqrt())
