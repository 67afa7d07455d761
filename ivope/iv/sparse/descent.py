"""The loop that all iterative linear solvers share.

Each epoch takes the full gradient, asks a solver's steps for a move, and goes as far along it as is best. The loss is
quadratic, so the move is first made conjugate to the last few. The loss never rises, however noisy the steps.
The caller says when to stop.
"""

import math
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from ivope import progress
from ivope.iv.settings import Settings
from ivope.iv.sparse.pair_loss import PairLoss
from ivope.iv.sparse.sketch import Sketch

# Earlier moves are kept up to this many numbers.
REMEMBERED_NUMBERS = 10**7


class Epoch(NamedTuple):
    """Where a descent stands.

    Attributes:
        variance: takes a pass to find the mean squared residual.
        flattest: the least curvature seen along any move. It is negative if the loss has no minimum.
        flattest_move: that move.
    """

    theta: Tensor
    loss: float
    gradient: Tensor
    variance: Callable[[], float]
    flattest: float
    flattest_move: Tensor | None = None


# From an epoch, and the best length for the move before it, to a new move. A perfect move has length 1.
Steps = Callable[[Epoch, float], Tensor]


@dataclass(frozen=True, kw_only=True)
class Iterative(Settings):
    """A solver of the pairwise loss.

    Attributes:
        epochs: the most full gradients.
        tolerance: a regression stops within this share of the minimiser's norm, and 5 times it in standard errors.
        ridge: on standardised coefficients. By default there is one only with fewer instruments than treatments.
        jackknife_share: how much of each row's pair with itself a regression leaves out of the loss. By default it
            is the share of the instruments that are spare, which removes their bias.
    """

    epochs: int | None = None
    tolerance: float = 0.02
    ridge: float | None = None
    jackknife_share: float | None = None

    def descent(self, loss: PairLoss, sketch: Callable[[], Sketch], generator: torch.Generator) -> Iterator[Epoch]:
        """Endless epochs."""
        raise NotImplementedError

    def minimise(
        self,
        loss: PairLoss,
        sketch: Callable[[], Sketch],
        generator: torch.Generator,
        epochs: int,
        stop: Callable[[Epoch, list[float]], bool],
    ) -> tuple[Epoch, list[float]]:
        """The last epoch and every epoch's loss. `stop` sees each in turn, the start included."""
        losses = []
        descent = self.descent(loss, sketch, generator)
        for _, epoch in zip(progress.steps(f"{self.name} steps", epochs + 1), descent, strict=False):
            losses.append(epoch.loss)
            if stop(epoch, losses):
                break
        return epoch, losses


class _Point(NamedTuple):
    """Coefficients or a move, with what `PairLoss.moments_and_pull` gives for them."""

    theta: Tensor
    moments: Tensor
    pull: Tensor

    def plus(self, other: "_Point", times: float) -> "_Point":
        return _Point(*(own.add(more, alpha=times) for own, more in zip(self, other, strict=True)))


def descend(loss: PairLoss, steps: Steps, conjugate: bool = True) -> Iterator[Epoch]:
    """Endless epochs, from theta = 0. A jackknifed loss is counted from the plain one's value there."""
    theta = loss.x_axes.zeros()
    point = start = _Point(theta, *loss.moments_and_pull(theta))
    memory = min(50, max(2, REMEMBERED_NUMBERS // sum(part.numel() for part in point)))
    earlier: deque[_Point] = deque(maxlen=memory if conjugate else 0)
    length, flattest, flattest_move = 1.0, math.inf, None

    def product(one: _Point, other: _Point) -> float:
        """The loss's own inner product."""
        ridged = loss.ridge * dot(one.theta, other.theta) if loss.ridge else 0.0
        return dot(one.moments, other.moments) + ridged - (dot(one.pull, other.theta) if loss.jackknife else 0.0)

    while True:
        value, gradient = product(point, point), loss.gradient(point.theta, point.moments)
        if loss.jackknife:
            value, gradient = value - dot(start.pull, point.theta), gradient - point.pull
        epoch = Epoch(point.theta, value, gradient, partial(loss.variance, point.theta), flattest, flattest_move)
        yield epoch
        step = steps(epoch, length)
        move = _Point(step, *loss.moments_and_pull(step, with_y=False))
        full_size = product(move, move)
        if not 0 < abs(full_size) < math.inf:
            length = 0.0
            continue
        length = -dot(gradient, step) / full_size
        for old in earlier:
            move = move.plus(old, -product(move, old))
        size = product(move, move)
        if abs(size) < 1e-10 * abs(full_size):  # what is left is rounding
            earlier.clear()
            continue
        if (curvature := size / dot(move.theta, move.theta)) < flattest:
            flattest, flattest_move = curvature, move.theta
        if size > 0:
            move = _Point(*(part / size**0.5 for part in move))
            earlier.append(move)
            point = point.plus(move, -product(point, move))


def dot(one: Tensor, other: Tensor) -> float:
    return float(one.flatten() @ other.flatten())
