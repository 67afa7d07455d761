"""Finds equal rows quickly. Reading a log uses this, so it must not import torch."""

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
