"""Whitening of points, which makes fits blind to units and to constant or duplicated columns."""

from dataclasses import dataclass

import numpy as np

from ivope.numerics.chunks import chunks
from ivope.numerics.sampling import spread_rows

SAMPLE_ROWS = 100_000
# The principal components that stand for an image. No other column is ever cut.
MAX_DIMENSIONS = 64
# More columns than this are only standardised, as their principal axes cost too much.
MOST_ROTATED = 512
# Variances of principal components, after each column is standardised.
NULL_VARIANCE = 1e-9
VARIANCE_FLOOR = 0.02


@dataclass(frozen=True, eq=False)
class Whitener:
    """The affine map (points - mean) @ matrix. A `matrix` of one axis stands for a diagonal one."""

    mean: np.ndarray
    matrix: np.ndarray

    @classmethod
    def standardising(cls, points: np.ndarray, one_unit: bool = False) -> "Whitener":
        """Each column to mean 0 and variance 1, or to 0 if it is constant.

        With `one_unit` all share the largest scale, so that the faint noise of an image's background stays faint.
        """
        mean = points.mean(0, dtype=np.float64)
        variance = np.sum([np.square(points[part] - mean).sum(0) for part in chunks(*points.shape)], 0) / len(points)
        varies = points.max(0) > points.min(0)
        return cls(mean, varies / np.sqrt(np.where(varies, variance.max() if one_unit else variance, 1)))

    @classmethod
    def of(cls, points: np.ndarray, pixels: np.ndarray | None = None) -> "Whitener":
        """Onto every principal component of the standardised columns, but only the leading ones of the `pixels`."""
        if pixels is None or not pixels.any():
            return cls._of_numbers(points)
        image, variance = principal_axes(points, MAX_DIMENSIONS, one_unit=True, columns=pixels)
        mean, matrix = np.zeros(len(pixels)), np.zeros((len(pixels), image.size))
        mean[pixels], matrix[pixels] = image.mean, image.matrix / np.sqrt(np.maximum(variance, 1.0))
        if pixels.all():
            return cls(mean, matrix)
        rest = cls._of_numbers(points[:, ~pixels])
        beside = np.zeros((len(pixels), rest.size))
        mean[~pixels], beside[~pixels] = rest.mean, rest.matrix if rest.matrix.ndim == 2 else np.diag(rest.matrix)
        return cls(mean, np.hstack([beside, matrix]))

    @classmethod
    def _of_numbers(cls, points: np.ndarray) -> "Whitener":
        standard, width = cls.standardising(points), points.shape[1]
        if width > MOST_ROTATED:
            return standard
        sample = (points[spread_rows(len(points), min(SAMPLE_ROWS, 2**24 // width))] - standard.mean) * standard.matrix
        variance, axes = np.linalg.eigh(sample.T @ sample / len(sample))
        keep = np.argsort(-variance)[: max(1, (variance > NULL_VARIANCE).sum())]
        # The floor keeps nearly null directions, which are mostly noise, from being blown up.
        sizes = np.sqrt(np.maximum(variance[keep], VARIANCE_FLOOR))
        return cls(standard.mean, standard.matrix[:, None] * axes[:, keep] / sizes)

    @property
    def size(self) -> int:
        return self.matrix.shape[-1]

    def __call__(self, points: np.ndarray) -> np.ndarray:
        """`[n, d]` to float32 `[n, size]`."""
        whitened = np.empty((len(points), self.size), np.float32)
        for part in chunks(len(points), points.shape[1]):
            centred = points[part] - self.mean
            whitened[part] = centred @ self.matrix if self.matrix.ndim == 2 else centred * self.matrix
        return whitened


def principal_axes(
    points: np.ndarray, count: int, one_unit: bool, columns: np.ndarray | slice = slice(None)
) -> tuple[Whitener, np.ndarray]:
    """The map onto at most `count` leading principal components of the standardised `columns`, and their variances."""
    sample = points[spread_rows(len(points), min(20_000, 2**26 // points.shape[1]))][:, columns]
    standard = Whitener.standardising(sample, one_unit)
    # Imported late, as few logs need it. torch's would draw from the global generator, which threads share.
    from sklearn.utils.extmath import randomized_svd

    _, sizes, axes = randomized_svd(
        standard(sample), count, n_oversamples=16, n_iter=2, power_iteration_normalizer="QR", random_state=0
    )
    kept = max(1, int((sizes > 1e-4 * sizes[0]).sum()))
    variance = np.square(sizes[:kept], dtype=np.float64) / len(sample)
    return Whitener(standard.mean, standard.matrix[:, None] * axes[:kept].T), variance
