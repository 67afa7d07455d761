"""Whitening of points, which makes fits blind to units and to constant or duplicated columns."""

from dataclasses import dataclass

import numpy as np

from ivope.numerics.chunks import chunks
from ivope.numerics.sampling import spread_rows

SAMPLE_ROWS = 100_000
MAX_DIMENSIONS = 64
# Variances of principal components, after each column is standardised.
NULL_VARIANCE = 1e-9
VARIANCE_FLOOR = 0.02


@dataclass(frozen=True, eq=False)
class Whitener:
    """An affine map onto the leading principal components of the standardised columns.

    A `matrix` of one axis stands for a diagonal one.
    """

    mean: np.ndarray
    matrix: np.ndarray

    @classmethod
    def of(cls, points: np.ndarray, pixels: np.ndarray | None = None) -> "Whitener":
        """Columns marked in `pixels` share one scale, so that a background's faint noise stays faint."""
        width = points.shape[1]
        mean = points.mean(0, dtype=np.float64)
        squares = sum(np.square(points[part] - mean).sum(0) for part in chunks(len(points), width))
        varies = points.max(0) > points.min(0)
        floor = VARIANCE_FLOOR
        if pixels is not None and pixels.any():
            squares, floor = np.where(pixels, np.max(squares, where=pixels, initial=0), squares), 1.0
        inverse_scale = varies / np.where(varies, np.sqrt(squares / len(points)), 1)
        sample = (points[spread_rows(len(points), min(SAMPLE_ROWS, 2**24 // width))] - mean) * inverse_scale
        if width <= len(sample):
            variance, axes = np.linalg.eigh(sample.T @ sample / len(sample))
        else:
            variance, rows = np.linalg.eigh(sample @ sample.T / len(sample))
            axes = sample.T @ rows / np.sqrt(np.maximum(variance, NULL_VARIANCE) * len(sample))
        keep = np.argsort(-variance)[: np.clip((variance > NULL_VARIANCE).sum(), 1, MAX_DIMENSIONS)]
        # The floor keeps nearly null directions, which are mostly noise, from being blown up.
        return cls(mean, inverse_scale[:, None] * axes[:, keep] / np.sqrt(np.maximum(variance[keep], floor)))

    @property
    def size(self) -> int:
        return self.matrix.shape[-1]

    def __call__(self, points: np.ndarray) -> np.ndarray:
        """`[n, d]` to float32 `[n, size]`."""
        white = np.empty((len(points), self.size), np.float32)
        for part in chunks(len(points), points.shape[1]):
            centred = points[part] - self.mean
            white[part] = centred @ self.matrix if self.matrix.ndim == 2 else centred * self.matrix
        return white
