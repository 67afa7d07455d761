"""Finds rows whose next_obs is really the next episode's first observation.

An environment that resets itself returns the new episode's observation from the last step, and many recorders store
it. At a termination that is harmless. At a truncation it teaches that the state jumps back to the start.
"""

import numpy as np

from ivope.ope.data.observations import Layout, Observations, chunks, count, parts, take
from ivope.ope.data.transitions import Transitions

_REFERENCE_ROWS = 20_000
_TESTED_ROWS = 1_000
_NEIGHBOURS = 24
_MOST_COLUMNS = 32


def reset_rows(data: Transitions) -> np.ndarray:
    """bool [n]: the rows to drop.

    They are the truncated rows that land among the start states, if most do and their steps are unlike the log's
    other steps. In a log cut into pieces they land there too, but by ordinary steps, and are kept.
    """
    drop = np.zeros(len(data), dtype=bool)
    truncated = np.flatnonzero(data.truncated & ~data.terminated & ~data.borrowed)
    if not len(truncated):
        return drop
    landed = truncated[_among_starts(data, truncated)]
    if 2 * len(landed) > len(truncated):
        original = data.originals[data.episode_index] == data.episode_index  # a copy would make any step look usual
        ordinary = np.flatnonzero(original & ~(data.truncated | data.terminated))
        drop[landed] = are_jumps(data.obs, data.next_obs, data.action, ordinary, landed)
    return drop


def _among_starts(data: Transitions, rows: np.ndarray) -> np.ndarray:
    """Whether each row's next_obs is in the box around the start states, widened more when they are few."""
    inside = np.ones(len(rows), dtype=bool)
    for key, starts in parts(data.start_obs).items():
        low, high = starts.min(axis=0).astype(float), starts.max(axis=0).astype(float)
        margin = (high - low) * max(0.1, 3 / count(data.start_obs))
        for chunk in chunks(starts, len(rows)):
            landing = parts(data.next_obs)[key][rows[chunk]]
            within = (landing >= low - margin) & (landing <= high + margin)
            inside[chunk] &= within.reshape(len(within), -1).all(axis=1)
    return inside


def are_jumps(
    obs: Observations, next_obs: Observations, action: np.ndarray, ordinary: np.ndarray, suspects: np.ndarray
) -> bool:
    """Whether the suspect rows move, as a group, unlike ordinary rows with a similar state and action."""
    from scipy.special import bdtrc

    if len(ordinary) < 3:
        return False
    suspects = np.random.default_rng(0).permutation(suspects)[:_TESTED_ROWS]
    odd = odd_moves(obs, next_obs, action, ordinary, suspects)
    # A reset from near the start looks ordinary, so a minority counts too if chance cannot explain it.
    return bool(odd.mean() >= 0.5 or (odd.mean() >= 0.2 and bdtrc(odd.sum() - 1, len(odd), 0.05) < 1e-4))


def odd_moves(
    obs: Observations, next_obs: Observations, action: np.ndarray, ordinary: np.ndarray, tested: np.ndarray
) -> np.ndarray:
    """Whether each tested row moves unlike any other of the ordinary rows that have a similar state and action."""
    from scipy.spatial import KDTree

    rng = np.random.default_rng(0)
    ordinary = rng.choice(ordinary, min(_REFERENCE_ROWS, len(ordinary)), replace=False)
    rows = np.r_[ordinary, tested]
    place, move = _places_and_moves(obs, next_obs, action, rows, rng)
    tree = KDTree(place[: len(ordinary)])

    def oddness(at: np.ndarray) -> np.ndarray:
        """The distance from each row's move to the most similar move among its neighbours."""
        _, near = tree.query(place[at], k=min(_NEIGHBOURS, len(ordinary)))
        gaps = np.linalg.norm(move[near] - move[at, None], axis=2)
        return np.where(rows[near] == rows[at, None], np.inf, gaps).min(axis=1)

    usual = oddness(np.arange(min(_TESTED_ROWS, len(ordinary))))
    return oddness(len(ordinary) + np.arange(len(tested))) > 2 * np.quantile(usual, 0.95) + 1e-4


def _places_and_moves(
    obs: Observations, next_obs: Observations, action: np.ndarray, rows: np.ndarray, rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    """For each row, its state and action, and its change of state, in standard deviations."""
    layout = Layout.of(obs)
    projection = rng.standard_normal((layout.size, _MOST_COLUMNS)) if layout.size > _MOST_COLUMNS else None

    def vectors(obs: Observations) -> np.ndarray:
        pieces = (layout.flatten(take(obs, rows[chunk])) for chunk in chunks(obs, len(rows)))
        return np.concatenate([piece if projection is None else piece @ projection for piece in pieces], dtype=float)

    def scale(values: np.ndarray) -> np.ndarray:
        return np.where(np.ptp(values, axis=0) > 0, values.std(axis=0), 1.0)

    before, after, action = vectors(obs), vectors(next_obs), action[rows].reshape(len(rows), -1)
    unit = scale(np.r_[before, after])
    return np.c_[before / unit, action / (scale(action) if action.dtype.kind == "f" else 0.1)], (after - before) / unit
