"""What is estimated: the expected sum of gamma^t r_t, over a horizon or until the episode ends."""

import math
import numbers
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from ivope.errors import InputError

DEFAULT_GAMMA = 0.99
MAX_HORIZON = 100_000
# An undiscounted episode is followed for this many times the longest that the log holds.
PATIENCE = 10


@dataclass(frozen=True)
class Return:
    """A discount and a horizon.

    Attributes:
        horizon: only the first so many steps count. None is no time limit.
        patience: with gamma 1 and no horizon, the steps after which an episode is taken never to end.
    """

    gamma: float = DEFAULT_GAMMA
    horizon: int | None = None
    patience: int | None = None

    @classmethod
    def of(cls, gamma: Any = None, horizon: Any = None) -> "Return":
        """From a caller's arguments. `gamma` defaults to 1 with a horizon, and to 0.99 without."""
        whole = isinstance(horizon, numbers.Integral) and not isinstance(horizon, bool)
        if horizon is not None and not (whole and 0 < horizon <= MAX_HORIZON):
            raise InputError(f"horizon is {horizon!r}; give a whole number of steps from 1 to {MAX_HORIZON:,}")
        if gamma is None:
            gamma = DEFAULT_GAMMA if horizon is None else 1.0
        if not isinstance(gamma, numbers.Real) or not 0 <= float(gamma) <= 1:
            raise InputError(f"gamma is {gamma!r}; give a discount from 0 to 1, such as 0.99")
        return cls(float(gamma), None if horizon is None else int(horizon))

    def on(self, terminated: np.ndarray, longest: int) -> "Return":
        """For a log with these ends, whose longest episode has `longest` rows."""
        if self.gamma < 1 or self.horizon:
            return self
        if not terminated.any():
            raise InputError(
                "gamma is 1, but no logged episode ends by itself, so the return has no limit; give a horizon "
                f"(--horizon), such as the longest episode's {longest:,} steps, or a gamma below 1"
            )
        return replace(self, patience=PATIENCE * max(longest, math.ceil(1 / terminated.mean())))

    @property
    def steps(self) -> float:
        """The discounted number of steps in an episode that never ends."""
        return self.discounted(self.horizon or self.patience or math.inf)

    def discounted(self, steps: float) -> float:
        """1 + gamma + .., to `steps` terms."""
        return steps if self.gamma == 1 else (1 - self.gamma**steps) / (1 - self.gamma)

    def length(self, negligible: float) -> int:
        """The steps that matter: to the horizon, or until the discount falls to `negligible`."""
        fades = math.ceil(math.log(negligible) / math.log(max(self.gamma, negligible))) if self.gamma < 1 else math.inf
        return int(min(fades + 1, self.horizon or self.patience or math.inf))

    def bounds(self, reward: np.ndarray) -> tuple[float, float]:
        """The values that these rewards allow, if any of them could be earned at every step."""
        return min(0.0, float(reward.min())) * self.steps, max(0.0, float(reward.max())) * self.steps

    def likely_bounds(self, reward: np.ndarray, terminated: np.ndarray) -> tuple[float, float]:
        """Narrower bounds, in which a reward that is seen only at an end is earned once."""
        before_last = (self.horizon or self.patience or math.inf) - 1

        def most(sign: float) -> float:
            step, end = (float(np.max(sign * reward[rows], initial=0.0)) for rows in (~terminated, terminated))
            return max(end, step * self.steps, step * self.discounted(before_last) + self.gamma**before_last * end)

        return -most(-1.0) + 0.0, most(1.0)
