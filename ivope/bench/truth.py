"""True values: exact on catch, from rollouts elsewhere. Also the best that a catch log alone can tell."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from ivope.bench.agents.network import QPolicy
from ivope.bench.case import GAMMA
from ivope.bench.rollouts import returns
from ivope.bench.tasks import N_ACTIONS, Task
from ivope.bench.tasks.catch import Catch
from ivope.errors import InputError
from ivope.ope.data.transitions import Transitions

BATCH = 4096  # episodes; few enough for the network's activations to stay in the processor's cache
MAX_STATES = 2000  # the tabular estimate solves a dense system of this size


class Truth(NamedTuple):
    """A policy's value and its standard error."""

    value: float
    error: float


def true_value(task: Task, policy: QPolicy, max_error: float, rng: np.random.Generator) -> Truth:
    """The expected discounted return, with a standard error of at most `max_error`."""
    if isinstance(task, Catch):
        return Truth(catch_value(task, policy), 0.0)
    sample = np.concatenate([returns(task, policy, BATCH, rng) for _ in range(2)])  # enough to meet rare falls
    while (error := sample.std(ddof=1) / np.sqrt(len(sample))) > max_error:
        sample = np.append(sample, returns(task, policy, BATCH, rng))
    return Truth(float(sample.mean()), float(error))


def catch_value(task: Catch, policy: Callable | None = None, gamma: float = GAMMA) -> float:
    """The exact value by backward induction over the ball's row. With no policy, the value of the best one."""
    ball, paddle = np.indices((task.columns, task.columns)).reshape(2, -1)
    value = np.zeros((task.columns, task.columns))  # by the ball's column and the paddle's
    for row in reversed(range(task.rows - 1)):
        state = np.array([np.full_like(ball, row), ball, paddle])
        outcomes = [task.move(state, np.full_like(ball, action)) for action in range(N_ACTIONS)]
        executed = np.stack([reward + gamma * value[after[1], after[2]] for after, reward, _ in outcomes], axis=1)
        q = (1 - task.noise) * executed + task.noise * executed.mean(axis=1, keepdims=True)
        chosen = q.max(axis=1) if policy is None else (q * _probabilities(policy, task.observe(state))).sum(axis=1)
        value = chosen.reshape(value.shape)
    _, start_ball, start_paddle = task.starts()
    return float(value[start_ball, start_paddle].mean())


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
