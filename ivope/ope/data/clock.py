"""Finds a deadline that the observations do not show. The step is then part of the state."""

import numpy as np

from ivope.ope.data.observations import Layout, row_hashes, take
from ivope.ope.data.transitions import Transitions

_CHANCE = 1e-4
_MOST_NUMBERS = 10**7


def hidden_steps(data: Transitions) -> np.ndarray | None:
    """Each row's step [n], if every episode that reaches some step terminates there and no column tells when."""
    runs = data.runs
    longest = int(runs.lengths.max())
    ended, full = data.terminated[runs.last_rows], runs.lengths == longest
    if longest < 2 or runs.broken_share > 0.1 or not ended[full].all():
        return None
    from_start = data.start_weights > 0
    counted = from_start & (data.originals == np.arange(len(ended)))
    if not (from_start | ended).all() or not _piles_up(runs.lengths[counted], ended[counted], longest):
        return None
    if _foretold(data, runs.last_rows[full]):
        return None
    # A run whose start is lost is counted back from its end.
    return runs.by_row(runs.steps + np.repeat((longest - runs.lengths) * ~from_start, runs.lengths))


def _piles_up(lengths: np.ndarray, ended: np.ndarray, longest: int) -> bool:
    """Whether more episodes end at the last step than the chance of ending just before it explains."""
    at_last = int((lengths == longest).sum())
    hazard = max(
        (((lengths == step) & ended).sum() + 1) / ((lengths >= step).sum() + 2) for step in (longest - 2, longest - 1)
    )
    if at_last == ended.sum():
        hazard = min(hazard, 1 / longest)
    return at_last > 1 and hazard**at_last < _CHANCE


def _foretold(data: Transitions, final: np.ndarray) -> bool:
    """Whether the final rows can be told from the rows that go on, by one column or by their recurring states."""
    layout, rng = Layout.of(data.obs), np.random.default_rng(0)
    most = max(1000, _MOST_NUMBERS // layout.size)
    groups = [rng.permutation(rows)[:most] for rows in (final, np.flatnonzero(~data.terminated))]
    last, rest = (layout.flatten(take(data.obs, rows)) for rows in groups)
    low, high = last.min(0), last.max(0)
    if ((low > rest.max(0)) | (high < rest.min(0)) | ((low == high) & ~(rest == low).any(0))).any():
        return True
    ending, going_on = (row_hashes(take(data.obs, rows), data.action[rows]) for rows in groups)
    return 2 * len(np.unique(ending)) <= len(ending) and not np.isin(ending, going_on).any()
