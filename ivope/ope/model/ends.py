"""Ends that the next state shows: an episode is over once a column passes a limit, as when a robot falls."""

import math
from dataclasses import dataclass

import numpy as np

from ivope.ope.data.log import Log
from ivope.ope.data.observations import take

FALSE_ALARM = 1e-4


@dataclass(frozen=True, eq=False)
class Limits:
    """An episode ends when one of `columns` falls below `low` or rises above `high`."""

    columns: np.ndarray
    low: np.ndarray
    high: np.ndarray

    def passed(self, obs: np.ndarray) -> np.ndarray:
        values = obs[:, self.columns]
        return np.asarray(np.asfortranarray((values < self.low) | (values > self.high)).any(1))


def find_limits(log: Log) -> tuple[Limits, np.ndarray, np.ndarray]:
    """The limits, the rows that ended by passing one, and each row's next state, which for those is the final one.

    A limit counts if too many final states lie past all the others for chance, and an ordinary step led to them. Many
    logs store zeros or the next episode's start in their place.
    """
    ended, last = np.flatnonzero(log.terminated), final_states(log)
    passed, found = np.zeros(len(log), bool), []
    if last is None or len(ended) == len(log):
        return Limits(*np.zeros((3, 0), int)), passed, log.next_obs
    going = log.next_obs[~log.terminated]
    change, step = going - log.obs[~log.terminated], last - log.obs[ended]
    least, most = change.min(0), change.max(0)
    slack = (most - least) + 1e-3 * np.maximum(-least, most)
    ordinary = ((step >= least - slack) & (step <= most + slack)).all(1)
    # Each limit is an upper one, on a column or on its negative.
    signed, edges = np.hstack([last, -last]), np.r_[going.max(0), -going.min(0)]
    edges = np.maximum(edges, np.r_[log.obs.max(0), -log.obs.min(0)])
    beyond = (signed > edges) & np.tile(log.layout.features, 2)
    enough = math.log(FALSE_ALARM / len(edges)) / math.log(len(ended) / len(log))
    left = np.ones(len(ended), bool)
    while (counts := beyond[left].sum(0)).max() >= max(enough, 3):
        best = counts.argmax()
        own = beyond[:, best].copy()
        beyond[:, best] = False
        if ordinary[own].mean() > 0.9:
            found.append((best, (float(edges[best]) + float(signed[own, best].min())) / 2))
            left &= ~own
    width = last.shape[1]
    low, high = np.full(width, -np.inf), np.full(width, np.inf)
    for index, edge in found:
        (high if index < width else low)[index % width] = edge if index < width else -edge
    columns = np.flatnonzero(np.isfinite(low) | np.isfinite(high))
    passed[ended[~left]] = True
    next_obs = log.next_obs.copy() if found else log.next_obs
    next_obs[passed] = last[~left]
    return Limits(columns, low[columns], high[columns]), passed, next_obs


def final_states(log: Log) -> np.ndarray | None:
    """The `next_obs` that was logged for each terminal row, if they are all numbers."""
    data = log.data
    rows = data.terminated if data.weight is None else data.terminated & (data.weight > 0)
    if not rows.any() or not np.array_equal(log.layout.flatten(take(data.obs, rows)), log.obs[log.terminated]):
        return None
    last = log.layout.flatten(take(data.next_obs, rows))
    return last if np.isfinite(last).all() else None
