"""Finds episodes that are copies of others, as when an export is run twice or two exports overlap."""

from collections.abc import Sequence

import numpy as np

from ivope.ope.data.observations import Observations, parts, row_hashes, take
from ivope.ope.data.runs import Runs

_MOST_COPIES = 10  # more repeats than this are a habit of the problem, and no accident of exporting
_LEAST_DISTINCT = 20
_LEAST_ROWS = 100


def original_runs(runs: Runs, obs: Observations, others: Sequence[Observations]) -> np.ndarray:
    """For each run, the run that it copies, or itself. Repeats that chance explains are no copies.

    Args:
        others: everything else that the rows hold, each [n, ...].
    """
    originals, last = np.arange(len(runs.starts)), runs.starts + runs.lengths - 1
    final_obs = take(obs, runs.last_rows) if len(last) < len(runs.first) else obs
    _, ending, alike = np.unique(row_hashes(final_obs), return_inverse=True, return_counts=True)
    if alike.max() == 1:
        return originals
    state = runs.by_place(row_hashes(obs))
    row = _mixed(state + runs.by_place(row_hashes(*others)))
    whole = np.add.reduceat(_mixed(row + runs.steps.astype(np.uint64)), runs.starts)
    _, first, kind, count = np.unique(whole, return_index=True, return_inverse=True, return_counts=True)
    if count.max() == 1:
        return originals
    factor = int(np.gcd.reduce(count)) if len(first) >= _LEAST_DISTINCT else 1
    few = count <= _MOST_COPIES * factor

    # If a whole log was repeated, every count is a multiple of one number.
    if 1 < factor <= _MOST_COPIES and (len(np.unique(count)) >= 3 or len(first) >= 10 * _LEAST_DISTINCT):
        order = np.argsort(kind, kind="stable")
        originals[order] = np.repeat(order[::factor], factor)

    # Under the log's own Markov chain, a long or noisy episode is too unlikely to happen twice.
    log_chance = np.add.reduceat(_log_counts(row) - _log_counts(state), runs.starts)
    log_chance += _log_counts(state[runs.starts]) - np.log(len(kind))
    copied = few & (log_chance[first] < np.log(0.1 / len(kind) ** 2))

    # Where different episodes never end in the same state, states do not recur by chance.
    collisions = len(first) - len(alike)
    if few.all() and runs.lengths[first].sum() >= _LEAST_ROWS and len(kind) - len(first) > 10 * collisions:
        continuous = any(part.dtype.kind == "f" and (part % 1).any() for part in parts(final_obs).values())
        copied |= continuous & (alike[ending[first]] == count)
    return np.where(copied[kind], first[kind], originals)


def _mixed(hashes: np.ndarray) -> np.ndarray:
    """Scrambles the bits, so that sums of hashes depend on which values went together."""
    hashes = (hashes ^ (hashes >> 31)) * np.uint64(0x9E3779B97F4A7C15)
    return hashes ^ (hashes >> 29)


def _log_counts(hashes: np.ndarray) -> np.ndarray:
    _, kind, count = np.unique(hashes, return_inverse=True, return_counts=True)
    return np.log(count)[kind]
