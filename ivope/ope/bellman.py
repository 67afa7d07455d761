"""The Bellman equation as an IV problem: Z = (s, a), X = (s', a', s, a), Y = r, and h is Q."""

import math
from functools import partial

import numpy as np
import torch

from ivope.iv import Points, Problem, Term
from ivope.numerics.sampling import spread_rows
from ivope.ope.data.log import Log
from ivope.ope.data.policies import Policy
from ivope.ope.model.dynamics import Dynamics

# A policy that samples its actions is asked repeatedly where rows are few, until it has made this many draws.
DRAWS = 100_000
MAX_CONTINUOUS_TERMS = 3


def bellman_problem(log: Log, policy: Policy, seed: int) -> Problem:
    """E[r - Q(s, a) + gamma (1 - terminated) Q(s', a') | s, a] = 0, with the policy's value as the target."""
    rng = np.random.default_rng(seed)
    probe = log.obs[spread_rows(len(log), 1000)]
    probe = np.resize(probe, (max(len(probe), 200), probe.shape[1]))
    samples = not np.array_equal(log.ask(policy, probe, rng), log.ask(policy, probe, rng))

    def draws(obs: np.ndarray) -> int:
        # Wide observations get fewer, to bound memory.
        return math.ceil(min(DRAWS, 100 * DRAWS / obs.shape[1]) / len(obs)) if samples else 1

    next_points = log.derived("next points", lambda: Points(log.next_obs))
    following = _next_terms(log, policy, next_points, ~log.terminated, rng, draws(log.next_obs))
    start = log.start_obs
    if log.n_actions is None:
        repeated = np.tile(start, (draws(start), 1))
        target = log.term(repeated, log.ask(policy, repeated, rng))
    else:
        target = Term(
            log.derived("start points", lambda: Points(start)), _mean_choice(log, policy, start, rng, draws(start))
        )

    def treatment() -> np.ndarray:
        if log.n_actions is None:
            return np.column_stack([following[0].points.values, log.obs, log.action])
        return np.column_stack(
            [log.next_obs, log.ask(policy, log.next_obs, np.random.default_rng(seed)), log.obs, log.action]
        )

    preference = None if log.n_actions is None else _preference(log, log.ask(policy, log.obs, rng))
    redraw = partial(_redrawn, log, policy, target)
    stencil = log.logged, *following
    return Problem(stencil, log.logged, log.reward, log.weight, target, log.bounds, preference, treatment, redraw)


def _redrawn(
    log: Log, policy: Policy, target: Term, rows: np.ndarray, seed: int, generator: torch.Generator
) -> Problem:
    dynamics = log.derived(("dynamics", seed, generator.device), lambda: Dynamics.fit(log, seed, generator.device))
    rows = np.resize(rows, -(-len(rows) // dynamics.members) * dynamics.members)
    return simulated_problem(log, policy, dynamics, log.obs[rows], log.action[rows], target, generator)


def simulated_problem(
    log: Log,
    policy: Policy,
    dynamics: Dynamics,
    obs: np.ndarray,
    action: np.ndarray,
    target: Term,
    generator: torch.Generator,
) -> Problem:
    """The Bellman problem on steps taken in the learned model."""
    step = dynamics.step(obs, action, generator)
    rng = np.random.default_rng(int(torch.randint(2**62, (), generator=generator, device=generator.device)))
    taken = log.term(obs, action)
    stencil = taken, *_next_terms(log, policy, Points(step.next_obs), step.survival, rng)
    return Problem(stencil, taken, step.reward[:, 0], np.ones(len(obs)), target, log.bounds)


def _next_terms(
    log: Log, policy: Policy, points: Points, survival: np.ndarray, rng: np.random.Generator, draws: int = 1
) -> list[Term]:
    """The terms of -gamma survival E Q(s', a'). The mean over a' is exact where the policy gives probabilities."""
    discount = -log.gamma * survival[:, None]
    if log.n_actions is not None:
        return [Term(points, discount * _mean_choice(log, policy, points.values, rng, draws))]
    count = min(draws, MAX_CONTINUOUS_TERMS)
    drawn = [log.term(points.values, log.ask(policy, points.values, rng)) for _ in range(count)]
    return [Term(term.points, discount / count) for term in drawn]


def _preference(log: Log, choice: np.ndarray, grades: int = 20) -> np.ndarray:
    """Roughly pi(a | s) over the log's chance of a: how often the policy takes a, over how often the log does, among
    the states where the policy's chance of a is about the same."""
    n_actions = choice.shape[1]
    groups = np.rint(np.sqrt(choice) * grades).astype(np.int32) * n_actions + np.arange(n_actions, dtype=np.int32)
    own = groups[np.arange(len(log)), log.action]
    wanted = np.bincount(groups.ravel(), (choice * log.weight[:, None]).ravel())
    return (wanted[own] + 1) / (np.bincount(own, log.weight)[own] + 1)


def _mean_choice(log: Log, policy: Policy, obs: np.ndarray, rng: np.random.Generator, draws: int) -> np.ndarray:
    choice = log.ask(policy, np.tile(obs, (draws, 1)) if draws > 1 else obs, rng)
    total = choice.reshape(draws, len(obs), -1).sum(0, dtype=np.float64)
    # In float64, since the value magnifies any shortfall from 1 by 1 / (1 - gamma).
    return total / np.einsum("na->n", total)[:, None]
