"""A policy's rollouts in the learned model."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from ivope import progress
from ivope.numerics.sampling import generator_for, spread_rows
from ivope.ope.data.log import Log
from ivope.ope.data.policies import Policy, draw_actions
from ivope.ope.model.dynamics import Dynamics

VISITS = 15_000
NEGLIGIBLE = 2e-3  # a discount past which the rest of a return is extrapolated
THINNING_INTERVAL = 8
LEAST_EPISODES = 16  # for each member
USUAL_STEPS = 200  # what an episode costs at gamma 0.99, after thinning
MAX_STEPS = 20_000  # without a horizon


@dataclass(frozen=True, eq=False)
class Visits:
    """States where a policy acts, in random order. Their `weight` sums to the discounted number of steps.

    Attributes:
        step, segment: the step of the episode, and the segment of its start.
        excess: how far the state lay outside the logged limits before it was clipped, in units of a column's range.
    """

    obs: np.ndarray
    weight: np.ndarray
    step: np.ndarray
    segment: np.ndarray
    excess: np.ndarray

    def thinned(self, most: int) -> "Visits":
        rows = spread_rows(len(self.obs), most)
        weight = self.weight[rows] * self.weight.sum() / self.weight[rows].sum()
        return Visits(self.obs[rows], weight, self.step[rows], self.segment[rows], self.excess[rows])


@dataclass(frozen=True, eq=False)
class Rollouts:
    """Mean returns in each member of the model.

    Attributes:
        values, segment_values: `[members, signals]` and `[members, segments, signals]`. A log without segments has one.
        error: the Monte Carlo standard error of the mean over members, `[signals]`.
        unfinished: the share of episodes that were still going when patience ran out.
    """

    values: np.ndarray
    segment_values: np.ndarray
    error: np.ndarray
    unfinished: float
    visits: Visits

    @property
    def value(self) -> float:
        """The reward's median over the members, as one in several goes astray."""
        return float(np.median(self.values[:, 0]))


