"""Columns as the standardised points that nonlinear estimators take."""

import itertools
import math
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from ivope.iv import nystrom, orthonormal
from ivope.numerics.chunks import chunks, in_chunks
from ivope.numerics.whitening import MAX_DIMENSIONS, Whitener, principal_axes
from ivope.regression.data.encoding import dense

# Up to this many columns keep their own axes, so that a kernel can have a length for each.
FEW_COLUMNS = 16
COMPONENTS = 800
JOINT_TESTS = 200
NOISE_SHARE = 0.7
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
    """Columns keep their own axes, and only an image is reduced. Together they count for as much as a few columns."""
    if values.shape[1] > FEW_COLUMNS and _is_image(values, shape):
        image, variance = principal_axes(values, MAX_DIMENSIONS, one_unit=True)
        return Whitener(image.mean, image.matrix * (FEW_COLUMNS / max(variance.sum(), 1e-300)) ** 0.5)
    standard = Whitener.standardising(values)
    scale = standard.matrix
    if len(scale) > FEW_COLUMNS:
        return Whitener(standard.mean, scale * (FEW_COLUMNS / max(int(np.count_nonzero(scale)), FEW_COLUMNS)) ** 0.5)
    return Whitener(standard.mean, np.diag(scale)[:, (scale > 0) | (not scale.any())])


def reducer(x: np.ndarray, shape: tuple[int, ...], z: np.ndarray, y: np.ndarray) -> tuple[Whitener, bool]:
    """The directions of a wide treatment that the points `z` predict, and whether any beats chance.

    In the other directions nothing identifies the function, and it is taken to be flat. First comes the direction that
    each instrument predicts best, then those that they predict together. Those that y does not need are dropped.
    """
    some = np.random.default_rng(0).permutation(len(x))[:REDUCTION_ROWS]
    count = max(2, min(COMPONENTS, len(some) // 12))
    components, _ = principal_axes(x, count, one_unit=_is_image(x, shape))
    mean, axes, scores = components.mean, components.matrix, components(x[some]).astype(np.float64)
    scores -= scores.mean(0)
    variance, turn = np.linalg.eigh(scores.T @ scores / len(some))
    variance = variance.clip(min=1e-9 * variance[-1])
    turn /= np.sqrt(variance)
    white, joint = scores @ turn, _smooth_functions(z[some], min(count // 2 + 1, JOINT_TESTS))
    found, moved = np.zeros((len(turn), 0)), False
    singles = [_smooth_functions(column[:, None], 12) for column in z[some].T[: FEW_COLUMNS // 2]]
    for tests in [*singles, joint]:
        explained = white.T @ tests / len(some)
        directions, sizes, _ = np.linalg.svd(explained - found @ (found.T @ explained), full_matrices=False)
        beats_chance = sizes > 1.1 * (len(turn) ** 0.5 + tests.shape[1] ** 0.5) / len(some) ** 0.5
        most = FEW_COLUMNS - found.shape[1] if tests is joint else 1
        found, moved = np.hstack([found, directions[:, beats_chance][:, :most]]), moved or bool(beats_chance.any())
    if not moved:
        return Whitener(mean, axes @ turn @ directions[:, :1]), False
    found = found[:, _needed(white @ found, joint / len(some) ** 0.5, y[some])]
    # Noise in x shrinks each faint component's weight, as it does any slope. The faintest one shows its size.
    found /= (1 - NOISE_SHARE * variance[0] / variance)[:, None]
    return Whitener(mean, axes @ turn @ found / np.linalg.norm(found, axis=0)), True


def _needed(scores: np.ndarray, tests: np.ndarray, y: np.ndarray) -> list[int]:
    """Columns of `scores`, added in turn while what z predicts of them, and of their products, lowers y's BIC.

    Each row's prediction leaves that row out, or the confounder would leak in and make useless columns look good.
    """
    own = np.square(tests).sum(1, keepdims=True).clip(max=0.9)

    def criterion(chosen: list[int]) -> float:
        pairs = itertools.combinations_with_replacement(chosen, 2)
        # Products are formed only among the first few, to keep the cost down.
        products = [scores[:, i] * scores[:, j] for i, j in pairs if i == j or {i, j} <= set(chosen[:3])]
        terms = np.column_stack([scores[:, chosen], *products])
        terms -= terms.mean(0)
        predicted = (tests @ (tests.T @ terms) - own * terms) / (1 - own)
        left = y - y.mean() - predicted @ np.linalg.lstsq(predicted, y - y.mean())[0]
        return float(len(y) * np.log(left @ left + 1e-300) + terms.shape[1] * np.log(len(y)))

    chosen: list[int] = []
    least = np.inf
    while len(chosen) < scores.shape[1]:
        value, column = min((criterion([*chosen, k]), k) for k in range(scores.shape[1]) if k not in chosen)
        if value >= least:
            break
        chosen, least = [*chosen, column], value
    return chosen


def _smooth_functions(z: np.ndarray, count: int) -> np.ndarray:
    """Orthonormal kernel features of points in random order."""
    points = torch.from_numpy(np.ascontiguousarray(z))
    return in_chunks(orthonormal(nystrom(points, count).raw, points, count + 1), points)[:, 1:].double().numpy()


def _is_image(values: np.ndarray, shape: tuple[int, ...]) -> bool:
    """Whether the rows are grids, or flattened squares in which a pixel is like the one below it."""
    if len(shape) > 1:
        return True
    side = math.isqrt(values.shape[1])
    if side < 8 or side**2 != values.shape[1]:
        return False
    centred = values[:1000] - values[:1000].mean(0)
    return bool((centred[:, side:] * centred[:, :-side]).sum() > 0.2 * np.square(centred).sum())
