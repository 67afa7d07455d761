"""Temporal-difference training, for problems whose first term is exogenous."""

from collections.abc import Sequence

import torch
from torch import Tensor

from ivope import progress
from ivope.iv.scaled import Scaled, batches
from ivope.nn.networks import Networks
from ivope.nn.optimizers import Soap
from ivope.numerics.threads import threads_for


def temporal_differences(
    problems: Sequence[Scaled],
    networks: Networks,
    bounds: Tensor,
    steps: int,
    batch: int,
    rate: float,
    generator: torch.Generator,
) -> list[list[float]]:
    """Regresses the first term on y less the other terms, which are held at their values before each step.

    Those values are clipped to `bounds` `[members, 2]`. Returns each member's squared loss over time.
    """
    stream, (low, high) = batches(problems, batch, generator), bounds.T[..., None, None]
    optimizer, losses = Soap(networks.layers, rate, steps), []
    with threads_for(batch * networks.size):
        for _ in progress.steps("temporal differences", steps):
            (first, *others), _, y = next(stream)
            with torch.no_grad():
                target = y - sum((networks(points).clamp(low, high) * weights).sum(2) for points, weights in others)
            loss = ((networks(first.points) * first.coefficients).sum(2) - target).square().mean(1)
            optimizer.descend(loss.sum())
            losses.append(loss.detach())
    return loss_curves(losses, len(problems))


def loss_curves(losses: Sequence[Tensor], members: int, pieces: int = 10) -> list[list[float]]:
    """Each member's mean loss in equal stretches of training."""
    if not losses:
        return [[] for _ in range(members)]
    return torch.stack([stretch.mean(0) for stretch in torch.stack(list(losses)).chunk(pieces)], 1).tolist()
