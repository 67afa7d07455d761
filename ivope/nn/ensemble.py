"""Supervised training of several networks, each of which is kept from a third of the rows."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from ivope import progress
from ivope.nn.networks import Networks
from ivope.nn.optimizers import Soap
from ivope.numerics.sampling import row_sampler

FOLDS = 6
CHECKS = 12
CHECK_ROWS = 3000

Loss = Callable[[Tensor, Tensor], Tensor]


@dataclass(frozen=True, eq=False)
class Rows:
    """Training rows. Each member is kept from two of the folds, so members differ much as new samples would.

    A row is drawn `boost` times as often as its weight says, and counts that much less, which steadies rare events.
    """

    inputs: Tensor
    targets: Tensor
    weight: Tensor
    fold: Tensor
    boost: Tensor | float = 1.0

    def held_out(self, member: int) -> Tensor:
        """Folds `member` and `member + 1`."""
        return (self.fold - member) % FOLDS < 2

    def where(self, mask: np.ndarray) -> "Rows":
        """Some of the rows, unboosted."""
        keep = slice(None) if mask.all() else torch.from_numpy(mask).to(self.fold.device)
        return Rows(self.inputs[keep], self.targets[keep], self.weight[keep], self.fold[keep])


def folds(n: int, generator: torch.Generator) -> Tensor:
    return torch.randperm(n, generator=generator, device=generator.device) % FOLDS


def train(
    networks: Networks,
    loss: Loss,
    rows: Rows,
    label: str,
    steps: int,
    generator: torch.Generator,
    batch: int = 256,
    rate: float = 0.01,
    judge: Loss | None = None,
) -> Networks:
    """Minimises `loss(outputs, targets)`, which is `[members, n]`.

    Each member ends as it was when it did best on its held-out rows, by `judge` or else by the loss.
    """
    members, chance = len(networks.layers[0]), rows.weight * rows.boost
    correction = rows.weight / chance.clamp(min=1e-30)

    def sampler(masks: Sequence[Tensor]) -> Callable[[int], tuple[Tensor, Tensor, Tensor]]:
        # With too few rows to split, a member sees them all.
        draws = [row_sampler(chance * mask if (chance * mask).any() else chance, generator) for mask in masks]

        def sample(count: int) -> tuple[Tensor, Tensor, Tensor]:
            index = torch.stack([draw(count) for draw in draws])
            return rows.inputs[index], rows.targets[index], correction[index]

        return sample

    def mean_loss(loss: Loss, inputs: Tensor, targets: Tensor, weight: Tensor) -> Tensor:
        return (loss(networks(inputs), targets) * weight).mean(1)

    training = sampler([~rows.held_out(member) for member in range(members)])
    held_out = sampler([rows.held_out(member) for member in range(members)])(CHECK_ROWS)
    optimizer, best = Soap(networks.layers, rate, steps), networks.copy()
    least = torch.full((members,), torch.inf, device=chance.device)
    waiting: list[tuple[Tensor, ...]] = []
    for step in progress.steps(label, steps + 1):
        if (steps - step) % max(1, steps // CHECKS) == 0 or step in (0, 25, 50):
            with torch.no_grad():
                current = mean_loss(judge or loss, *held_out)
                better = current < least
                least = torch.where(better, current, least)
                for kept, layer in zip(best.layers, networks.layers, strict=True):
                    kept[better] = layer[better]
        if step < steps:
            waiting = waiting or list(zip(*(column.split(batch, 1) for column in training(32 * batch)), strict=True))
            optimizer.descend(mean_loss(loss, *waiting.pop()).sum())
    return Networks([layer.detach() for layer in best.layers])
