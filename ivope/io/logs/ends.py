"""Tells terminations from time-outs, in a log that has one mark for both."""

import numpy as np

from ivope.errors import InputError
from ivope.io.logs.options import Options, spelled


def split_done(
    done: np.ndarray, last: np.ndarray, mid_episode: np.ndarray, options: Options
) -> tuple[np.ndarray, list[str]]:
    """Which `done` rows are terminations, and notes on what was assumed.

    Args:
        done: bool [n], an episode ended at this row.
        last: bool [n], a record stops at this row, ended or not.
        mid_episode: rows that begin a record but not an episode, whose length is therefore unknown.
    """
    if options.done_means or not done.any():
        return done & (options.done_means == "terminated"), []
    stops = np.flatnonzero(last | done)
    lengths = np.diff(stops, prepend=-1)
    whole = done[stops] & ~np.isin(stops - lengths + 1, mid_episode)
    limit = options.time_limit or _evident_limit(lengths, whole)
    if lengths.max() > limit:
        raise InputError(f"{spelled('time_limit')} is {limit}, but an episode has {lengths.max():,} steps")
    fell = whole & (lengths < limit)
    terminated = np.zeros(len(done), dtype=bool)
    terminated[stops[fell]] = True
    if options.time_limit:
        return terminated, []
    return terminated, [
        f"The log does not say why episodes ended. The {(whole & ~fell).sum():,} of the greatest length, {limit:,} "
        f"steps, were taken to have timed out, and the {fell.sum():,} shorter ones to have terminated; "
        f"{spelled('done_means')} overrides this."
    ]


def _evident_limit(lengths: np.ndarray, whole: np.ndarray) -> int:
    longest = int(lengths.max())
    at_longest, shorter = (whole & (lengths == longest)).sum(), (whole & (lengths < longest)).sum()
    if at_longest > 1 and shorter:
        return longest
    pattern = (
        f"every finished episode has {longest:,} steps"
        if at_longest > 1
        else f"no two finished episodes share the greatest length, {longest:,} steps"
    )
    raise InputError(
        f"the log marks where episodes end but not why, and their lengths do not tell: {pattern}. "
        "Pass done_means='terminated' (--done-means terminated) if the task was over at each end, "
        "done_means='truncated' (--done-means truncated) if each was a time-out, "
        "or time_limit=N (--time-limit N) if episodes of N steps timed out and the rest terminated"
    )
