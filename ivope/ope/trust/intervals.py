"""95% intervals for a value, for the difference of two, and for a value less the log's own return."""

from dataclasses import dataclass, field, replace

import numpy as np
import scipy.special

from ivope.ope.data.log import Log
from ivope.ope.data.log_return import LogReturn

Z = 1.96
FEW_STARTS = 8


@dataclass(frozen=True, eq=False)
class Uncertainty:
    """An estimate's error, as loadings on independent sources. Policies on one log share those sources.

    Attributes:
        rows, starts: each row's and each start state's influence. Their squares add up to the sampling variance,
            since the residuals along an episode are uncorrelated.
        members: the influence of each member of the model.
        own: the standard deviation of error that is not shared.
        down, up: how much further the truth may lie, where the log says nothing.
        total: whether approximation error is allowed for.
        open_ended: whether an action that the log never holds may carry the value past the log's likely bounds.
    """

    rows: np.ndarray
    starts: np.ndarray
    members: np.ndarray = field(default_factory=lambda: np.zeros(0))
    own: float = 0.0
    down: float = 0.0
    up: float = 0.0
    total: bool = False
    open_ended: bool = False

    @property
    def shared(self) -> tuple[np.ndarray, ...]:
        return self.rows, self.starts, self.members

    @property
    def deviation(self) -> float:
        return float(np.sqrt(sum(part @ part for part in self.shared) + self.own**2))

    def around(self, value: float) -> tuple[float, float]:
        return value - Z * self.deviation - self.down, value + Z * self.deviation + self.up

    def widened(self, value: float, bounds: tuple[float, float], share: float) -> "Uncertainty":
        """Moves each end `share` of the way from `value` to its bound, unless it is already further."""
        down, up = (min(share, 1.0) * max(gap, 0.0) for gap in (value - bounds[0], bounds[1] - value))
        return replace(self, down=max(self.down, down), up=max(self.up, up))

    def minus(self, other: "Uncertainty") -> "Uncertainty":
        rows, starts, members = (
            np.pad(a, (0, max(len(b) - len(a), 0))) - np.pad(b, (0, max(len(a) - len(b), 0)))
            for a, b in zip(self.shared, other.shared, strict=True)
        )
        own = float(np.hypot(self.own, other.own))
        return Uncertainty(rows, starts, members, own, self.down + other.up, self.up + other.down, self.total)

    def minus_log(self, own: LogReturn, log: Log) -> "Uncertainty":
        episodes = int(log.data.episode_index.max()) + 1
        by_episode = np.bincount(log.episode, self.rows, episodes)
        if log.start_episode is not None:
            by_episode += np.bincount(log.start_episode, self.starts, episodes)
        # As a correlation, which sums over few episodes cannot push past 1.
        mine, theirs = by_episode[own.episode_ids], own.influence
        correlation = mine @ theirs / max(np.linalg.norm(by_episode) * np.linalg.norm(theirs), 1e-300)
        sampling = np.sqrt(self.rows @ self.rows + self.starts @ self.starts)
        variance = self.deviation**2 + own.standard_error**2 - 2 * correlation * sampling * np.linalg.norm(theirs)
        none = np.zeros(0)
        return replace(self, rows=none, starts=none, members=none, own=float(np.sqrt(max(variance, 0.0))))


def student(count: int) -> float:
    """How much wider than normal an interval must be, when its spread is measured on `count` draws."""
    return float(scipy.special.stdtrit(max(count - 1, 1), 0.975)) / Z


def start_influence(values: np.ndarray, log: Log) -> np.ndarray:
    """From the value at each start state, or at repeats of them all. A few states given by the user are no sample."""
    count = len(log.start_obs)
    if count == 1 or (log.start_episode is None and count < FEW_STARTS):
        return np.zeros(count)
    each = values.reshape(-1, count).mean(0)
    return (each - each.mean()) * student(count) / np.sqrt(count * (count - 1))
