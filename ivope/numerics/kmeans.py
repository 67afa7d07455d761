"""Centres that cover the points, for kernels and prototypes."""

import torch
from torch import Tensor
from torch.nn import functional


def squared_distances(points: Tensor, centres: Tensor) -> Tensor:
    """`[n, d]` and `[m, d]` to `[n, m]`."""
    products = torch.addmm(centres.square().sum(1), points, centres.T, alpha=-2)
    return products.add_(points.square().sum(1, keepdim=True)).clamp_(min=0)


def least_squared_distances(points: Tensor, centres: Tensor) -> Tensor:
    """From each point to its nearest centre, in tiles that stay in the processor's cache."""
    ends = torch.cat([-2 * centres, centres.square().sum(1, keepdim=True)], 1).split(2048)
    starts = functional.pad(points, (0, 1), value=1.0).split(128 if points.is_cpu else 4096)
    least = torch.cat([torch.stack([(start @ end.T).amin(1) for end in ends]).amin(0) for start in starts])
    return (least + points.square().sum(1)).clamp_(min=0)


def k_means(sample: Tensor, count: int, rounds: int = 6) -> Tensor:
    """At most `count` distinct centres for a sample in random order."""
    sample = sample[: 40 * count]
    centres = sample[:count].unique(dim=0)
    for _ in range(rounds):
        nearest = squared_distances(sample, centres).argmin(1)
        if sample.is_cpu:
            sums = torch.zeros_like(centres, dtype=torch.float64).index_add_(0, nearest, sample.double())
        else:  # a product sums in a fixed order, and in parallel
            sums = (torch.arange(len(centres), device=sample.device)[:, None] == nearest).double() @ sample.double()
        sizes = torch.bincount(nearest, minlength=len(centres))
        centres = (sums / sizes[:, None])[sizes > 0].to(sample.dtype)
    return centres
