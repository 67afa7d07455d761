"""Splits a log by episode, to train a policy on one part and judge it on another."""

import numbers
from collections.abc import Sequence

import numpy as np

from ivope.errors import InputError
from ivope.ope.data.observations import row_hashes, take
from ivope.ope.data.transitions import Transitions


def split_episodes(data: Transitions, shares: float | Sequence[float], seed: int) -> list[Transitions]:
    """Random parts with these shares of the episodes. Episodes with one id stay together, and so do copies."""
    sizes = np.array([shares, 1 - float(shares)] if isinstance(shares, numbers.Real) else shares, object)
    if (
        sizes.ndim != 1
        or len(sizes) < 2
        or not all(isinstance(x, numbers.Real) and 0 < float(x) < np.inf for x in sizes)
    ):
        raise InputError(f"shares is {shares!r}; give the first part's share, such as 0.7, or a positive size for each")
    if not isinstance(seed, numbers.Integral) or seed < 0:
        raise InputError(f"seed is {seed!r}; give a whole number from 0")
    runs, group = data.runs, data.originals
    if data.episode is not None:
        group = np.unique(data.episode[runs.first_rows], return_inverse=True)[1][group]
    groups, group = np.unique(group, return_inverse=True)
    stops = np.rint(np.cumsum(sizes.astype(float)) / sizes.sum() * len(groups)).astype(int)
    if not np.diff(stops, prepend=0).all():
        raise InputError(f"the log has {len(groups):,} separate episodes, too few for each part to get one")
    part = np.searchsorted(stops, np.random.default_rng(seed).permutation(len(groups)), side="right")[group]
    return [_part(data, part == index) for index in range(len(sizes))]


def _part(data: Transitions, chosen: np.ndarray) -> Transitions:
    """The chosen runs, with the start states that are not those of other runs alone."""
    if data.initial_obs is None:
        return data.of_runs(chosen)
    starts, firsts = row_hashes(data.initial_obs), row_hashes(take(data.obs, data.runs.first_rows))
    own = np.isin(starts, firsts[chosen]) | ~np.isin(starts, firsts)
    return data.of_runs(chosen, initial_obs=take(data.initial_obs, own | ~own.any()))