def roll_out(log: Log, dynamics: Dynamics, policy: Policy, episodes: int, seed: int) -> Rollouts:
    """Runs about `episodes` episodes from the start states: more if they are short, and fewer if they are long.

    An episode's weight falls by the discount and its chance of ending. As the weights fall, episodes are resampled to
    fewer, so late steps cost little. Each source of chance has its own stream, so policies meet the same luck.
    """
    for_starts, for_policy, for_actions, for_thinning, for_visits = np.random.default_rng(seed).spawn(5)
    generator, members, returns = generator_for(seed, dynamics.device), dynamics.members, log.returns
    segment_of = np.zeros(len(log.start_obs), int) if log.start_segment is None else log.start_segment
    starts, share = _starts(segment_of, members, _affordable(log, dynamics, episodes) // members, for_starts)
    count, segment = starts.shape[1], segment_of[starts.ravel()]
    # `origin` names the episode that each survivor of thinning descends from.
    obs, origin, weight = log.start_obs[starts.ravel()], np.arange(starts.size), np.full(starts.shape, 1 / count)
    totals, excess, seen = np.zeros((starts.size, log.signals.shape[1])), np.zeros(starts.size), []
    # Weight that thinning takes from an episode earns the member's mean meanwhile. That leaves the member's total
    # alone, and keeps the luck of thinning out of the segments' values and the standard error.
    lent = np.zeros(starts.shape)
    length = min(returns.length(NEGLIGIBLE), returns.horizon or MAX_STEPS)
    rate = VISITS / min(returns.steps, 1 / max(log.terminated.mean(), 1e-9))  # states kept for each unit of weight
    for step in progress.steps(f"rollouts of {policy.name}", length):
        mass, present = weight.sum(1), weight.ravel() * share[origin] / members
        rows = _resample(present[None], min(math.ceil(rate * present.sum()), len(obs)), for_visits)[0]
        often = np.full(len(rows), present.sum() / len(rows))
        seen.append((obs[rows], often, np.full(len(rows), step), segment[origin[rows]], excess[rows]))

        choice = log.ask(policy, obs, for_policy)
        action = draw_actions(choice, for_actions) if log.n_actions else choice
        obs, reward, survival, excess = dynamics.step(obs, action, generator)
        earned = weight.reshape(-1, 1) * reward
        usual = earned.reshape(*weight.shape, -1).sum(1) / mass[:, None]
        earned = _by_origin(earned, origin, starts.size) + (lent[..., None] * usual[:, None]).reshape(totals.shape)
        totals += earned
        weight = weight * log.gamma * survival.reshape(weight.shape) + 1e-300
        left = weight.sum(1, keepdims=True)
        lent *= left / mass[:, None]
        if left.max() < NEGLIGIBLE * 1e-3:
            break
        if step % THINNING_INTERVAL == THINNING_INTERVAL - 1 and step < length - 1:
            kept = _resample(weight, max(LEAST_EPISODES, math.ceil(count * left.mean() ** 0.5)), for_thinning)
            rows = (kept + weight.shape[1] * np.arange(members)[:, None]).ravel()
            lent += np.bincount(origin, weight.ravel(), starts.size).reshape(starts.shape)
            obs, origin, excess = obs[rows], origin[rows], excess[rows]
            weight = np.repeat(left / kept.shape[1], kept.shape[1], 1)
            lent -= np.bincount(origin, weight.ravel(), starts.size).reshape(starts.shape)
    if log.gamma < 1:  # what is left goes on as the last step did
        decay = np.minimum(left[:, 0] / mass, log.gamma)
        rest = decay * (1 - decay ** ((returns.horizon or math.inf) - step - 1)) / (1 - decay)
        totals += earned * np.repeat(rest, count)[:, None]

    totals = totals.reshape(members, count, -1) * count
    within = np.stack([totals[:, segment[:count] == index].mean(1) for index in range(segment_of.max() + 1)], 1)
    values = np.bincount(segment_of) / len(segment_of) @ within
    deviations = (totals - within[:, segment[:count]]).reshape(starts.size, -1) * share[:, None]
    unfinished = float(left.mean()) if returns.patience else 0.0
    return Rollouts(values, within, _error(deviations, starts.ravel()), unfinished, _visits(seen, for_visits))


def _by_origin(values: np.ndarray, origin: np.ndarray, count: int) -> np.ndarray:
    return np.column_stack([np.bincount(origin, column, count) for column in values.T])


def _affordable(log: Log, dynamics: Dynamics, episodes: int) -> int:
    """As many episodes as take about the usual time."""
    longest = log.returns.steps * (1 if log.returns.horizon else 2)
    likely = min(longest, 2 / max(log.terminated.mean(), 1e-9))
    scale = math.sqrt(USUAL_STEPS / likely) if likely < USUAL_STEPS else max(0.1, min(1, 1.5 * USUAL_STEPS / likely))
    return int(min(episodes * dynamics.episode_share, 2**18 / log.obs.shape[1]) * scale)


def _starts(segment: np.ndarray, members: int, count: int, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
    """About `count` start rows for each member, and flat weights that undo the favour shown to small segments."""
    sizes = np.bincount(segment)
    quotas = np.maximum(count * sizes // len(segment), max(LEAST_EPISODES, count // (2 * len(sizes))))
    # Where it can, a member runs every start equally often.
    quotas = np.where(quotas >= sizes, np.rint(quotas / sizes).astype(int) * sizes, quotas)
    rows = [rng.permutation(np.flatnonzero(segment == index)) for index in range(len(sizes))]
    starts = np.concatenate([np.resize(own, (members, quota)) for own, quota in zip(rows, quotas, strict=True)], 1)
    return starts, (sizes / len(segment) * quotas.sum() / quotas)[segment[starts.ravel()]]


def _error(deviations: np.ndarray, starts: np.ndarray) -> np.ndarray:
    """The standard error of the mean of `[episodes, signals]`. Start states add none once each is run several times."""
    runs, freedom = np.bincount(starts), len(starts)
    if runs.min() > 1:
        means = _by_origin(deviations, starts, len(runs)) / runs[:, None]
        deviations, freedom = deviations - means[starts], len(starts) - len(runs)
    return np.sqrt(np.square(deviations).sum(0) / freedom / len(starts))


def _visits(seen: Sequence[tuple[np.ndarray, ...]], rng: np.random.Generator) -> Visits:
    obs, weight, step, segment, excess = map(np.concatenate, zip(*seen, strict=True))
    rows = rng.permutation(_resample(weight[None], VISITS, rng)[0])
    return Visits(obs[rows], np.full(VISITS, weight.sum() / VISITS), step[rows], segment[rows], excess[rows])


def _resample(weight: np.ndarray, count: int, rng: np.random.Generator) -> np.ndarray:
    """For each row of `weight`, `count` evenly spaced draws of a column."""
    totals = np.cumsum(weight, 1)
    places = [np.searchsorted(total, (np.arange(count) + rng.random()) * (total[-1] / count)) for total in totals]
    return np.minimum(places, weight.shape[1] - 1)
