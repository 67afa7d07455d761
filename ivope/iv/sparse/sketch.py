"""A bounded sample of the rows, which stochastic steps use in place of them all."""

from collections.abc import Iterator
from dataclasses import dataclass, field

import torch

from ivope.iv.sparse.pair_loss import PairLoss, Rows

LEAST_BATCH = 4096
# The rows that an epoch may use, however few the sample holds.
LEAST_EPOCH_ROWS = 2**18


def sketch_rows(rows: int) -> int:
    """Half of many rows, so that an epoch's steps cost less than its full gradient; more where rows are few."""
    return max(rows // 2, min(4 * rows, LEAST_EPOCH_ROWS))


def recency(step: int) -> float:
    """The newest iterate's share of a running mean. The mean keeps slow progress and cancels quick noise."""
    return min(1, 2.5 / step)


@dataclass(eq=False)
class Sketch:
    """Rows in random order, and how many steps an epoch can take on them before noise drowns the gain.

    Attributes:
        curvature: the loss's greatest.
        steps: falls when an epoch's move was mostly noise, and rises when it was not.
    """

    rows: Rows
    curvature: float
    steps: float
    generator: torch.Generator
    _batches: list[Rows] = field(default_factory=list)

    @classmethod
    def of(cls, loss: PairLoss, rows: Rows, mean_size: float, generator: torch.Generator) -> "Sketch":
        """`mean_size` is the mean of |z| |x| over all rows, or 0 if `rows` are those and so have no noise."""
        vector = loss.x_axes.zeros().normal_(generator=generator)
        # One row's squared error as an estimate of Z'X, along a typical unit vector.
        noise = mean_size**2 / (vector.numel() * loss.z_axes.zeros().numel()) ** 0.5
        some = rows.batch(0, max(4 * LEAST_BATCH, int(30 * noise)))
        for _ in range(8):
            vector = loss.change(vector / vector.norm().clamp(min=1e-300), some, some)
        curvature = float(vector.norm()) or 1.0
        return cls(rows, curvature, (curvature * len(rows.y) / (noise or 1e-9)) ** 0.5, generator)

    @classmethod
    def of_all(cls, loss: PairLoss, generator: torch.Generator) -> "Sketch":
        """For rows in memory whose weights add up to 1. If they are few, they are their own sketch."""
        (rows,) = loss.shards.pieces
        assert isinstance(rows, Rows)
        if len(rows.y) < 2 * LEAST_BATCH:
            return cls.of(loss, rows, 0.0, generator)
        return cls.of(
            loss, *next(loss.samples([min(sketch_rows(len(rows.y)), 2 * LEAST_EPOCH_ROWS)], generator)), generator
        )

    def count(self, length: float) -> int:
        """The steps of the next epoch, given the best length for the last one's move."""
        most = max(len(self.rows.y), LEAST_EPOCH_ROWS) / LEAST_BATCH
        self.steps = min(most, max(1.0, self.steps * (0.6 if length < 0.5 else 1.0 if length < 0.85 else 1.25)))
        return round(self.steps)

    def batches(self, steps: int) -> Iterator[Rows]:
        """Endless batches that share no rows with the one before, unless there is only one."""
        size = len(self.rows.y)
        count = max(1, min(steps, size // LEAST_BATCH))
        if count != len(self._batches):
            self._batches = [self.rows.batch(size * k // count, size * (k + 1) // count) for k in range(count)]
        order = torch.randperm(count, generator=self.generator, device=self.generator.device).tolist()
        while True:
            yield from (self._batches[k] for k in order)
