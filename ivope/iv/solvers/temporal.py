"""Temporal-difference training, for problems whose first term is exogenous."""

from collections.abc import Sequence

import numpy as np
import torch

from ivope import progress
from ivope.iv.scaled import Part, Scaled, batches
from ivope.nn.networks import Encoder, Networks
from ivope.nn.optimizers import Soap
from ivope.numerics.chunks import floats
from ivope.numerics.threads import threads_for


def new_networks(
    parts: Sequence[Part],
    width: int,
    generator: torch.Generator,
    module: torch.nn.Module | None = None,
    shape: tuple[int, ...] | None = None,
) -> Networks:
    """A network for each part, from its points to its outputs. `module` first turns inputs of `shape` into features."""
    points, outputs = parts[0].points, parts[0].coefficients.shape[-1]
    if module is None:
        return Networks.new(len(parts), (points.shape[-1], width, width, outputs), generator, alike=True)
    encoder = Encoder.of(module, shape or points.shape[-1:], generator.device)
    layers = encoder.layers()
    head = Networks.new(1, (encoder(layers, points[None, :2]).shape[2], width, width, outputs), generator)
    return Networks(layers + head.layers, encoder)


def temporal_networks(
    problems: Sequence[Scaled],
    width: int,
    steps: int,
    batch: int,
    rate: float,
    generator: torch.Generator,
) -> tuple[Networks, list[list[float]]]:
    """Regresses the first term on y less the other terms, which are held at their values before each step.

    Those values are clipped to the problem's bounds. Returns the networks, and each one's squared loss over time.
    """
    networks = new_networks([scaled.stencil[0] for scaled in problems], width, generator)
    stream = batches(problems, batch, generator)
    low, high = floats(np.array([scaled.bounds for scaled in problems]), generator.device).T[..., None, None]
    optimizer, losses = Soap(networks.layers, rate, steps), []
    with threads_for(len(problems) * batch * width**2):
        for _ in progress.steps("temporal differences", steps):
            (first, *others), _, y = next(stream)
            with torch.no_grad():
                target = y - sum((networks(points).clamp(low, high) * weights).sum(2) for points, weights in others)
            loss = ((networks(first.points) * first.coefficients).sum(2) - target).square().mean(1)
            optimizer.descend(loss.sum())
            losses.append(loss.detach())
    return networks, loss_curves(losses, len(problems))


def loss_curves(losses: Sequence[torch.Tensor], members: int, pieces: int = 10) -> list[list[float]]:
    """Each member's mean loss in equal stretches of training."""
    if not losses:
        return [[] for _ in range(members)]
    return torch.stack([stretch.mean(0) for stretch in torch.stack(list(losses)).chunk(pieces)], 1).tolist()
