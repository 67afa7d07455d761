"""What the log shows of the shape of the state space, so that simulated states keep to it."""

from dataclasses import dataclass

import numpy as np

from ivope.numerics.sampling import spread_rows
from ivope.numerics.whitening import MAX_DIMENSIONS
from ivope.ope.data.log import Log


@dataclass(frozen=True, eq=False)
class StateSpace:
    """Limits for each column, which columns are whole numbers, and which pairs are a sine and a cosine."""

    low: np.ndarray
    high: np.ndarray
    logged: tuple[np.ndarray, np.ndarray]
    whole: np.ndarray
    circles: list[tuple[int, int]]

    @classmethod
    def of(cls, log: Log) -> "StateSpace":
        batches = log.obs, log.next_obs, log.start_obs
        low, high = np.min([obs.min(0) for obs in batches], 0), np.max([obs.max(0) for obs in batches], 0)
        most = min(100_000, 2**23 // len(low))
        sample = np.concatenate([obs[spread_rows(len(obs), most)] for obs in batches[:2]])
        whole = (sample == np.round(sample)).all(0)
        # A limit that rows sit on is a wall. Any other is only as far as the log went, and a policy may go further.
        margin = (high - low) * ~whole
        walls = [(sample == limit).sum(0) > 3 for limit in (low, high)]
        change = (log.next_obs - log.obs)[~log.terminated]
        rises, falls = (change > 0).all(0), (change < 0).all(0)  # a clock runs on
        least = np.where(falls, -np.inf, low - margin * ~walls[0])
        return cls(
            least,
            np.where(rises, np.inf, high + margin * ~walls[1]),
            (low, high),
            np.flatnonzero(whole),
            _circles(sample, whole),
        )

    def project(self, obs: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Moves `[n, d]` to the nearest allowed states, in place."""
        for first, second in self.circles:
            radius = np.maximum(np.hypot(obs[:, first], obs[:, second]), 1e-6)
            obs[:, first] /= radius
            obs[:, second] /= radius
        obs[:, self.whole] = np.round(obs[:, self.whole])
        low, high = self.logged
        excess = (np.maximum(low - obs, obs - high) / np.where(high > low, high - low, np.inf)).max(1).clip(0)
        return np.clip(obs, self.low, self.high, out=obs), excess


def _circles(sample: np.ndarray, whole: np.ndarray) -> list[tuple[int, int]]:
    if sample.shape[1] > 4 * MAX_DIMENSIONS:
        return []
    squares = np.square(sample[spread_rows(len(sample), 200)], dtype=np.float64)
    on_circle = (np.abs(squares[:, :, None] + squares[:, None] - 1) < 1e-5).all(0) & ~whole & ~whole[:, None]
    pairs: list[tuple[int, int]] = []
    for first, second in zip(*np.nonzero(np.triu(on_circle, 1)), strict=True):
        if not any({first, second} & set(pair) for pair in pairs):
            pairs.append((int(first), int(second)))
    return pairs
