"""L-BFGS on the pairwise loss (Jebara and Rostykus 2017, section 4), with no matrix of instruments by features."""

from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor

from ivope.iv.sparse.descent import Epoch, Iterative, descend, dot
from ivope.iv.sparse.pair_loss import PairLoss
from ivope.iv.sparse.sketch import Sketch


@dataclass(frozen=True, kw_only=True)
class LBFGS(Iterative):
    """The two-loop recursion with an exact line search.

    Attributes:
        memory: the pairs of moves and changes of gradient that it keeps.
    """

    name: ClassVar[str] = "lbfgs"

    memory: int = 10

    def descent(self, loss: PairLoss, sketch: Callable[[], Sketch], generator: torch.Generator) -> Iterator[Epoch]:
        pairs: deque[tuple[Tensor, Tensor, float]] = deque(maxlen=self.memory)
        last: Epoch | None = None

        def steps(epoch: Epoch, length: float) -> Tensor:
            nonlocal last
            if last is not None:
                move, change = epoch.theta - last.theta, epoch.gradient - last.gradient
                if (bend := dot(move, change)) > 0:
                    pairs.append((move, change, bend))
            last, direction, shares = epoch, -epoch.gradient, []
            for move, change, bend in reversed(pairs):
                shares.append(dot(move, direction) / bend)
                direction.sub_(change, alpha=shares[-1])
            if pairs:
                direction *= pairs[-1][2] / dot(pairs[-1][1], pairs[-1][1])
            for move, change, bend in pairs:
                direction.add_(move, alpha=shares.pop() - dot(change, direction) / bend)
            return direction

        return descend(loss, steps, conjugate=False)
