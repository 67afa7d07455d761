"""Values that a continuous column takes exactly: it stays put, or lands on a wall. No density can draw those."""

from dataclasses import dataclass

import numpy as np

from ivope.numerics.chunks import chunks
from ivope.ope.model.state_space import ROUNDING, StateSpace
from ivope.ope.model.variables import Variable

FREE, FLOOR, CEILING, STAYS = range(4)
LEAST_SHARES = np.array([0.01, 0.01, 0])  # of the rows; a rarer landing on a wall is left to clipping
LEAST_ROWS = 10


@dataclass(frozen=True, eq=False)
class Atoms:
    """Events, each a discrete variable. One is that all the continuous columns stay put; any other concerns one column.

    Attributes:
        possible: `[variables, 4]`, which of FREE, FLOOR, CEILING and STAYS each can take.
    """

    space: StateSpace
    variables: list[Variable]
    possible: np.ndarray

    @classmethod
    def of(cls, space: StateSpace, columns: np.ndarray, obs: np.ndarray, next_obs: np.ndarray) -> "Atoms":
        groups = [columns] * (len(columns) > 1) + list(columns[:, None])
        variables, possible, settled = [], [], np.zeros(len(obs), bool)
        for group in groups:
            allowed = np.array([True, len(group) == 1, len(group) == 1, len(group) > 1 or not space.whole[group[0]]])
            events, nearly = (_events(space, group, allowed, obs, next_obs, slack) for slack in (0, 10 * ROUNDING))
            counts, near = (np.bincount(own[~settled], minlength=4)[1:] for own in (events, nearly))
            # A smooth column, such as a cosine near 1, is exact now and then only by rounding.
            allowed[1:] = counts >= np.maximum(np.maximum(LEAST_ROWS, LEAST_SHARES * len(obs)), 0.9 * near)
            if allowed[1:].any():
                variables.append(
                    Variable(group, np.arange(4)[:, None], True, np.zeros(0, int), np.flatnonzero(allowed))
                )
                possible.append(allowed)
                settled |= (events == STAYS) & (len(group) > 1)
        return cls(space, variables, np.array(possible, bool).reshape(-1, 4))

    def events(self, obs: np.ndarray, next_obs: np.ndarray) -> np.ndarray:
        """What happened at each logged step, `[n, variables]`."""
        pairs = zip(self.variables, self.possible, strict=True)
        events = [_events(self.space, variable.columns, allowed, obs, next_obs) for variable, allowed in pairs]
        return np.array(events, int).reshape(len(events), len(obs)).T

    def covered(self, events: np.ndarray, columns: np.ndarray) -> np.ndarray:
        """Which of `columns` the events settle, `[n, columns]`."""
        concerned = np.array([np.isin(columns, variable.columns) for variable in self.variables], bool)
        return (events != FREE) @ concerned.reshape(-1, len(columns))

    def apply(self, events: np.ndarray, obs: np.ndarray, next_obs: np.ndarray) -> None:
        """Sets `next_obs` as the events say. A free draw that crosses a wall is reflected, as it did not land there."""
        for variable, allowed, event in reversed(list(zip(self.variables, self.possible, events.T, strict=True))):
            columns, event = variable.columns, event[:, None]
            low, high = (limit[columns] for limit in self.space.logged)
            free, gap = next_obs[:, columns], self.space.whole[columns]
            free = np.maximum(free, 2 * low + gap - free) if allowed[FLOOR] else free
            free = np.minimum(free, 2 * high - gap - free) if allowed[CEILING] else free
            next_obs[:, columns] = np.choose(event, [free, low, high, obs[:, columns]])


def _events(
    space: StateSpace, columns: np.ndarray, allowed: np.ndarray, obs: np.ndarray, next_obs: np.ndarray, slack: float = 0
) -> np.ndarray:
    low, high = (limit[columns] for limit in space.logged)
    events, gap = np.empty(len(obs), np.int8), slack * np.maximum(-low, high)
    for part in chunks(len(obs), 8 * len(columns)):
        after, targets = next_obs[part, columns], (low, high, obs[part, columns])
        reached = [(np.abs(after - own) <= gap).all(1) & on for own, on in zip(targets, allowed[1:], strict=True)]
        events[part] = np.select(reached, [FLOOR, CEILING, STAYS], FREE)
    return events
