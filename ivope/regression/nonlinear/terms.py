"""Simple functions of one or two columns, and weighted sums of them.

A factor is (column, kind, centre, scale): a function of u = (column - centre) / scale. A term is the product of two
factors, and an array of terms is `[m, 2, 4]`. The kinds' numbers are part of the stored format.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass

import numpy as np

from ivope.numerics.chunks import chunks
from ivope.regression.data.encoding import dense

Factor = tuple[float, float, float, float]

ONE, LINEAR, CLIPPED, SQUARE, CUBE, HINGE, STEP, SIGMOID = range(8)
NO_FACTOR: Factor = (-1, ONE, 0, 1)
# Powers and products are held level beyond this many standard deviations, so that no outlier decides them.
REACH = 4.0
_KINDS: list[Callable[[np.ndarray], np.ndarray]] = [
    np.ones_like,
    lambda u: u,
    lambda u: u.clip(-REACH, REACH),
    lambda u: u.clip(-REACH, REACH) ** 2,
    lambda u: u.clip(-REACH, REACH) ** 2 * u.clip(-REACH, REACH),
    lambda u: np.maximum(u, 0),
    lambda u: u > 0,
    np.tanh,
]


def singles(factors: Iterable[Factor]) -> np.ndarray:
    return np.array([(factor, NO_FACTOR) for factor in factors], float).reshape(-1, 2, 4)


def standard(matrix: np.ndarray, column: int, kind: int) -> Factor:
    return column, kind, float(matrix[:, column].mean()), float(matrix[:, column].std()) or 1.0


def lines(matrix: np.ndarray) -> np.ndarray:
    """A constant, and each column."""
    return singles([NO_FACTOR, *(standard(matrix, column, LINEAR) for column in range(matrix.shape[1]))])


def knots(values: np.ndarray, count: int) -> np.ndarray:
    """At most `count`, at even quantiles, each midway between two distinct values."""
    if len(distinct := np.unique(values)) < 2:
        return distinct[:0]
    below = np.searchsorted(distinct, np.quantile(values, (np.arange(count) + 1) / (count + 1), method="lower"))
    below = np.unique(below.clip(max=len(distinct) - 2))
    return np.asarray(distinct[below] + distinct[below + 1]) / 2


def evaluated(terms: np.ndarray, matrix: np.ndarray) -> np.ndarray:
    """`[n, m]`."""
    columns, values = np.ascontiguousarray(matrix.T, float), np.ones((len(terms), len(matrix)))
    for own, term in zip(values, terms.tolist(), strict=True):
        for column, kind, centre, scale in term:
            if kind != ONE:
                own *= _KINDS[int(kind)]((columns[int(column)] - centre) / scale)
    return values.T


def moved(terms: np.ndarray, places: int) -> np.ndarray:
    """The same terms, for a matrix with so many more columns in front."""
    return np.asarray(terms + (terms[..., 1:2] != ONE) * [places, 0, 0, 0])


@dataclass(frozen=True, eq=False)
class Expansion:
    """`coef` is `[m]`, or `[m, k]` for k functions."""

    terms: np.ndarray
    coef: np.ndarray

    def __call__(self, matrix: np.ndarray) -> np.ndarray:
        parts = chunks(matrix.shape[0], len(self.terms))
        return np.concatenate([evaluated(self.terms, dense(matrix[part])) @ self.coef for part in parts])
