"""The logging policy's own return, measured as the estimates are.

An episode whose record stops is censored, not ended. As in Kaplan and Meier's estimator, the value is the sum over
steps t of gamma^t x P(alive at t) x the mean reward at t among the episodes still recorded. Past the longest
record, the reward and the chance of ending stay at their means over the later half of the steps.
"""

import math
from dataclasses import dataclass

import numpy as np

from ivope.ope.data.transitions import Transitions
from ivope.ope.returns import Return

_NEGLIGIBLE_DISCOUNT = 1e-12
_MOST_BROKEN = 0.1  # beyond this share, rows that do chain may do so by chance


@dataclass(frozen=True, eq=False)
class LogReturn:
    value: float
    standard_error: float  # sampling error and `tail_error`, added in squares
    episodes: int
    influence: np.ndarray  # one number an episode; they sum to 0, and their root sum of squares is the sampling error
    episode_ids: np.ndarray  # the `episode_index` of those episodes
    tail_error: float  # the allowance for what the records cannot show
    tail_share: float  # the discounted chance of outlasting the longest record


@dataclass(frozen=True, eq=False)
class _Records:
    """The rows in use, each with its episode (from 0) and its step in that episode."""

    episode: np.ndarray
    step: np.ndarray
    reward: np.ndarray
    ended: np.ndarray
    weight: np.ndarray
    episodes: int

    def by_episode(self, values: np.ndarray, rows: np.ndarray | slice = slice(None)) -> np.ndarray:
        return np.bincount(self.episode[rows], values, minlength=self.episodes)

    def steady_value(self, first: int, stop: int, gamma: float, steps: float) -> tuple[float, np.ndarray]:
        """The value of going on for `steps` more as in steps first..stop-1, and each episode's influence on it."""
        rows = (self.step >= first) & (self.step < stop)
        share = self.weight[rows] / self.weight[rows].sum()
        reward, decay = self.reward[rows], 1 - gamma * ~self.ended[rows]
        mean_reward, mean_decay = float(share @ reward), float(share @ decay)
        total, slope = _geometric_sum(mean_decay, steps)
        change = total * (reward - mean_reward) + slope * mean_reward * (decay - mean_decay)
        return mean_reward * total, self.by_episode(share * change, rows)


