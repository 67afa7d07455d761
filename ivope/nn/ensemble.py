"""Supervised training of several networks, each of which is kept from a third of the rows."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from ivope import progress
from ivope.nn.networks import Networks
from ivope.nn.optimizers import Soap
from ivope.numerics.sampling import row_sampler, taken
from ivope.numerics.threads import threads_for

FOLDS = 6
CHECKS = 12
FEW_ROWS = 80_000
CHECK_ROWS = 3000
ROUNDS = 0.1, 0.2, 0.7  # shares of the steps
PAYING = 2.5  # standard errors by which a round must cut the held-out loss, for another to follow

Loss = Callable[[Tensor, Tensor], Tensor]


@dataclass(frozen=True, eq=False)
class Rows:
    """Training rows. Each member is kept from `kept_from` of the folds, so members differ much as new samples would.

    A row is drawn `boost` times as often as its weight says, and counts that much less, which steadies rare events.
    """

    inputs: Tensor
    targets: Tensor
    weight: Tensor
    fold: Tensor
    boost: Tensor | float = 1.0
    members: int = FOLDS
    kept_from: int = 2

    @property
    def few(self) -> bool:
        """Whether noise, and not the number of steps, is likely to limit a small network."""
        return len(self.fold) < FEW_ROWS

    def held_out(self, member: int) -> Tensor:
        """Fold `member` and those after it."""
        return (self.fold.char() - member) % FOLDS < self.kept_from

    def take(self, rows: np.ndarray) -> "Rows":
        """Some of the rows, unboosted, by a mask or by their numbers in order."""
        whole = rows.all() if rows.dtype == bool else len(rows) == len(self.fold)
        keep = slice(None) if whole else torch.from_numpy(rows).to(self.fold.device)
        inputs, targets, weight, fold = (part[keep] for part in (self.inputs, self.targets, self.weight, self.fold))
        return replace(self, inputs=inputs, targets=targets, weight=weight, fold=fold, boost=1.0)


def folds(n: int, generator: torch.Generator, count: int = FOLDS) -> Tensor:
    return torch.randperm(n, generator=generator, device=generator.device) % count


@threads_for(0)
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
    in_rounds: bool = False,
) -> Networks:
    """Minimises `loss(outputs, targets)`, which is `[members, n]`.

    Each member ends as it was when it did best on its held-out rows, by `judge` or else by the loss. `in_rounds`
    spends the steps in rounds of growing length, and leaves out the last unless the one before it paid.
    """
    members, chance = len(networks.layers[0]), rows.weight * rows.boost
    correction = rows.weight / chance.clamp(min=1e-30)

    def sampler(masks: Sequence[Tensor]) -> Callable[[int], tuple[Tensor, Tensor, Tensor]]:
        # With too few rows to split, a member sees them all.
        draws = [row_sampler(chance * mask if (chance * mask).any() else chance, generator) for mask in masks]

        def sample(count: int) -> tuple[Tensor, Tensor, Tensor]:
            index = torch.stack([draw(count) for draw in draws])
            return taken(rows.inputs, index), taken(rows.targets, index), taken(correction, index)

        return sample

    def losses(networks: Networks, loss: Loss, inputs: Tensor, targets: Tensor, weight: Tensor) -> Tensor:
        return loss(networks(inputs), targets) * weight

    held_out = sampler([rows.held_out(member) for member in range(members)])(CHECK_ROWS)
    training = sampler([~rows.held_out(member) for member in range(members)])
    best = networks.copy()
    waiting: list[tuple[Tensor, ...]] = []
    with torch.no_grad():
        least = losses(best, judge or loss, *held_out)
    for index, share in enumerate(ROUNDS if in_rounds else (1,)):
        length, before = max(1, round(steps * share)), least
        optimizer = Soap(networks.layers, rate, length)
        # A round is judged only once its rate has fallen, as weights are noisy until then.
        checks = {length} if in_rounds and not index else {length, length * 3 // 4, length * 7 // 8}
        if not in_rounds:
            checks = {25, 50, *range(length, 0, -max(1, length // CHECKS))}
        for step in progress.steps(label, length):
            waiting = waiting or list(zip(*(column.split(batch, 1) for column in training(32 * batch)), strict=True))
            optimizer.descend(losses(networks, loss, *waiting.pop()).mean(1).sum())
            if step + 1 in checks:
                with torch.no_grad():
                    current = losses(networks, judge or loss, *held_out)
                    better = current.mean(1, keepdim=True) < least.mean(1, keepdim=True)
                    least = torch.where(better, current, least)
                    for kept, layer in zip(best.layers, networks.layers, strict=True):
                        kept.copy_(torch.where(better[..., None], layer, kept))
        if index:
            gain = before - current
            if not gain.mean() * min(gain.numel(), len(chance)) ** 0.5 > PAYING * gain.std():
                break
    return Networks([layer.detach() for layer in best.layers])
