"""Per-decision importance sampling on plain arrays (Precup, Sutton and Singh 2000; Thomas and Brunskill 2016).

With rho_t the product of an episode's ratios up to step t, the estimate is the sum over t of gamma^t mean(rho_t y_t).
For y = r that is IPS. For y = r + gamma V(s') - Q(s, a), added to the mean of V(s_0), it is the doubly robust estimate.
"""

from dataclasses import dataclass

import numpy as np

LARGEST = 1e100  # keeps squares of products finite


@dataclass(frozen=True, eq=False)
class Steps:
    """Episodes laid out step after step: those of step t lie between `edges[t]` and `edges[t + 1]`.

    Attributes:
        rows, episode, ended: for each place, its row, its episode from 0, and whether the episode ends there.
    """

    rows: np.ndarray
    episode: np.ndarray
    ended: np.ndarray
    edges: np.ndarray

    @classmethod
    def of(cls, first: np.ndarray, successor: np.ndarray, terminated: np.ndarray, most: int) -> "Steps":
        """Follows each episode from its row in `first`, for at most `most` steps."""
        rows, episodes = [first], [np.arange(len(first))]
        while len(rows) < most and (goes_on := successor[rows[-1]] >= 0).any():
            episodes.append(episodes[-1][goes_on])
            rows.append(successor[rows[-1][goes_on]])
        every = np.concatenate(rows)
        return cls(every, np.concatenate(episodes), terminated[every], np.cumsum([0, *map(len, rows)]))

    @classmethod
    def single(cls, n: int) -> "Steps":
        """n episodes of one step."""
        return cls(np.arange(n), np.arange(n), np.ones(n, bool), np.array([0, n]))

    def __len__(self) -> int:
        return len(self.edges) - 1

    @property
    def step(self) -> np.ndarray:
        return np.repeat(np.arange(len(self)), np.diff(self.edges))


@dataclass(frozen=True, eq=False)
class Sum:
    """An importance-weighted sum.

    Attributes:
        influence: each episode's, adding to 0.
        weights: what multiplies each place's y.
        means, alive, goes_on: for each step, the weighted mean of y, and the weighted shares of episodes that take the
            step and that go on from it.
        mean_weight, effective: for each step, the mean of rho and its effective number of episodes.
    """

    value: float
    influence: np.ndarray
    weights: np.ndarray
    means: np.ndarray
    alive: np.ndarray
    goes_on: np.ndarray
    mean_weight: np.ndarray
    effective: np.ndarray


def per_decision(
    steps: Steps,
    ratio: np.ndarray,
    y: np.ndarray,
    gamma: float = 1.0,
    normalise: bool = False,
    weight: np.ndarray | None = None,
) -> Sum:
    """The sum for `ratio` and `y` at each place of `steps`, with a `weight` for each episode.

    An episode that has ended keeps its weight and earns 0. One whose record merely stops hands its weight to those
    still recorded, as in Kaplan and Meier's estimator. `normalise` divides each step's weights by their sum.
    """
    count, step, ended = int(steps.edges[1]), steps.step, steps.ended
    own = np.full(count, 1 / count) if weight is None else weight / weight.sum()
    running, rho = own.copy(), np.empty(len(y))
    for start, stop in zip(steps.edges[:-1], steps.edges[1:], strict=True):
        episodes = steps.episode[start:stop]
        rho[start:stop] = running[episodes] = np.minimum(running[episodes] * ratio[start:stop], LARGEST)

    def by_step(values: np.ndarray) -> np.ndarray:
        return np.bincount(step, values, len(steps))

    def with_ended(values: np.ndarray) -> np.ndarray:
        return by_step(values) + np.r_[0, np.cumsum(by_step(values * ended))[:-1]]

    plain = own[steps.episode]
    rho *= np.cumprod(np.r_[1, by_step(plain * ~ended)[:-1] / by_step(plain)[1:]])[step]
    total = with_ended(rho)
    divisor = np.maximum(total, 1e-300) if normalise else np.ones(len(steps))
    shares, discount = rho / divisor[step], gamma ** np.arange(len(steps), dtype=float)
    means, weights = by_step(shares * y), shares * discount[step]
    value = float(discount @ means)
    influence = np.bincount(steps.episode, weights * y, count)
    if normalise:
        pull = discount * means / divisor
        later = np.r_[np.cumsum(pull[::-1])[::-1][1:], 0]
        influence -= np.bincount(steps.episode, rho * (pull[step] + ended * later[step]), count)
    else:
        influence -= own * value
    effective = total**2 / np.maximum(with_ended(rho**2), 1e-300)
    return Sum(value, influence, weights, means, by_step(shares), by_step(shares * ~ended), total, effective)
