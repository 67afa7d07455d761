"""Row-wise steps on the pairwise loss (Jebara and Rostykus 2017, section 3.2): one row a step, an error per instrument.

A row adds z_i (x_i . v) to the held errors e, and takes x_i (z_i . e) from the move v. On average e then follows the
change that v makes to the moments, and v swings down the loss like a damped spring.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import ClassVar

import numpy as np
import torch
from torch import Tensor

from ivope.iv.sparse.csr import Sparse
from ivope.iv.sparse.descent import Epoch, Iterative, descend
from ivope.iv.sparse.pair_loss import PairLoss
from ivope.iv.sparse.sketch import Sketch, recency
from ivope.iv.sparse.standard import Standard
from ivope.numerics.compiled import kernel


@dataclass(frozen=True, kw_only=True)
class Rowwise(Iterative):
    """Each epoch is one pass over the sketch. What is dense (the full gradient, the damping) joins between batches.

    Attributes:
        rate: the step for a whole batch, in units of 1 / sqrt(the loss's greatest curvature).
    """

    name: ClassVar[str] = "rowwise"

    rate: float = 1.0

    def descent(self, loss: PairLoss, sketch: Callable[[], Sketch], generator: torch.Generator) -> Iterator[Epoch]:
        assert isinstance(loss.x_axes, Standard) and isinstance(loss.z_axes, Standard)
        x_mean, z_mean = ((axes.mean * axes.scale).numpy() for axes in (loss.x_axes, loss.z_axes))
        sample = sketch()
        x, z = _rescaled(sample.rows.x, loss.x_axes), _rescaled(sample.rows.z, loss.z_axes)
        sample.steps *= 0.6  # a row serves both sides, and so is noisier
        sample.rows, tick = sample.rows._replace(x=x, z=z), self.rate / sample.curvature**0.5

        def steps(epoch: Epoch, length: float) -> Tensor:
            count, gradient = sample.count(length), epoch.gradient.numpy()
            if count <= 2:
                return -epoch.gradient / sample.curvature
            move, force, errors = np.zeros_like(x_mean), np.zeros_like(x_mean), np.zeros_like(z_mean)
            mean = np.zeros_like(move)
            for run, batch in zip(range(1, count + 1), sample.batches(count), strict=False):
                kept = run / (run + 3)  # Nesterov's damping
                errors *= kept
                force = kept * (force + tick * (gradient + loss.ridge * move))
                move -= tick / 2 * force
                _steps(*batch.x.arrays, *batch.z.arrays, tick * batch.weight.numpy(), x_mean, z_mean, move, errors)
                move -= tick / 2 * force
                mean += recency(run) * (move - mean)
            return torch.from_numpy(mean)

        return descend(loss, steps)


def _rescaled(matrix: Sparse, axes: Standard) -> Sparse:
    values = axes.scale.float().numpy().take(matrix.columns)
    return replace(matrix, values=np.multiply(values, matrix.values, out=values))


@kernel
def _steps(x_starts, x_columns, x_values, z_starts, z_columns, z_values, weight, x_mean, z_mean, move, errors):  # type: ignore[no-untyped-def]
    # Rows are centred without being filled in: a multiple of each mean is owed, and paid at the end.
    x_square, z_square = (x_mean * x_mean).sum(), (z_mean * z_mean).sum()
    x_level, z_level, x_owed, z_owed = (x_mean * move).sum(), (z_mean * errors).sum(), 0.0, 0.0
    for row in range(len(weight)):
        x_first, x_last = np.uint64(x_starts[row]), np.uint64(x_starts[row + 1])
        z_first, z_last = np.uint64(z_starts[row]), np.uint64(z_starts[row + 1])
        x_dot = x_overlap = z_dot = z_overlap = 0.0
        for k in range(x_first, x_last):
            x_dot += x_values[k] * move[np.uint64(x_columns[k])]
            x_overlap += x_values[k] * x_mean[np.uint64(x_columns[k])]
        for k in range(z_first, z_last):
            z_dot += z_values[k] * errors[np.uint64(z_columns[k])]
            z_overlap += z_values[k] * z_mean[np.uint64(z_columns[k])]
        push = weight[row] * (x_dot - x_owed * x_overlap - x_level)
        pull = -weight[row] * (z_dot - z_owed * z_overlap - z_level)
        for k in range(z_first, z_last):
            errors[np.uint64(z_columns[k])] += push * z_values[k]
        for k in range(x_first, x_last):
            move[np.uint64(x_columns[k])] += pull * x_values[k]
        x_owed, z_owed = x_owed + pull, z_owed + push
        x_level, z_level = x_level + pull * (x_overlap - x_square), z_level + push * (z_overlap - z_square)
    move -= x_owed * x_mean
    errors -= z_owed * z_mean
