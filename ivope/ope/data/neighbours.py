"""Finds rows that are like other rows, to fill in what a log does not show."""

import numpy as np

from ivope.numerics.hashing import fingerprints

_PAIRS = 5 * 10**7  # distances computed in all, as far as `_LEAST_POOL` allows
_LEAST_POOL = 1000
_MOST_COLUMNS = 64
_CODE_COLUMNS = 6
_FEW_VALUES = 50


def like_rows(queries: np.ndarray, pool: np.ndarray, levels: np.ndarray, pairs: float = _PAIRS) -> np.ndarray:
    """For each query [m, d], a row of `pool` [n, d]: an equal one, or else the nearest of a sample.

    Equal rows are handed out in turn, in random order. `levels` [d] is nonzero for columns of category codes.
    """
    rng = np.random.default_rng(0)
    shuffled = rng.permutation(len(pool))
    hashes, wanted = fingerprints(pool)[shuffled], fingerprints(queries)
    order = np.argsort(hashes, kind="stable")
    first, stop = (np.searchsorted(hashes[order], wanted, side) for side in ("left", "right"))
    turn = np.argsort(np.argsort(wanted, kind="stable"))
    found = shuffled[order[np.minimum(first + turn % np.maximum(stop - first, 1), len(pool) - 1)]]
    if len(rest := np.flatnonzero(first == stop)):
        sample = shuffled[: max(_LEAST_POOL, int(pairs / len(rest)))]
        points = _embedded(np.concatenate([pool[sample], queries[rest]]), levels, rng)
        known, asked = points[: len(sample)], points[len(sample) :]
        halves, step = np.square(known).sum(1) / 2, max(1, 2**18 // len(sample))
        for start in range(0, len(rest), step):
            found[rest[start : start + step]] = sample[(asked[start : start + step] @ known.T - halves).argmax(1)]
    return found


def _embedded(points: np.ndarray, levels: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Standardised numbers, and a random direction for each category."""
    numbers = points[:, levels == 0]
    numbers = (numbers - numbers.mean(0)) / np.where(np.ptp(numbers, axis=0) > 0, numbers.std(0), 1)
    directions = [
        rng.normal(size=(levels[place], _CODE_COLUMNS))[points[:, place].astype(int)] / _CODE_COLUMNS**0.5
        for place in np.flatnonzero(levels)
    ]
    points = np.concatenate([numbers, *directions], axis=1, dtype=np.float32)
    if points.shape[1] <= _MOST_COLUMNS:
        return points
    return points @ rng.standard_normal((points.shape[1], _MOST_COLUMNS), np.float32)


def borrowed_next(
    obs: np.ndarray, action: np.ndarray, donors: tuple[np.ndarray, np.ndarray, np.ndarray], levels: np.ndarray
) -> np.ndarray:
    """A likely next observation for each `obs` [m, d] and `action`: that of a like row among `donors` (s, a, s').

    What the donor's step left unchanged stays as it is in `obs`. Continuous columns are corrected for the
    difference between the two rows by a linear fit (local residual draws; Schenker and Taylor, 1996).
    """
    before, taken, after = donors
    mine, theirs = obs, before
    if action.ndim > 1:
        mine, theirs = np.column_stack([obs, action]), np.column_stack([before, taken])
        levels = np.pad(levels, (0, action.shape[1]))
        donor = like_rows(mine, theirs, levels)
    else:
        donor = np.empty(len(obs), int)
        for choice in np.unique(action):
            rows, pool = np.flatnonzero(action == choice), np.flatnonzero(taken == choice)
            pool = pool if len(pool) else np.arange(len(taken))
            donor[rows] = pool[like_rows(obs[rows], before[pool], levels, _PAIRS * len(rows) / len(obs))]
    result, sample = after[donor], slice(None, None, len(after) // 20_000 + 1)
    if obs.shape[1] <= 4 * _MOST_COLUMNS:
        values = np.sort(after[sample], axis=0)
        count = (np.diff(values, axis=0) != 0).sum(0) + 1
        smooth = (count > min(_FEW_VALUES, len(values) / 2)) & (levels[: obs.shape[1]] == 0)
        x, y = theirs[sample][:, levels == 0].astype(float), after[sample][:, smooth].astype(float)
        if smooth.any() and len(x) > 2 * x.shape[1]:
            unit = np.where(np.ptp(x, axis=0) > 0, x.std(0), 1)
            x = (x - x.mean(0)) / unit
            slopes = np.linalg.solve(x.T @ x + 1e-6 * len(x) * np.eye(x.shape[1]), x.T @ (y - y.mean(0)))
            moved = result[:, smooth] + (mine - theirs[donor])[:, levels == 0] / unit @ slopes
            moved = np.where((y == np.rint(y)).all(0), np.rint(moved), moved)
            result[:, smooth] = moved.clip(after[:, smooth].min(0), after[:, smooth].max(0))
    return np.where(after[donor] == before[donor], obs, result)
