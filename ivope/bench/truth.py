"""On catch: a policy's exact value, and the best that a log alone can tell."""

from collections.abc import Callable

import numpy as np

from ivope.bench.case import GAMMA
from ivope.bench.tasks import N_ACTIONS
from ivope.bench.tasks.catch import Catch
from ivope.bench.tasks.values import Process, true_values
from ivope.errors import InputError
from ivope.ope.data.policies import Policy
from ivope.ope.data.transitions import Transitions
from ivope.ope.returns import Return

MAX_STATES = 2000  # the tabular estimate solves a dense system of this size


def catch_value(task: Catch, policy: Callable | None = None, gamma: float = GAMMA) -> float:
    """The exact value. With no policy, the value of the best one."""
    if policy is None:
        return Process.of(task).value(None, Return(gamma))
    return true_values(task, [Policy("policy", policy)], Return(gamma), np.random.default_rng(0))["policy"].value


def tabular_estimate(data: Transitions, policy: Callable, gamma: float = GAMMA) -> float:
    """The policy's exact value in the process that a catch log's counts describe. Unvisited pairs are worth 0."""
    obs = np.ascontiguousarray(np.concatenate([data.obs, data.next_obs, data.start_obs]))
    as_bytes = obs.reshape(len(obs), -1).view(f"V{obs[0].nbytes}").ravel()  # sorts far faster than rows of floats
    _, first, index = np.unique(as_bytes, return_index=True, return_inverse=True)
    size = len(first)
    if size > MAX_STATES:
        raise InputError(f"a tabular estimate needs at most {MAX_STATES:,} distinct states; this log has {size:,}")
    state, next_state, start = np.split(index, [len(data), 2 * len(data)])

    weight = np.ones(len(data)) if data.weight is None else data.weight
    pair = state * N_ACTIONS + data.action
    visits = np.bincount(pair, weight)[pair]
    # Each row's share of what happens when the policy acts in that row's state.
    share = _probabilities(policy, obs[first])[state, data.action] * weight / np.where(visits > 0, visits, 1)
    reward = np.bincount(state, share * data.reward, size)
    flow = np.bincount(state * size + next_state, share * ~data.terminated, size**2).reshape(size, size)
    return float(np.linalg.solve(np.eye(size) - gamma * flow, reward)[start].mean())


def _probabilities(policy: Callable, obs: np.ndarray) -> np.ndarray:
    output = np.asarray(policy(obs))
    return np.eye(N_ACTIONS)[output] if output.ndim == 1 else output
