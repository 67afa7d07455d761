"""Columns as the standardised points that nonlinear estimators take."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
import scipy.linalg
import torch

from ivope.iv.features import nystrom, orthonormal
from ivope.iv.networks import generator_for
from ivope.iv.scaled import in_chunks
from ivope.iv.whitening import MAX_DIMENSIONS, Whitener, chunks, spread_rows
from ivope.regression.encoding import dense

# Up to this many columns keep their own axes, so that a kernel can have a length for each.
FEW_COLUMNS = 16
COMPONENTS = 384
REDUCTION_ROWS = 20_000


@dataclass(frozen=True, eq=False)
class OnDense:
    """A function of points, on rows of x beside covariates. A block with no map is passed as it is."""

    maps: list[Whitener | None]
    widths: list[int]
    function: Any

    def points(self, matrix: Any) -> np.ndarray:
        def piece(rows: np.ndarray) -> np.ndarray:
            blocks = np.split(rows, np.cumsum(self.widths)[:-1], axis=1)
            return np.hstack([own(b) if own else b for own, b in zip(self.maps, blocks, strict=True)], dtype=np.float32)

        return np.concatenate([piece(dense(matrix[part])) for part in chunks(*matrix.shape)])

    def __call__(self, matrix: Any) -> np.ndarray:
        return np.asarray(self.function(self.points(matrix)))[:, 0]


def standardiser(values: np.ndarray, shape: tuple[int, ...]) -> Whitener:
    if values.shape[1] <= FEW_COLUMNS:
        mean, scale = _moments(values, False)
        return Whitener(mean, np.diag(scale)[:, (scale > 0) | (not scale.any())])
    mean, axes = _components(values, shape, MAX_DIMENSIONS)
    # Together the components count for as much as a few columns, and each in proportion to its spread.
    spread = np.std((values[spread_rows(len(values), 2000)] - mean) @ axes, axis=0)
    return Whitener(mean, axes * (FEW_COLUMNS / max(np.square(spread).sum(), 1e-300)) ** 0.5)


def reducer(x: np.ndarray, shape: tuple[int, ...], z: np.ndarray) -> tuple[Whitener, bool]:
    """The directions of a wide treatment that the points `z` predict, and whether any beats chance.

    In the other directions nothing identifies the function, and it is taken to be flat. Each direction is scaled by its
    signal over its noise.
    """
    some = spread_rows(len(x), REDUCTION_ROWS)
    count = max(2, min(COMPONENTS, len(some) // 12))
    mean, axes = _components(x, shape, count)
    scores = Whitener(mean, axes)(x[some]).astype(np.float64)
    scores -= scores.mean(0)
    points = torch.from_numpy(z[some])
    kernel = nystrom(points[torch.randperm(len(some), generator=generator_for(0, points.device))], count // 2 + 1)
    tests = in_chunks(orthonormal(kernel.raw, points, count), points)[:, 1:].double().numpy()
    explained, total = scores.T @ tests / len(some), scores.T @ scores / len(some)
    shares, directions = scipy.linalg.eigh(explained @ explained.T, total + 1e-9 * total.max() * np.eye(len(total)))
    chance = (len(total) ** 0.5 + tests.shape[1] ** 0.5) ** 2 / len(some)
    keep = np.argsort(-shares)[: np.clip((shares > 1.2 * chance).sum(), 1, FEW_COLUMNS)]
    odds = shares[keep].clip(1e-9, 0.999) / (1 - shares[keep].clip(max=0.999))
    return Whitener(mean, axes @ directions[:, keep] * odds / odds[0]), bool(shares[keep[0]] > 1.2 * chance)


def _moments(values: np.ndarray, pixels: bool) -> tuple[np.ndarray, np.ndarray]:
    """Each column's mean, and its inverse spread, or 0 if it has none. Pixels share one unit."""
    mean = values.mean(0, dtype=np.float64)
    variance = sum(np.square(values[part] - mean).sum(0) for part in chunks(*values.shape)) / len(values)
    varies = values.max(0) > values.min(0)
    return mean, varies / np.sqrt(np.where(varies, variance.max() if pixels else variance, 1))


def _components(values: np.ndarray, shape: tuple[int, ...], count: int) -> tuple[np.ndarray, np.ndarray]:
    """The mean, and the leading principal axes of the standardised columns, by subspace iteration."""
    values = values[spread_rows(len(values), min(REDUCTION_ROWS, 2**26 // values.shape[1]))]
    mean, scale = _moments(values, len(shape) > 1 or _is_image(values))
    standard = torch.from_numpy(Whitener(mean, scale)(values))
    basis = torch.randn(values.shape[1], min(count + 16, *values.shape), generator=generator_for(0, standard.device))
    for _ in range(3):
        basis = torch.linalg.qr(standard.T @ (standard @ basis)).Q
    _, sizes, turn = torch.linalg.svd((standard @ basis).double(), full_matrices=False)
    kept = max(1, min(count, int((sizes > 1e-4 * sizes[0]).sum())))
    return mean, scale[:, None] * (basis.double() @ turn[:kept].T).numpy()


def _is_image(values: np.ndarray) -> bool:
    """Whether the rows are flattened squares, in which a pixel is like the one below it."""
    side = math.isqrt(values.shape[1])
    if side < 8 or side**2 != values.shape[1]:
        return False
    centred = values[:1000] - values[:1000].mean(0)
    return bool((centred[:, side:] * centred[:, :-side]).sum() > 0.2 * np.square(centred).sum())
