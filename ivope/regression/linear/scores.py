"""The covariance of the instruments' moments with a residual, summed by row or by cluster."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import scipy.sparse
import torch
from torch import Tensor

from ivope.iv.sparse import Rows, Shards, Standard
from ivope.regression.data.encoding import dense
from ivope.regression.linear.totals import Totals


@dataclass(frozen=True, eq=False)
class Residual:
    """x on_x - z on_z - y on_y in each row. `Residual.of` takes standardised coefficients."""

    on_x: Tensor
    on_z: Tensor | None
    on_y: float

    @classmethod
    def of(cls, totals: Totals, on_x: np.ndarray, on_y: float = 0.0, on_z: np.ndarray | None = None) -> "Residual":
        x_part = totals.x.lift(torch.from_numpy(on_x))
        x_part[-1] += on_y * totals.y_mean
        return cls(x_part, None if on_z is None else totals.z.lift(torch.from_numpy(on_z)), on_y)

    def __call__(self, rows: Rows) -> Tensor:
        values: Tensor = rows.x.times(self.on_x).sub_(rows.y, alpha=self.on_y)
        return values if self.on_z is None else values - rows.z.times(self.on_z)


@dataclass(frozen=True, eq=False)
class Scores:
    """The covariance of the mean of [z, 1] times a residual, for standardised z, with no small-sample correction.

    Attributes:
        ways: one matrix; or for two-way clusters one for each way, and one for their cells.
        nested: how many covariates are 0 outside one cluster.
    """

    ways: list[np.ndarray]
    nested: int = 0

    @classmethod
    def of(cls, totals: Totals, shards: Shards, residual: Residual) -> "Scores":
        if not totals.clustered:
            ways, nested = shards.sum(partial(_squared_scores, residual)), 0
        else:
            sums = cluster_sums(shards, partial(_cluster_scores, residual))
            ways = [dense(own.T @ own) for own in sums]
            covariates = np.flatnonzero(totals.z.live[totals.layout.z.width :]) + totals.layout.z.width
            nested = int(np.any([(own[:, covariates] != 0).sum(0) <= 1 for own in sums[:2]], 0).sum())
        for way in ways:
            way /= totals.weight**2
            for side in (way, way.T):
                side[:-1] = (side[:-1] - np.outer(totals.z.mean.numpy(), side[-1])) * totals.z.scale.numpy()[:, None]
        return cls(ways, nested)

    @property
    def matrix(self) -> np.ndarray:
        return combined(self.ways)


def combined(ways: list[np.ndarray]) -> np.ndarray:
    """Two ways both count the pairs of rows in one cell (Cameron, Gelbach and Miller 2011)."""
    return ways[0] if len(ways) == 1 else ways[0] + ways[1] - ways[2]


def lifted(axes: Standard, matrix: np.ndarray) -> np.ndarray:
    """`Standard.lift` on each column: `[width, k]` to `[width + 1, k]`."""
    scaled = axes.scale.numpy()[:, None] * matrix
    return np.vstack([scaled, -axes.mean.numpy() @ scaled])


def times(side: Any, matrix: np.ndarray) -> np.ndarray:
    """`[n, k]`: the rows of x or z, with their column of ones, times `[width + 1, k]`."""
    columns = [side.times(torch.from_numpy(column.copy())).numpy() for column in matrix.T]
    return np.reshape(columns, (len(columns), len(side))).T


def cluster_sums(shards: Shards, work: Callable[[Rows], list[Any]]) -> list[Any]:
    """Adds up the matrices that `work` gives for each piece, which have a row for each cluster met so far."""
    parts = shards.map(work)
    totals = next(parts)
    for more in parts:
        totals = [_padded(total, own) + _padded(own, total) for total, own in zip(totals, more, strict=True)]
    return totals


def _padded(matrix: Any, other: Any) -> Any:
    if isinstance(matrix, np.ndarray) and isinstance(other, np.ndarray):
        return np.pad(matrix, ((0, max(len(other) - len(matrix), 0)), (0, 0)))
    matrix = scipy.sparse.csr_array(matrix)
    matrix.resize(max(matrix.shape[0], other.shape[0]), matrix.shape[1])
    return matrix


def _squared_scores(residual: Residual, rows: Rows) -> list[np.ndarray]:
    squares = residual(rows).mul_(rows.weight).square_()
    sums = np.pad(rows.z.products(rows.z, squares).numpy(), (0, 1))
    sums[-1] = sums[:, -1] = rows.z.transposed_times(squares).numpy()
    return [sums]


def _cluster_scores(residual: Residual, rows: Rows) -> list[Any]:
    assert rows.cluster is not None
    scores = residual(rows).mul_(rows.weight)
    return [rows.z.group_sums(scores, way) for way in rows.cluster.T]