def log_return(
    data: Transitions, returns: Return, values: np.ndarray | None = None, episodes: np.ndarray | None = None
) -> LogReturn | None:
    """The value of the policy that made the log. None if no run of rows can be followed from a start state.

    Args:
        values: [len(data)], summed in place of the reward.
        episodes: the `episode_index` of each episode to use. By default, all are.
    """
    returns = returns.on(data.terminated, int(data.runs.lengths.max()))
    gamma, signal = returns.gamma, data.reward if values is None else values
    run_weight = np.bincount(data.originals, data.start_weights, len(data.originals))  # copies add to their original
    if episodes is not None:
        run_weight *= np.bincount(data.originals[episodes], minlength=len(run_weight)) > 0
    if data.runs.broken_share > _MOST_BROKEN or not run_weight.any():
        return None
    episode_ids = np.flatnonzero(run_weight)
    records = _records(data, signal, episode_ids, run_weight[episode_ids], returns.length(_NEGLIGIBLE_DISCOUNT))
    if not len(records.step):
        return None

    step, weight = records.step, records.weight
    at_risk = np.bincount(step, weight)
    reward = np.bincount(step, weight * records.reward) / at_risk
    goes_on = np.bincount(step, weight * ~records.ended) / at_risk
    reach = np.r_[1.0, np.cumprod(gamma * goes_on)]  # gamma^t x P(alive at t), for t = 0..longest
    longest = len(at_risk)
    left = (returns.horizon or returns.patience or math.inf) - longest
    tail_share = float(reach[-1]) if left else 0.0
    # With neither discount nor horizon, the tail is finite only if its steps hold an end.
    first = 0 if returns.patience and (goes_on[longest // 2 :] == 1).all() else longest // 2
    tail, tail_influence = records.steady_value(first, longest, gamma, left)
    from_step = np.cumsum((reach * np.r_[reward, tail])[::-1])[::-1]  # the part of the value earned from t on

    if_going_on = np.divide(from_step[1:], goes_on, out=np.zeros(longest), where=goes_on > 0)
    residual = reach[step] * (records.reward - reward[step]) + if_going_on[step] * (~records.ended - goes_on[step])
    influence = records.by_episode(weight / at_risk[step] * residual) + tail_share * tail_influence
    influence *= math.sqrt(records.episodes / max(1, records.episodes - 1))

    # One episode shows no sampling error, and two steps show no trend: both fall back on the rewards' own scale.
    end_at_once = abs(tail) * bool(data.terminated.any())
    ahead = returns.discounted(left)
    if returns.patience:
        ahead = _geometric_sum(float(weight @ records.ended / weight.sum()), left)[0]
    if records.episodes == 1:
        tail_error = max(float(signal.std(dtype=float)) * returns.steps, end_at_once)
    elif longest < 3:
        tail_error = tail_share * max(float(signal.std(dtype=float)) * ahead, end_at_once)
    else:
        widest = max(float(np.ptp(signal)) * ahead, end_at_once)
        tail_error = tail_share * min(widest, _drift(records, longest, gamma, left, ahead))
    error = math.hypot(float(np.linalg.norm(influence)), tail_error)
    return LogReturn(float(from_step[0]), error, records.episodes, influence, episode_ids, tail_error, tail_share)


def _geometric_sum(decay: float, steps: float) -> tuple[float, float]:
    """The sum of (1 - decay)^t over t < `steps`, and its derivative in `decay`."""
    if steps <= 1 or decay * steps < 1e-6:
        return steps, -steps * (steps - 1) / 2
    last = max(0.0, 1 - decay) ** (steps - 1)
    total = (1 - last * (1 - decay)) / decay
    return total, ((steps * last if last else 0.0) - total) / decay


def _records(
    data: Transitions, signal: np.ndarray, episode_ids: np.ndarray, episode_weight: np.ndarray, horizon: int
) -> _Records:
    """Each chosen run, as far as it chains and for at most `horizon` steps."""
    runs = data.runs
    starts = runs.starts[episode_ids]
    stops = np.flatnonzero(np.r_[runs.first | runs.broken, True] | np.r_[False, runs.by_place(data.terminated)])
    lengths = np.minimum(stops[np.searchsorted(stops, starts, side="right")] - starts, horizon)
    episode = np.repeat(np.arange(len(starts)), lengths)
    step = np.arange(len(episode)) - (np.cumsum(lengths) - lengths)[episode]
    rows = runs.rows(starts[episode] + step)
    weight = episode_weight[episode]
    if data.weight is not None:
        weight *= data.weight[rows] / data.weight.max()
        # The record stops at the first step that has no weight at all.
        kept = step < np.argmin(np.r_[np.bincount(step, weight), 0] > 0)
        episode, step, rows, weight = episode[kept], step[kept], rows[kept], weight[kept]
    return _Records(episode, step, signal[rows].astype(float), data.terminated[rows], weight, len(starts))


def _drift(records: _Records, longest: int, gamma: float, left: float, ahead: float) -> float:
    """How far the tail's value would move if the trend of the late steps, less its noise, went on for `ahead` steps."""
    first = longest // 2
    middle = (first + longest) // 2
    earlier, earlier_influence = records.steady_value(first, middle, gamma, left)
    later, later_influence = records.steady_value(middle, longest, gamma, left)
    noise = 2 * np.linalg.norm(later_influence - earlier_influence)
    change = math.sqrt(max(0.0, (later - earlier) ** 2 - noise**2))
    return change * (1 + 2 * ahead / (longest - first))
