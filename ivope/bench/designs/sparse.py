"""Synthetic sparse IV problems, after Jebara and Rostykus (2017, section 5).

The noise of `as-printed` is the paper's, which holds the instruments. That of `valid` and `million-columns` is the part
of x that z does not explain, and that of `advertising` the odd-numbered ones among five random treatments, each plus a
standard normal.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import scipy.sparse

SHARD_ROWS = 500_000
OWNED = 8

Piece = dict[str, Any]


@dataclass(frozen=True)
class SparseDesign:
    kind: str
    rows: int
    treatments: int
    instruments: int
    density: float = 1.0

    def truth(self, seed: int) -> np.ndarray:
        return np.random.default_rng([seed, 0]).normal(size=self.treatments)

    def pieces(self, seed: int) -> Iterator[Piece]:
        """x, z and y, some rows at a time."""
        theta, shared = self.truth(seed), np.random.default_rng([seed, 1])
        draw = _advertising(self) if self.kind == "advertising" else _paper(self, shared)
        for index, start in enumerate(range(0, self.rows, SHARD_ROWS)):
            x, z, noise = draw(min(SHARD_ROWS, self.rows - start), np.random.default_rng([seed, 2, index]))
            yield {"x": x, "z": z, "y": x @ theta + noise}

    def whole(self, seed: int) -> Piece:
        pieces = list(self.pieces(seed))
        x, z = (scipy.sparse.vstack([piece.pop(name) for piece in pieces], "csr") for name in "xz")
        return {"x": x, "z": z, "y": np.concatenate([piece["y"] for piece in pieces])}


DESIGNS = {
    "valid": SparseDesign("valid", 10**6, 1000, 1000),
    "as-printed": SparseDesign("printed", 10**6, 1000, 1000),
    "advertising": SparseDesign("advertising", 15 * 10**6, 130_000, 16_000),
    "million-columns": SparseDesign("uncorrelated", 10**7, 10**6, 10**6),
}

Draw = Callable[[int, np.random.Generator], tuple[Any, Any, np.ndarray]]


def _bernoulli(rows: int, columns: int, chance: float, rng: np.random.Generator) -> scipy.sparse.csr_array:
    """By the gaps between its ones."""
    expected = rows * columns * chance
    places = rng.geometric(chance, int(expected + 8 * expected**0.5 + 20)).cumsum() - 1
    starts = np.searchsorted(places, np.arange(rows + 1) * columns).astype(np.int32)
    parts = np.ones(starts[-1], np.float32), (places[: starts[-1]] % columns).astype(np.int32), starts
    return scipy.sparse.csr_array(parts, (rows, columns))


def _paper(design: SparseDesign, shared: np.random.Generator) -> Draw:
    size, links = design.instruments, 0.0 if design.kind == "uncorrelated" else 0.2
    mixing = scipy.sparse.eye_array(size, dtype=np.float32) + _bernoulli(size, size, 0.2 / size, shared)

    def draw(rows: int, rng: np.random.Generator) -> tuple[Any, Any, np.ndarray]:
        z = _bernoulli(rows, size, design.density * 10 / (1 + links) / size, rng)
        z.data = rng.standard_normal(z.nnz, np.float32)
        z, others = (
            (z @ mixing).sorted_indices() if links else z,
            _bernoulli(rows, size, design.density * 5 / size, rng),
        )
        if design.kind == "printed":
            noise = 0.1 * (0.05 * z.sum(1) + 0.95 * size**0.5 * rng.normal(size=rows))
        else:
            noise = np.diff(others.indptr) - design.density * 5 + rng.normal(size=rows)
        return (z + others) * np.float32(0.5), z, noise

    return draw


def _advertising(design: SparseDesign) -> Draw:
    running = np.cumsum(1 / np.arange(1, design.instruments + 1))
    # A table of the inverse distribution is far quicker than a search for each draw.
    by_rank = np.searchsorted(running, (np.arange(2**23) + 0.5) / 2**23 * running[-1]).astype(np.int32)

    def ones(columns: np.ndarray, width: int) -> scipy.sparse.csr_array:
        starts = np.arange(0, columns.size + 1, columns.shape[1], dtype=np.int32)
        parts = np.ones(columns.size, np.float32), np.sort(columns).ravel(), starts
        matrix = scipy.sparse.csr_array(parts, (len(columns), width))
        matrix.sum_duplicates()
        matrix.data[:] = 1
        return matrix

    def draw(rows: int, rng: np.random.Generator) -> tuple[Any, Any, np.ndarray]:
        shown = by_rank[rng.integers(2**23, size=(rows, 16))]
        waiting = np.arange(rows)
        while len(waiting):  # an instrument drawn twice in a row is drawn again
            own = np.sort(shown[waiting])
            repeats = own[:, 1:] == own[:, :-1]
            own[:, 1:][repeats] = by_rank[rng.integers(2**23, size=repeats.sum())]
            shown[waiting], waiting = own, waiting[repeats.any(1)]
        owned = rng.permuted(shown, axis=1)[:, :8] * OWNED + rng.integers(OWNED, size=(rows, 8), dtype=np.int32)
        random = rng.integers(design.treatments, size=(rows, 5), dtype=np.int32)
        noise = (random % 2).sum(1) - 2.5 + rng.normal(size=rows)
        return ones(np.hstack([owned, random]), design.treatments), ones(shown, design.instruments), noise

    return draw
