"""Features of a state, for linear models and for tables."""

import itertools
import math
from dataclasses import dataclass, replace

import numpy as np

from ivope.numerics.hashing import Distinct, fingerprints

CLIP = 6.0  # standard deviations
MOST_LEVELS = 64  # of one column; trees see the rarer ones
MOST_CENTRES = 96


@dataclass(frozen=True, eq=False)
class Basis:
    """A constant, standardised numbers and indicators of categories; then products of numbers, or Gaussian bumps.

    Attributes:
        column, level: each linear feature's column, and the code that it indicates, or -1 for a number.
        products: for each degree from 2, the linear features `[terms, degree]` that are multiplied.
        centres, whitener: the bumps' places, and what makes them Nystrom features.
    """

    column: np.ndarray
    level: np.ndarray
    mean: np.ndarray
    scale: np.ndarray
    products: tuple[np.ndarray, ...] = ()
    centres: np.ndarray | None = None
    whitener: np.ndarray | None = None

    @classmethod
    def linear(cls, x: np.ndarray, levels: np.ndarray, target: np.ndarray, most: int) -> "Basis":
        """Past `most` features, those are kept that correlate most with `target` `[n, k]`."""
        pairs = []
        for column in np.flatnonzero(np.ptp(x, axis=0) > 0):
            codes = np.array([-1])
            if levels[column]:
                codes, counts = np.unique(x[:, column], return_counts=True)
                codes = codes[np.argsort(-counts, kind="stable")[: min(MOST_LEVELS, (counts > 4).sum())]]
            pairs += [(column, int(code)) for code in codes]
        column, level = np.array(pairs, int).reshape(-1, 2).T
        rows = slice(None, None, 1 + len(x) * len(column) // 2**24)
        raw = cls(column, level, np.zeros(0), np.zeros(0))._raw(x[rows]).astype(np.float64)
        mean, spread = raw.mean(0), raw.std(0)
        spread[spread == 0] = 1
        relevance = np.square((raw - mean).T @ target[rows]).sum(1) / spread**2
        kept = np.sort(np.argsort(-relevance, kind="stable")[:most])
        return cls(column[kept], level[kept], mean[kept], np.where(level < 0, spread, 0.5)[kept])

    def curved(self, x: np.ndarray, most: int, rng: np.random.Generator) -> "Basis":
        """With up to `most` features in all: squares and cubes where they fit, and bumps where they do not."""
        numbers, room, products = np.flatnonzero(self.level < 0), most - 1 - len(self.column), []
        for degree in (2, 3):
            if 0 < (count := math.comb(len(numbers) + degree - 1, degree)) <= room:
                products.append(np.array(list(itertools.combinations_with_replacement(numbers, degree))))
                room -= count
        count = min(room, MOST_CENTRES, len(x) // 4)
        if count < 8 or not len(self.column) or (len(products) == 2 and len(numbers) > 3):
            return replace(self, products=tuple(products))
        centres = np.unique(self.standard(x[rng.choice(len(x), count, replace=False)]), axis=0)
        values, vectors = np.linalg.eigh(_bumps(centres, centres).astype(np.float64))
        kept = values > 1e-4 * values[-1]
        whitener = (vectors[:, kept] / np.sqrt(values[kept])).astype(np.float32)
        return replace(self, products=tuple(products), centres=centres, whitener=whitener)

    @property
    def groups(self) -> np.ndarray:
        """A number for each feature, shared by those of one kind. The constant's is 0."""
        sizes = [len(terms) for terms in self.products] + [0 if self.whitener is None else self.whitener.shape[1]]
        kinds = np.r_[0, np.where(self.level < 0, 1, 2), np.repeat(3 + np.arange(len(sizes)), sizes)]
        return np.unique(kinds, return_inverse=True)[1]

    def standard(self, x: np.ndarray) -> np.ndarray:
        """The linear features alone."""
        raw = self._raw(x)
        kind = np.result_type(raw, np.float32)
        return ((raw - self.mean.astype(kind)) / self.scale.astype(kind)).astype(np.float32).clip(-CLIP, CLIP)

    def __call__(self, x: np.ndarray) -> np.ndarray:
        """float32 `[n, features]`."""
        linear = self.standard(x)
        blocks = [np.ones((len(x), 1), np.float32), linear]
        blocks += [math.prod(linear[:, factor] for factor in terms.T) for terms in self.products]  # type: ignore[misc]
        if self.centres is not None:
            blocks.append(_bumps(linear, self.centres) @ self.whitener)
        return np.concatenate(blocks, axis=1)

    def _raw(self, x: np.ndarray) -> np.ndarray:
        raw, coded = x.take(self.column, axis=1), self.level >= 0
        return np.where(coded, raw == self.level.astype(raw.dtype), raw) if coded.any() else raw


def by_action(y: np.ndarray, action: np.ndarray, count: int) -> np.ndarray:
    """A target `[n, 1 + A]` for `Basis.linear`: y, and y under each action, scaled to be equally noisy."""
    target, centred = np.zeros((len(y), 1 + count), np.float32), (y - y.mean()) / (y.std() or 1)
    target[:, 0] = centred
    target[np.arange(len(y)), 1 + action] = centred * np.sqrt(len(y) / np.bincount(action)[action]) / count**0.25
    return target


def _bumps(points: np.ndarray, centres: np.ndarray) -> np.ndarray:
    squares = np.square(points).sum(1)[:, None] - 2 * points @ centres.T + np.square(centres).sum(1)
    return np.exp(-squares / max(float(centres.var(0).sum()), 1e-6))


class Cells(Distinct):
    """The distinct states of a log in which states recur."""

    @classmethod
    def of(cls, x: np.ndarray) -> "Cells | None":
        keys = np.unique(fingerprints(x))
        return cls(keys) if len(keys) <= len(x) / 4 else None
