"""Policies fitted on the log that will judge them, as people fit them."""

import numpy as np

from ivope.bench.tasks.task import Finite
from ivope.bench.tasks.values import Process
from ivope.ope.data.policies import Act
from ivope.ope.data.transitions import Transitions
from ivope.ope.returns import Return


def tabular_greedy(task: Finite, data: Transitions, returns: Return, fallback: Act) -> Act:
    """The best of the logged actions in the process that the counts describe. The observation must be the state."""
    state, size = task.index(np.asarray(data.obs)), len(task.states())
    pair, going = state * task.n_actions + data.action, ~data.terminated
    visits = np.bincount(pair, minlength=size * task.n_actions)
    seen = visits.reshape(size, -1) > 0
    reward = (np.bincount(pair, data.reward, len(visits)) / visits.clip(1)).reshape(size, -1)
    reward[~seen & seen.any(axis=1, keepdims=True)] = -np.abs(data.reward).max() * 1e3
    reached = task.index(np.asarray(data.next_obs)[going])
    q = Process(np.zeros(size), reward, pair[going], reached, 1 / visits[pair[going]]).q_values(None, returns)
    table = np.where(seen.any(axis=1), q.argmax(axis=1), fallback(task.observe(task.states())))
    return lambda obs: table[task.index(np.rint(obs).clip(0, np.array(task.shape) - 1))]


def fitted_q(data: Transitions, gamma: float, rounds: int, leaf_rows: int) -> Act:
    """Greedy on fitted Q-iteration with a regression tree for each action (Ernst, Geurts and Wehenkel 2005)."""
    from sklearn.tree import DecisionTreeRegressor

    def q(obs: np.ndarray) -> np.ndarray:
        return np.column_stack([tree.predict(obs) for tree in trees])

    target = data.reward
    for _ in range(rounds):
        trees = [
            DecisionTreeRegressor(min_samples_leaf=leaf_rows, random_state=0).fit(data.obs[rows], target[rows])
            for rows in (data.action == action for action in range(data.n_actions or 0))
        ]
        target = data.reward + gamma * ~data.terminated * q(np.asarray(data.next_obs)).max(axis=1)
    return lambda obs: q(obs).argmax(axis=1)


def regression_greedy(data: Transitions, ridge: float) -> Act:
    """The action with the greatest reward by a ridge regression for each."""
    from sklearn.linear_model import Ridge

    taken = (data.action == action for action in range(data.n_actions or 0))
    fits = [Ridge(ridge).fit(np.asarray(data.obs, float)[rows], data.reward[rows]) for rows in taken]
    slopes, levels = np.array([fit.coef_ for fit in fits], np.float32), np.array([fit.intercept_ for fit in fits])
    return lambda obs: (obs @ slopes.T + levels).argmax(axis=1)
