"""The loop that all iterative linear solvers share.

Each epoch takes the full gradient, asks a solver's steps for a move, and goes as far along it as is best. The loss is
quadratic, so the move is first made conjugate to the last few. The loss never rises, however noisy the steps.
"""

import math
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from ivope.iv.estimator import Settings
from ivope.iv.sparse.pair_loss import PairLoss
from ivope.iv.sparse.sketch import Sketch

# Earlier moves are kept up to this many numbers.
REMEMBERED_NUMBERS = 10**7


class Epoch(NamedTuple):
    """Where a descent stands.

    Attributes:
        variance: takes a pass to find the mean squared residual.
        flattest: the least curvature seen along any move.
    """

    theta: Tensor
    loss: float
    gradient: Tensor
    variance: Callable[[], float]
    flattest: float


# From an epoch, and the best length for the move before it, to a new move. A perfect move has length 1.
Steps = Callable[[Epoch, float], Tensor]


@dataclass(frozen=True, kw_only=True)
class Iterative(Settings):
    """A solver of the pairwise loss.

    Attributes:
        epochs: the most full gradients.
        tolerance: a regression stops within this share of the minimiser's norm, and 5 times it in standard errors.
        ridge: on standardised coefficients. By default there is one only with fewer instruments than treatments.
    """

    epochs: int | None = None
    tolerance: float = 0.02
    ridge: float | None = None

    def descent(self, loss: PairLoss, sketch: Callable[[], Sketch], generator: torch.Generator) -> Iterator[Epoch]:
        raise NotImplementedError


def descend(loss: PairLoss, steps: Steps, conjugate: bool = True) -> Iterator[Epoch]:
    """Endless epochs, from theta = 0."""
    theta = loss.x_axes.zeros()
    moments = loss.moments(theta)
    memory = min(50, max(2, REMEMBERED_NUMBERS // (theta.numel() + moments.numel())))
    earlier: deque[tuple[Tensor, Tensor]] = deque(maxlen=memory if conjugate else 0)
    length, flattest = 1.0, math.inf

    def product(move: Tensor, image: Tensor, other_move: Tensor, other_image: Tensor) -> float:
        """The loss's own inner product."""
        ridged = loss.ridge * dot(move, other_move) if loss.ridge else 0.0
        return dot(image, other_image) + ridged

    while True:
        value, gradient = product(theta, moments, theta, moments), loss.gradient(theta, moments)
        epoch = Epoch(theta, value, gradient, partial(loss.variance, theta), flattest)
        yield epoch
        move = steps(epoch, length)
        image = loss.moments(move, with_y=False)
        full_size = product(move, image, move, image)
        if not 0 < full_size < math.inf:
            length = 0.0
            continue
        length = -dot(gradient, move) / full_size
        for old_move, old_image in earlier:
            overlap = product(move, image, old_move, old_image)
            move, image = move.sub(old_move, alpha=overlap), image.sub_(old_image, alpha=overlap)
        size = product(move, image, move, image)
        if size < 1e-10 * full_size:  # what is left is rounding
            earlier.clear()
            continue
        move, image = move / size**0.5, image / size**0.5
        earlier.append((move, image))
        flattest = min(flattest, 1 / dot(move, move))
        best = -product(theta, moments, move, image)
        theta, moments = theta.add(move, alpha=best), moments.add(image, alpha=best)


def dot(one: Tensor, other: Tensor) -> float:
    return float(one.flatten() @ other.flatten())
