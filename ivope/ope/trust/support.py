"""How far a policy strays from the states and actions that the log holds, in the columns that bear on its value."""

from dataclasses import dataclass, replace

import numpy as np
import torch

from ivope.numerics.chunks import chunks
from ivope.numerics.kmeans import least_squared_distances, squared_distances
from ivope.numerics.sampling import generator_for, spread_rows
from ivope.ope.data.log import Log
from ivope.ope.model.dynamics import Dynamics
from ivope.ope.model.rollouts import Visits
from ivope.ope.model_free.inputs import View
from ivope.ope.study import Study

VISITS = 1500
REFERENCE_ROWS = 30_000
NEIGHBOURS = 30
# A state is novel when it is this many times further from the log than all but 1% of the log's own states.
NOVEL_DISTANCE = 1.5
LEAST_DISTANCE = 0.2  # but never within this many standard deviations
REMOTE_DISTANCE = 3.0  # and remote at this many times that
NOVEL_EXCESS = 0.1  # or novel when this share of a column's range beyond it
NOVEL_DEVIATION = 4.0  # a continuous action, in standard deviations of those logged nearby


@dataclass(frozen=True)
class Coverage:
    """What of a policy's behaviour the log does not show.

    Attributes:
        unlogged: bounds the discounted chance that the policy ever takes a discrete action which the log does not
            hold in such a state.
        never: the part of that which is due to actions that the log holds nowhere.
        actions: the actions concerned, the most taken first.
        novel: the share of the policy's visits to states, or continuous actions, unlike any in the log.
        remote: the part of that share which is far beyond them.
        exact: whether the problem is finite, so that these are counted and not estimated.
        steps: the discounted number of visits.
    """

    unlogged: float = 0.0
    never: float = 0.0
    actions: tuple[int, ...] = ()
    novel: float = 0.0
    remote: float = 0.0
    exact: bool = False
    steps: float = 0.0

    @classmethod
    def of(cls, counts: np.ndarray, log: Log) -> "Coverage":
        """From each action's discounted count of unlogged uses."""
        never = np.bincount(log.action, minlength=len(counts)) == 0
        named = [int(action) for action in np.argsort(-counts) if counts[action] > 0.1 * counts.max()]
        return cls(min(float(counts.sum()), 1.0), min(float(counts[never].sum()), 1.0), tuple(named))


def logged_visits(log: Log, rows: np.ndarray, weights: np.ndarray, rng: np.random.Generator) -> Visits:
    """A policy's visits without a model: the start states, and the next states of `rows` by their `weights`."""
    starts = log.start_obs[spread_rows(len(log.start_obs), VISITS // 3)]
    going = weights.clip(min=0) * log.gamma * ~log.terminated[rows] + 1e-300
    drawn = rng.choice(rows, VISITS - len(starts), p=going / going.sum())
    total = max(float(weights.sum()) - 1, 0.0)
    weight = np.r_[np.full(len(starts), 1 / len(starts)), np.full(len(drawn), total / len(drawn))]
    return Visits(np.concatenate([starts, log.next_obs[drawn]]), weight, *np.zeros((3, len(weight))))


def coverage(study: Study, view: View, visits: Visits, dynamics: Dynamics | None = None) -> Coverage:
    """If `dynamics` made the visits, they may be as far from the log as its steps from logged rows are."""
    log, visits, rng = study.log, visits.thinned(VISITS), np.random.default_rng(study.seed)
    rows = spread_rows(len(log), min(REFERENCE_ROWS, 2**24 // log.obs.shape[1]))
    key = "reference", view.relevant.tobytes()
    logged = torch.from_numpy(view.columns(log.obs[rows])[:, view.relevant].copy())
    limit = study.whole.once(key, lambda: _novel_distance(log, rows, logged))
    if dynamics:
        some = rng.integers(len(log), size=150 * dynamics.members)
        step = dynamics.step(log.obs[some], log.action[some], generator_for(study.seed, dynamics.device))
        drawn = torch.from_numpy(view.columns(step.next_obs[step.survival > 0.5])[:, view.relevant].copy())
        limit = max(limit, float(least_squared_distances(drawn, logged).quantile(0.98)) if len(drawn) else 0.0)
    choice = log.ask(study.policy, visits.obs, rng)
    inputs = view(visits.obs, choice)
    states = torch.from_numpy(np.ascontiguousarray(inputs.state))
    novelty = np.maximum((least_squared_distances(states, logged) / limit).sqrt().numpy(), visits.excess / NOVEL_EXCESS)
    novel, found = novelty > 1, Coverage()
    if log.n_actions is None:
        near, places = np.unique(rows[_neighbours(states, logged)], return_inverse=True)
        deviations = view(log.obs[near], log.ask(study.policy, log.obs[near], rng), log.action[near]).deviation
        deviations = deviations[places.reshape(len(states), -1)]
        novel |= (np.abs(inputs.deviation - deviations.mean(1)) > NOVEL_DEVIATION * deviations.std(1) + 0.01).any(1)
    else:
        chance = study.whole.behaviour.probabilities(visits.obs)
        unlogged = (choice > 0) & (chance < min(0.02 / log.n_actions, 100 / len(log)))
        doubtful = np.flatnonzero(unlogged.any(1))
        unlogged[doubtful[:, None], log.action[rows][_neighbours(states[doubtful], logged)]] = False
        unlogged |= np.bincount(log.action, minlength=log.n_actions) == 0
        found = Coverage.of(visits.weight @ (choice * unlogged), log)
    novel_share, remote = (float(np.average(own, weights=visits.weight)) for own in (novel, novelty > REMOTE_DISTANCE))
    return replace(found, novel=novel_share, remote=remote, steps=float(visits.weight.sum()))


def _novel_distance(log: Log, rows: np.ndarray, states: torch.Tensor) -> float:
    """The squared distance from the logged `states` at which one is novel."""
    probes, episodes, distances = spread_rows(len(rows), 1000), log.episode[rows], []
    # A row's neighbours in time say nothing of how densely the log covers it.
    windows = np.searchsorted(rows, rows[probes, None] + len(log) // 20 * np.array([-1, 1]) + [0, 1])
    for part in chunks(len(probes), len(rows)):
        squares = squared_distances(states[probes[part]], states).numpy()
        for own, probe, (start, stop) in zip(squares, probes[part], windows[part], strict=True):
            own[start:stop][episodes[start:stop] == episodes[probe]] = 1e30
        distances.append(squares.min(1))
    return max(NOVEL_DISTANCE**2 * float(np.quantile(np.concatenate(distances), 0.99)), LEAST_DISTANCE**2)


def _neighbours(states: torch.Tensor, logged: torch.Tensor) -> np.ndarray:
    count = min(NEIGHBOURS, len(logged))
    parts = (squared_distances(states[part], logged) for part in chunks(len(states), len(logged)))
    return torch.cat([part.topk(count, largest=False, sorted=False).indices for part in parts]).numpy()
