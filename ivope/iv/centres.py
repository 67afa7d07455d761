"""Centres that cover the points, for kernels and prototypes."""

import torch
from torch import Tensor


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
