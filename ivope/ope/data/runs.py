"""How the rows of a log join up into runs, each the record of one episode or of a stretch of one."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from ivope.ope.data.observations import Observations, chunks, count, same, take


def group(ids: np.ndarray) -> tuple[np.ndarray | None, np.ndarray]:
    """A stable order that brings equal ids together (None if they already are), and each group's first place in it."""
    first = np.r_[True, ids[1:] != ids[:-1]]
    names, appears, codes = np.unique(ids[first], return_index=True, return_inverse=True)
    if len(names) == len(codes):
        return None, first
    rank = appears[codes][np.cumsum(first) - 1]
    order = np.argsort(rank, kind="stable")
    rank = rank[order]
    return order, np.r_[True, rank[1:] != rank[:-1]]


def chained(obs: Observations, next_obs: Observations, order: np.ndarray | None = None) -> np.ndarray:
    """For each place in `order` [n], whether its obs is the next_obs of the place before. False for the first."""
    follows = np.zeros(count(obs), dtype=bool)
    for before in chunks(obs, count(obs) - 1):
        after = slice(before.start + 1, before.stop + 1)
        earlier, later = (before, after) if order is None else (order[before], order[after])
        follows[after] = same(take(next_obs, earlier), take(obs, later))
    return follows


@dataclass(frozen=True, eq=False)
class Runs:
    """The rows of a log laid out run after run. A place is a position in that layout."""

    order: np.ndarray | None  # the row at each place; None when the log is already laid out so
    first: np.ndarray  # bool [n]: the place begins a run
    broken: np.ndarray  # bool [n]: no flag or id ends the record before this place, and yet it does not follow on
    links: int  # how many places could have been broken

    @classmethod
    def of(
        cls,
        obs: Observations,
        next_obs: Observations,
        terminated: np.ndarray,
        truncated: np.ndarray,
        episode: np.ndarray | None,
        any_order: bool,
    ) -> "Runs":
        if episode is None and terminated.all():
            return cls(None, terminated, ~terminated, 0)
        if episode is None:
            order, follows = None, chained(obs, next_obs)
            first = np.r_[True, (terminated | truncated)[:-1]]
        else:
            order, first = group(episode)
            follows = chained(obs, next_obs, order)
            fell, cut = (flag if order is None else flag[order] for flag in (terminated, truncated))
            if not any_order or (follows | first | np.r_[False, (fell | cut)[:-1]]).mean() > 0.9:
                # An id that goes on after its episode ended has been used again, as when logs are joined.
                first[1:] |= fell[:-1] | (cut[:-1] & ~follows[1:])
        broken = ~(first | follows)
        links = len(first) - int(first.sum())
        return cls(order, first | broken if any_order and episode is None else first, broken, links)

    @cached_property
    def starts(self) -> np.ndarray:
        """The first place of each run."""
        return np.flatnonzero(self.first)

    @cached_property
    def lengths(self) -> np.ndarray:
        return np.diff(self.starts, append=len(self.first))

    @cached_property
    def first_rows(self) -> np.ndarray:
        return self.rows(self.starts)

    @cached_property
    def last_rows(self) -> np.ndarray:
        return self.rows(self.starts + self.lengths - 1)

    @property
    def steps(self) -> np.ndarray:
        """Each place's step in its run, from 0."""
        return np.arange(len(self.first)) - np.repeat(self.starts, self.lengths)

    @property
    def broken_share(self) -> float:
        """Near 0 for rows in time order, and near 1 for shuffled ones."""
        return int(self.broken.sum()) / max(1, self.links)

    def rows(self, places: np.ndarray) -> np.ndarray:
        return places if self.order is None else self.order[places]

    def by_place(self, values: np.ndarray) -> np.ndarray:
        return values if self.order is None else values[self.order]

    def by_row(self, values: np.ndarray) -> np.ndarray:
        if self.order is None:
            return values
        result = np.empty_like(values)
        result[self.order] = values
        return result
