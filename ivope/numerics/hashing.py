"""Finds equal rows quickly. Reading a log uses this, so it must not import torch."""

from dataclasses import dataclass

import numpy as np


def fingerprints(points: np.ndarray) -> np.ndarray:
    """A 64-bit hash of each row's values."""
    salts = np.random.default_rng(0).integers(2**63, size=points.shape[1], dtype=np.uint64) * 2 + 1
    hashes = np.empty(len(points), np.uint64)
    step = max(16, 2**16 // max(points.shape[1], 1))
    for part in (slice(start, start + step) for start in range(0, len(points), step)):
        bits = (points[part].astype(np.float64) + 0.0).view(np.uint64)  # adding 0 turns -0 into 0
        hashes[part] = (bits ^ (bits >> 32)) @ salts
    return hashes


@dataclass(frozen=True, eq=False)
class Distinct:
    """Numbers the distinct rows by their sorted fingerprints. One more number stands for all unseen rows."""

    keys: np.ndarray

    def __len__(self) -> int:
        return len(self.keys) + 1

    def __call__(self, points: np.ndarray) -> np.ndarray:
        return self.numbers(fingerprints(points))

    def numbers(self, keys: np.ndarray) -> np.ndarray:
        places = np.searchsorted(self.keys, keys).clip(max=len(self.keys) - 1)
        return np.where(self.keys[places] == keys, places, len(self.keys))
