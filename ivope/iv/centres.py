"""Centres that cover the points, and kernel features built on them."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional


def squared_distances(points: Tensor, centres: Tensor) -> Tensor:
    """`[n, d]` and `[m, d]` to `[n, m]`."""
    products = torch.addmm(centres.square().sum(1), points, centres.T, alpha=-2)
    return products.add_(points.square().sum(1, keepdim=True)).clamp_(min=0)


def k_means(sample: Tensor, count: int, rounds: int = 6) -> Tensor:
    """At most `count` distinct centres for a sample in random order."""
    sample = sample[: 40 * count]
    centres = sample[:count].unique(dim=0)
    for _ in range(rounds):
        nearest = squared_distances(sample, centres).argmin(1)
        # A product, as scattered sums on a GPU differ from run to run.
        members = (nearest == torch.arange(len(centres), device=sample.device)[:, None]).float()
        sizes = members.sum(1)
        centres = (members @ sample / sizes[:, None])[sizes > 0]
    return centres


def nystrom(sample: Tensor, count: int, bandwidth: float = 1.0) -> Callable[[Tensor], Tensor]:
    """A constant, then features whose coefficients' norm is the norm of the Laplace kernel's space.

    The kernel's length is `bandwidth` times the typical distance between whitened points.
    """
    length = bandwidth * (2 * sample.shape[1]) ** 0.5
    centres = k_means(sample, count) / length

    def kernel(points: Tensor, centres: Tensor) -> Tensor:
        # The square root would magnify rounding near a centre, so its cusp is slightly blunted.
        return squared_distances(points, centres).add_(1e-4).sqrt_().neg_().exp_()

    variance, axes = torch.linalg.eigh(kernel(centres.double(), centres.double()))
    keep = variance > 1e-8 * variance[-1]
    matrix = functional.pad(axes[:, keep] * variance[keep].rsqrt(), (1, 0)).float()
    offset = -kernel(centres, centres).mean(0) @ matrix
    offset[0] = 1
    return lambda points: torch.addmm(offset, kernel(points / length, centres), matrix)
