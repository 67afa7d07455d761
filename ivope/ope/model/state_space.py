"""What the log shows of each column of the state, so that simulated states keep to it."""

from dataclasses import dataclass

import numpy as np

from ivope.numerics.sampling import spread_rows

ROUNDING = 3e-7  # of float32
ROWS_ON_A_WALL = 4
MOST_CIRCLE_COLUMNS = 256
HEAVY_TAIL = 8  # a kurtosis; a normal's is 3 and an exponential's 9
RARE_CROSSING = 0.01  # of the steps


@dataclass(frozen=True, eq=False)
class StateSpace:
    """Each attribute but `circles`, the pairs of a sine and a cosine, has an entry for each column.

    Attributes:
        logged, allowed: the least and greatest values in the log, and in a simulation.
        tick: the change at every step, where it is always the same, as a clock's is. Otherwise NaN.
        knee: a column is modelled as asinh(x / knee), which is logarithmic in the tails. 0 leaves it alone.
    """

    logged: tuple[np.ndarray, np.ndarray]
    allowed: tuple[np.ndarray, np.ndarray]
    whole: np.ndarray
    tick: np.ndarray
    knee: np.ndarray
    circles: list[tuple[int, int]]

    @classmethod
    def of(cls, states: list[np.ndarray], obs: np.ndarray, next_obs: np.ndarray) -> "StateSpace":
        """From all the logged `states`, the first batch being those acted in, and the steps whose outcome is known."""
        low = np.min([batch.min(0) for batch in states], 0).astype(float)
        high = np.max([batch.max(0) for batch in states], 0).astype(float)
        most = min(100_000, 2**23 // len(low))
        sample, rows = states[0][spread_rows(len(states[0]), most)], spread_rows(len(obs), most)
        whole = (sample == np.round(sample)).all(0) & (next_obs[rows] == np.round(next_obs[rows])).all(0)
        tick = np.zeros(len(low))
        if len(obs):
            change = next_obs - obs
            steady = np.ptp(change, axis=0) <= 2 * ROUNDING * np.maximum(-low, high) * ~whole
            tick = np.where(steady, change.mean(0, dtype=float), np.nan)
        # A limit that rows sit on is a wall. Any other is only as far as the log went, and a policy may go further.
        floor, ceiling = ((sample == limit).sum(0) >= ROWS_ON_A_WALL for limit in (low, high))
        least = np.where(floor | (low == 0), low, low - (high - low))
        allowed = np.where(tick < 0, -np.inf, least), np.where(tick > 0, np.inf, high + (high - low) * ~ceiling)
        # With no step to go by, a knee suits the states themselves.
        before, after = (obs[rows[:20_000]], next_obs[rows[:20_000]]) if len(obs) else (0 * sample, sample)
        knee = [_knee(before[:20_000, index], after[:20_000, index]) for index in range(len(low))]
        return cls((low, high), allowed, whole, tick, np.array(knee), _circles(sample, whole))

    def warp(self, obs: np.ndarray, columns: np.ndarray) -> np.ndarray:
        """Some columns of `obs`, on the scale on which they are modelled."""
        values, bent = obs[:, columns], np.flatnonzero(self.knee[columns])
        values[:, bent] = np.arcsinh(values[:, bent] / self.knee[columns[bent]])
        return values

    def unwarp(self, values: np.ndarray, columns: np.ndarray) -> np.ndarray:
        """Undoes `warp`, in place."""
        bent = np.flatnonzero(self.knee[columns])
        values[:, bent] = np.sinh(values[:, bent].clip(-40, 40)) * self.knee[columns[bent]]
        return values

    def project(self, obs: np.ndarray) -> np.ndarray:
        """Moves `[n, d]` to the nearest allowed states, in place.

        Returns how far each lay outside the logged limits, in units of a column's range. A wall only stops a state.
        """
        for first, second in self.circles:
            radius = np.maximum(np.hypot(obs[:, first], obs[:, second]), 1e-6)
            obs[:, first] /= radius
            obs[:, second] /= radius
        obs[:, self.whole] = np.round(obs[:, self.whole])
        (low, high), (least, most) = (np.array(pair, obs.dtype) for pair in (self.logged, self.allowed))
        unit = (high > low) / np.where(high > low, high - low, 1)
        excess = np.maximum((low - obs) * (unit * (least < low)), (obs - high) * (unit * (most > high)))
        np.clip(obs, least, most, out=obs)
        return np.asfortranarray(excess).max(1).clip(0)


def _knee(before: np.ndarray, after: np.ndarray) -> float:
    """For a heavy-tailed column, the knee under which a step is most like a line plus normal noise (Box and Cox)."""
    rows = after != 0  # an atom at zero would favour any small knee
    values = after[rows].astype(float)
    if len(values) < 50:
        return 0.0
    squares = np.square(values - values.mean())
    if not np.mean(squares**2) > HEAVY_TAIL * squares.mean() ** 2 or len(np.unique(values)) < 20:
        return 0.0
    given = before[rows].astype(float)

    def misfit(knee: float) -> float:
        x, y = (np.arcsinh(side / knee) if knee else side for side in (given, values))
        x, y = x - x.mean(), y - y.mean()
        residual = y - x * (x @ y) / max(x @ x, 1e-300)
        return np.log(residual.std() + 1e-300) + (np.log(np.hypot(values, knee)).mean() if knee else 0.0)

    # A step across zero is added and not multiplied. Under a smaller knee, its error would be blown up.
    crossing = np.abs(values[values * given < 0])
    least = np.quantile(crossing, 0.9) if len(crossing) > RARE_CROSSING * len(values) else 0.0
    return min([0.0, *np.quantile(np.abs(values), [0.002, 0.1, 0.5, 0.9]).clip(min=least)], key=misfit)


def _circles(sample: np.ndarray, whole: np.ndarray) -> list[tuple[int, int]]:
    if sample.shape[1] > MOST_CIRCLE_COLUMNS:
        return []
    squares = np.square(sample[spread_rows(len(sample), 200)], dtype=np.float64)
    on_circle = (np.abs(squares[:, :, None] + squares[:, None] - 1) < 1e-5).all(0) & ~whole & ~whole[:, None]
    pairs: list[tuple[int, int]] = []
    for first, second in zip(*np.nonzero(np.triu(on_circle, 1)), strict=True):
        if not any({first, second} & set(pair) for pair in pairs):
            pairs.append((int(first), int(second)))
    return pairs
