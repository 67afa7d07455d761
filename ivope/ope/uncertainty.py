"""95% intervals for a value, for the difference of two, and for a value less the log's own return."""

from dataclasses import dataclass, replace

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
        rows, starts: each row's and each start state's influence, or none. Their squares add up to the sampling
            variance, since the residuals along an episode are uncorrelated.
        own: the standard deviation of error that is not shared.
        down, up: how much further the truth may lie, on one side.
        open_ended: whether an action that the log never holds may carry the value past the log's likely bounds.
    """

    rows: np.ndarray
    starts: np.ndarray
    own: float = 0.0
    down: float = 0.0
    up: float = 0.0
    open_ended: bool = False

    @property
    def sampling(self) -> float:
        return float(np.sqrt(self.rows @ self.rows + self.starts @ self.starts))

    @property
    def deviation(self) -> float:
        return float(np.hypot(self.sampling, self.own))

    def around(self, value: float) -> tuple[float, float]:
        return value - Z * self.deviation - self.down, value + Z * self.deviation + self.up

    def reaching(self, value: float, low: float, high: float) -> "Uncertainty":
        """Extended so that the interval around `value` holds `low` to `high`."""
        margin = Z * self.deviation
        return replace(self, down=max(self.down, value - margin - low), up=max(self.up, high - value - margin))

    def widened(self, value: float, bounds: tuple[float, float], share: float) -> "Uncertainty":
        """Moves each end `share` of the way from `value` to its bound, unless it is already further."""
        down, up = (min(share, 1.0) * max(gap, 0.0) for gap in (value - bounds[0], bounds[1] - value))
        return replace(self, down=max(self.down, down), up=max(self.up, up))

    def minus(self, other: "Uncertainty") -> "Uncertainty":
        def less(mine: np.ndarray, theirs: np.ndarray) -> np.ndarray:
            return mine - theirs if len(mine) == len(theirs) else np.r_[mine, -theirs]

        rows, starts = less(self.rows, other.rows), less(self.starts, other.starts)
        return Uncertainty(
            rows, starts, float(np.hypot(self.own, other.own)), self.down + other.up, self.up + other.down
        )

    def minus_log(self, own: LogReturn, log: Log) -> "Uncertainty":
        by_episode = np.zeros(int(log.data.episode_index.max()) + 1)
        for episode, influence in (log.episode, self.rows), (log.start_episode, self.starts):
            if episode is not None and len(influence):
                by_episode += np.bincount(episode, influence, len(by_episode))
        # As a correlation, which sums over few episodes cannot push past 1.
        mine, theirs = by_episode[own.episode_ids], own.influence
        correlation = mine @ theirs / max(np.linalg.norm(by_episode) * np.linalg.norm(theirs), 1e-300)
        variance = self.deviation**2 + own.standard_error**2 - 2 * correlation * self.sampling * np.linalg.norm(theirs)
        return replace(self, rows=np.zeros(0), starts=np.zeros(0), own=float(np.sqrt(max(variance, 0.0))))


def effective_rows(weights: np.ndarray) -> float:
    """How many evenly weighted rows would say as much as the rows do under these weights."""
    return float(weights.sum() ** 2 / max(weights @ weights, 1e-300))


def student(count: int) -> float:
    """How much wider than normal an interval must be, when its spread is measured on `count` draws."""
    return float(scipy.special.stdtrit(max(count - 1, 1), 0.975)) / Z


def start_influence(values: np.ndarray, log: Log) -> np.ndarray:
    """From the value at each start state, or at repeats of them all. A few states given by the user are no sample."""
    count = len(log.start_obs)
    if count == 1 or (log.start_episode is None and count < FEW_STARTS):
        return np.zeros(count)
    each = values.reshape(-1, count).mean(0)
    # Copies of one episode are one draw.
    copies = np.ones(count) if log.start_episode is None else np.bincount(log.start_episode)[log.start_episode]
    draws = max(round(float(np.sum(1 / copies))), 2)
    return (each - each.mean()) * student(draws) * np.sqrt(copies * draws / (draws - 1)) / count
