"""Dense feature maps. Column 0 of each is the constant 1."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from ivope.numerics.chunks import Function, in_chunks
from ivope.numerics.kmeans import k_means, squared_distances
from ivope.numerics.sampling import spread_rows

# The most unknowns in a dense solve. With many outputs, each gets fewer features.
MAX_COLUMNS = 2400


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


def orthonormal(raw: Function, points: Tensor, most: int, floor: float = 1e-7, whiten: bool = True) -> Features:
    """A constant, then at most `most - 1` principal components of `raw`, with unit variance over `points`.

    Unless `whiten`, only the first has that and the rest keep their proportions, so a ridge prefers smooth functions.
    """
    sample = in_chunks(raw, points[spread_rows(len(points), 20_000)])
    mean = sample.mean(0, dtype=torch.float64)
    centred = (part - mean for part in sample.split(2048))
    variance, axes = torch.linalg.eigh(sum(part.T @ part for part in centred) / len(sample))
    rounding = 1e-11 * float(mean @ mean) + 1e-12  # of float32
    keep = (variance > max(floor * float(variance[-1]), rounding)).nonzero()[:, 0].flip(0)[: max(most - 1, 0)]
    return Features.centred(raw, mean, axes[:, keep] / variance[keep if whiten else -1].sqrt())


@dataclass(frozen=True, eq=False)
class Kernel:
    """Each point's likeness to each centre: the Laplace kernel, or if `smooth` the Matern kernel of order 3/2."""

    centres: Tensor
    lengths: Tensor | float
    smooth: bool = False

    def __call__(self, points: Tensor) -> Tensor:
        squares = squared_distances(points / self.lengths, self.centres.to(points.dtype) / self.lengths)
        if self.smooth:
            distances = (3 * squares + 1e-12).sqrt()
            return (1 + distances) * (-distances).exp()
        # The square root would magnify rounding near a centre, so its cusp is slightly blunted.
        return squares.add_(1e-4).sqrt_().neg_().exp_()


def nystrom(sample: Tensor, count: int, lengths: Tensor | float = 1.0) -> Features:
    """A constant, then features whose coefficients' norm is the norm of a kernel's space.

    One number gives the Laplace kernel, whose length is that times the typical distance between whitened points.
    A length for each column gives the smooth kernel. With no more points than `count`, each is a centre.
    """
    smooth, centres = isinstance(lengths, Tensor), k_means(sample, count, rounds=6 * (len(sample) > count))
    kernel = Kernel(centres, lengths if smooth else lengths * (2 * sample.shape[1]) ** 0.5, smooth)
    gram = kernel(centres.double())
    variance, axes = torch.linalg.eigh(gram)
    keep = variance > 1e-8 * variance[-1]
    return Features.centred(kernel, gram.mean(0), axes[:, keep] * variance[keep].rsqrt())
