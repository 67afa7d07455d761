"""The logging policy's own value, discounted with no time limit, so that it compares with the estimates.

An episode whose record stops is censored, not ended. As in Kaplan and Meier's estimator, the value is the sum over
steps t of gamma^t x P(alive at t) x the mean reward at t among the episodes still recorded. Past the longest
record, the reward and the chance of ending stay at their means over the later half of the steps.
"""

import math
from dataclasses import dataclass

import numpy as np

from ivope.errors import InputError
from ivope.ope.data.observations import Layout, count, take
from ivope.ope.data.transitions import Transitions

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

    def steady_value(self, first: int, stop: int, gamma: float) -> tuple[float, np.ndarray]:
        """The value of going on for ever as in steps first..stop-1, and each episode's influence on it."""
        rows = (self.step >= first) & (self.step < stop)
        share = self.weight[rows] / self.weight[rows].sum()
        reward, decay = self.reward[rows], 1 - gamma * ~self.ended[rows]
        value = float(share @ reward / (share @ decay))
        return value, self.by_episode(share * (reward - value * decay), rows) / (share @ decay)


def log_return(data: Transitions, gamma: float) -> LogReturn | None:
    """The value of the policy that made the log. None if no run of rows can be followed from a start state."""
    if not 0 <= gamma < 1:
        raise InputError(f"gamma must be at least 0 and below 1, not {gamma}")
    run_weight = _run_weights(data)
    if data.runs.broken_share > _MOST_BROKEN or not run_weight.any():
        return None
    episode_ids = np.flatnonzero(run_weight)
    records = _records(data, episode_ids, run_weight[episode_ids], gamma)
    if not len(records.step):
        return None

    step, weight = records.step, records.weight
    at_risk = np.bincount(step, weight)
    reward = np.bincount(step, weight * records.reward) / at_risk
    goes_on = np.bincount(step, weight * ~records.ended) / at_risk
    reach = np.r_[1.0, np.cumprod(gamma * goes_on)]  # gamma^t x P(alive at t), for t = 0..longest
    longest, tail_share = len(at_risk), float(reach[-1])
    tail, tail_influence = records.steady_value(longest // 2, longest, gamma)
    from_step = np.cumsum((reach * np.r_[reward, tail])[::-1])[::-1]  # the part of the value earned from t on

    if_going_on = np.divide(from_step[1:], goes_on, out=np.zeros(longest), where=goes_on > 0)
    surprise = reach[step] * (records.reward - reward[step]) + if_going_on[step] * (~records.ended - goes_on[step])
    influence = records.by_episode(weight / at_risk[step] * surprise) + tail_share * tail_influence
    influence *= math.sqrt(records.episodes / max(1, records.episodes - 1))

    # One episode shows no sampling error, and two steps show no trend: both fall back on the rewards' own scale.
    end_at_once = abs(tail) * bool(data.terminated.any())
    if records.episodes == 1 or longest < 3:
        spread = max(float(data.reward.std(dtype=float)) / (1 - gamma), end_at_once)
        tail_error = spread * (1.0 if records.episodes == 1 else tail_share)
    else:
        widest = max(float(np.ptp(data.reward)) / (1 - gamma), end_at_once)
        tail_error = tail_share * min(widest, _drift(records, longest, gamma))
    error = math.hypot(float(np.linalg.norm(influence)), tail_error)
    return LogReturn(float(from_step[0]), error, records.episodes, influence, episode_ids, tail_error, tail_share)


def _run_weights(data: Transitions) -> np.ndarray:
    """For each run, a weight that makes the runs' first states a sample of the start states. 0 leaves it out."""
    runs = data.runs
    if data.initial_obs is None:
        return np.ones(len(runs.starts))
    layout, starts = Layout.of(data.obs), count(data.initial_obs)
    flat = np.concatenate([layout.flatten(data.initial_obs), layout.flatten(take(data.obs, runs.rows(runs.starts)))])
    flat = np.ascontiguousarray(flat + 0.0)  # -0.0 has other bytes than 0.0
    _, state = np.unique(flat.view(f"V{flat[0].nbytes}").ravel(), return_inverse=True)
    wanted, found = (np.bincount(part, minlength=state.max() + 1) for part in (state[:starts], state[starts:]))
    if wanted[found > 0].sum() < starts / 2:
        return np.zeros(len(runs.starts))
    return wanted[state[starts:]] / found[state[starts:]]


def _records(data: Transitions, episode_ids: np.ndarray, episode_weight: np.ndarray, gamma: float) -> _Records:
    """Each chosen run, as far as it chains and the discount leaves anything."""
    runs = data.runs
    starts = runs.starts[episode_ids]
    stops = np.flatnonzero(np.r_[runs.first | runs.broken, True] | np.r_[False, runs.by_place(data.terminated)])
    horizon = math.ceil(math.log(_NEGLIGIBLE_DISCOUNT) / math.log(gamma)) if gamma else 1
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
    return _Records(episode, step, data.reward[rows], data.terminated[rows], weight, len(starts))


def _drift(records: _Records, longest: int, gamma: float) -> float:
    """How far the tail's value would move if the trend of the late steps, less its noise, went on."""
    first = longest // 2
    middle = (first + longest) // 2
    earlier, earlier_influence = records.steady_value(first, middle, gamma)
    later, later_influence = records.steady_value(middle, longest, gamma)
    noise = 2 * np.linalg.norm(later_influence - earlier_influence)
    change = math.sqrt(max(0.0, (later - earlier) ** 2 - noise**2))
    return change * (1 + 2 / ((1 - gamma) * (longest - first)))
