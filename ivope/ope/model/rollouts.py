"""A policy's rollouts in the learned model."""

import math
from dataclasses import dataclass

import numpy as np

from ivope import progress
from ivope.numerics.sampling import generator_for, spread_rows
from ivope.ope.data.log import Log
from ivope.ope.data.policies import Policy, draw_actions
from ivope.ope.model.dynamics import MEMBERS, Dynamics

VISITS = 2500 * MEMBERS
LEAST_MASS = 2e-3
THINNING_INTERVAL = 8
MAX_STEPS = 20_000


@dataclass(frozen=True, eq=False)
class Visits:
    """States where a policy acts, and how often: `weight` sums to the discounted number of steps."""

    obs: np.ndarray
    weight: np.ndarray

    def thinned(self, most: int) -> "Visits":
        rows = spread_rows(len(self.obs), most)
        return Visits(self.obs[rows], self.weight[rows] * self.weight.sum() / self.weight[rows].sum())


@dataclass(frozen=True, eq=False)
class Rollouts:
    """The mean return in each member of the model, and a sample of the states visited."""

    values: np.ndarray
    visits: Visits

    @property
    def value(self) -> float:
        """The median, as one member in several goes astray."""
        return float(np.median(self.values))


def roll_out(log: Log, dynamics: Dynamics, policy: Policy, episodes: int, seed: int) -> Rollouts:
    """Runs about `episodes` episodes from the start states, shared among the members.

    An episode does not end at random: its weight falls by the discount and its chance of ending. As the weights fall,
    episodes are resampled to fewer, so late steps cost little.
    """
    rng, generator = np.random.default_rng(seed), generator_for(seed, dynamics.encode.device)
    count = max(16, min(episodes, 2**19 // log.obs.shape[1]) // MEMBERS)
    starts = np.resize(rng.permutation(len(log.start_obs)), MEMBERS * count)
    obs, weight = log.start_obs[starts], np.full((MEMBERS, count), 1 / count)
    values, seen, shares = np.zeros(MEMBERS), [], []
    horizon = math.ceil(math.log(LEAST_MASS) / math.log(max(log.gamma, LEAST_MASS)))
    rate = VISITS * max(1 - log.gamma, 0.02, float(log.terminated.mean()))  # states kept for each unit of weight
    for step in progress.steps(f"rollouts of {policy.name}", min(horizon + 1, MAX_STEPS)):
        mass = weight.sum(1)
        sample = _resample(weight.reshape(1, -1), math.ceil(rate * mass.mean()), rng)[0]
        seen.append(obs[sample])
        shares.append(np.full(len(sample), mass.mean() / len(sample)))

        choice = log.ask(policy, obs, rng)
        obs, reward, survival = dynamics.step(obs, draw_actions(choice, rng) if log.n_actions else choice, generator)
        earned = (weight * reward.reshape(weight.shape)).sum(1)
        values += earned
        weight = weight * log.gamma * survival.reshape(weight.shape) + 1e-300
        if weight.sum(1).max() < LEAST_MASS * 1e-3:
            break
        if step % THINNING_INTERVAL == THINNING_INTERVAL - 1:
            left = weight.sum(1, keepdims=True)
            kept = _resample(weight, max(16, math.ceil(count * left.mean() ** 0.5)), rng)
            obs = obs[(kept + weight.shape[1] * np.arange(MEMBERS)[:, None]).ravel()]
            weight = np.repeat(left / kept.shape[1], kept.shape[1], 1)
    # What is left goes on as the last step did.
    decay = np.minimum(weight.sum(1) / mass, log.gamma)
    values += earned * decay / (1 - decay)
    share = np.concatenate(shares)
    sample = rng.permutation(_resample(share[None], VISITS, rng)[0])
    return Rollouts(values, Visits(np.concatenate(seen)[sample], np.full(VISITS, share.sum() / VISITS)))


def _resample(weight: np.ndarray, count: int, rng: np.random.Generator) -> np.ndarray:
    """For each row of `weight`, `count` evenly spaced draws of a column."""
    totals = np.cumsum(weight, 1)
    places = [np.searchsorted(total, (np.arange(count) + rng.random()) * (total[-1] / count)) for total in totals]
    return np.minimum(places, weight.shape[1] - 1)
