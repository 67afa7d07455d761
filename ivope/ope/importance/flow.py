"""A linear model of where a policy goes next, which gives both its Q-function and its ratio of visits.

With features psi(s, a), let G = sum psi psi', M = sum psi E[psi(s', a')]' and b = sum psi r. Then Q has the
coefficients sum_t (gamma G^-1 M)^t G^-1 b, and the ratio of visits has the transposed sum, from the start states.
Where states recur, psi marks the state and action, and both are exact on the log's counts.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import scipy.sparse

from ivope.numerics.chunks import chunks
from ivope.numerics.sampling import spread_rows
from ivope.ope.data.log import Log
from ivope.ope.study import Study
from ivope.ope.supervised.basis import Basis, Cells

SHARED_FEATURES = 128
ACTION_FEATURES = 256  # over all the actions
MOST_TABLE = 2_000_000  # states x actions x actions
RIDGES = (1e-5, 1e-4, 1e-3, 1e-2, 1e-1, 1.0, 10.0)
NEGLIGIBLE = 1e-5

Matrix = Any  # dense, or sparse for a table


@dataclass(frozen=True, eq=False)
class Features:
    """psi at flat observations and what a policy answers there: chances `[n, A]`, or continuous actions `[n, k]`."""

    columns: np.ndarray
    n_actions: int | None
    basis: Basis | Cells

    @classmethod
    def fit(cls, log: Log, seed: int) -> "Features":
        columns, count = log.layout.features, log.n_actions
        if count and (cells := Cells.of(log.obs[:, columns])) and len(cells) * count**2 <= MOST_TABLE:
            return cls(columns, count, cells)
        rows = spread_rows(len(log), 30_000)
        x, levels = log.obs[rows][:, columns], log.layout.levels[columns]
        if count is None:
            x, levels = np.column_stack([x, log.action[rows]]), np.pad(levels, (0, log.action.shape[1]))
        most = min(SHARED_FEATURES * (1 if count else 2), max(len(x) // 20, 8))
        basis = Basis.linear(x, levels, log.reward[rows, None], most - 1)
        return cls(columns, count, basis.curved(x, most, np.random.default_rng(seed)))

    def __call__(self, obs: np.ndarray, choice: np.ndarray) -> Matrix:
        x, count = obs[:, self.columns], self.n_actions
        if count is None:
            return self.basis(np.column_stack([x, choice])).astype(np.float64)
        if isinstance(self.basis, Cells):
            rows, action = np.nonzero(choice)
            entries = choice[rows, action].astype(np.float64), (rows, self.basis(x)[rows] * count + action)
            return scipy.sparse.csr_array(entries, shape=(len(x), len(self.basis) * count))
        shared = self.basis(x)
        own = choice[:, :, None] * shared[:, None, : max(ACTION_FEATURES // count, 1)]
        return np.concatenate([shared, own.reshape(len(x), -1)], axis=1, dtype=np.float64)

    def taken(self, obs: np.ndarray, action: np.ndarray) -> Matrix:
        return self(obs, np.eye(self.n_actions, dtype=np.float32)[action] if self.n_actions else action)

    def inverses(self, gram: Matrix) -> Iterator[Matrix]:
        """G^-1 under ever larger ridges. In a table, an action that a state lacks takes that state's mean."""
        if isinstance(self.basis, Basis):
            scale = np.diag(np.r_[1e-12, np.ones(len(gram) - 1)]) * max(gram[0, 0], 1.0)
            yield from (np.linalg.inv(gram + ridge * scale) for ridge in RIDGES)
            return
        counts, diagonal = gram.diagonal(), scipy.sparse.diags_array
        state = scipy.sparse.kron(scipy.sparse.eye_array(len(self.basis)), np.ones((self.n_actions or 1, 1)), "csr")
        pooled = diagonal(1.0 * (counts == 0)) @ state @ diagonal(1 / (state.T @ counts).clip(1e-12)) @ state.T
        yield diagonal((counts > 0) / counts.clip(1e-12)) + pooled


@dataclass(frozen=True, eq=False)
class PolicyFeatures:
    """psi on one log, under one policy. `answers` holds what it does in each row's next state."""

    study: Study
    features: Features
    answers: np.ndarray

    @classmethod
    def of(cls, study: Study) -> "PolicyFeatures":
        log, features = study.log, study.whole.once(Features, lambda: Features.fit(study.whole.log, study.seed))
        return cls(study, features, study.once("next answers", lambda: _answers(study, log.next_obs)))

    def logged(self, rows: np.ndarray) -> Matrix:
        return self.features.taken(self.study.log.obs[rows], self.study.log.action[rows])

    def onward(self, rows: np.ndarray) -> Matrix:
        """E[psi(s', a')], which is 0 at an end."""
        log = self.study.log
        psi = self.features(log.next_obs[rows], self.answers[rows])
        return scipy.sparse.diags_array(1.0 - log.terminated[rows]) @ psi

    def chosen(self, obs: np.ndarray) -> Matrix:
        return self.features(obs, _answers(self.study, obs))


def _answers(study: Study, obs: np.ndarray) -> np.ndarray:
    rng = np.random.default_rng(study.seed)
    return study.chances(obs, rng) if study.log.n_actions else study.log.ask(study.policy, obs, rng)


def in_parts(rows: np.ndarray) -> list[np.ndarray]:
    return [rows[part] for part in chunks(len(rows), 64) if len(rows)]


@dataclass(frozen=True, eq=False)
class Flow:
    """`values[j]` holds Q's coefficients with `left[j]` steps to go; with no horizon there is only the limit."""

    log: Log
    inverse: Matrix
    moves: Matrix
    left: np.ndarray
    values: np.ndarray

    @classmethod
    def fit(cls, psi: PolicyFeatures, rows: np.ndarray) -> "Flow":
        """From these rows. The ridge is the least that keeps Q in bounds."""
        log = psi.study.log
        gram: Matrix = 0
        moves: Matrix = 0
        earned = np.zeros(1)
        for part in in_parts(rows):
            logged = psi.logged(part)
            weighted = (logged * log.weight[part, None]).T
            gram, moves = gram + weighted @ logged, moves + weighted @ psi.onward(part)
            earned = earned + weighted @ log.reward[part]
        probe = psi.logged(rows[spread_rows(len(rows), 2000)])
        for inverse in psi.features.inverses(gram):
            left, values = _backward(log, inverse, moves, earned)
            if np.abs(probe @ values[-1]).mean() <= 1.1 * np.abs(log.bounds).max():
                break
        return cls(log, inverse, moves, left, values)

    def at(self, psi: Matrix, step: np.ndarray) -> np.ndarray:
        """Q `[n]`, for features `[n, D]` at these steps of an episode."""
        horizon = self.log.returns.horizon
        left = np.full(len(step), self.left[-1]) if horizon is None else horizon - step
        place, q = np.searchsorted(self.left, left).clip(max=len(self.left) - 1), np.zeros(len(step))
        for each in np.unique(place):
            q[place == each] = psi[np.flatnonzero(place == each)] @ self.values[each]
        return q.clip(*self.log.bounds)

    def function(self, features: Features) -> Callable[[np.ndarray], np.ndarray]:
        """Q at the start of an episode, in the form of `Fit.function`."""
        return partial(_q, features, self.values[-1], self.log.bounds)

    def visits(self, start: np.ndarray) -> np.ndarray:
        """Coefficients that give each row's share of the policy's discounted visits, from psi's mean at the start."""
        total, back, onward = np.zeros(len(start)), self.inverse.T, self.moves.T
        for _ in range(self.log.returns.length(NEGLIGIBLE)):
            total += (now := back @ start)
            if not np.abs(now).max() > NEGLIGIBLE**2 * np.abs(total).max():
                break
            start = self.log.gamma * (onward @ now)
        return total


def _q(features: Features, theta: np.ndarray, bounds: tuple[float, float], points: np.ndarray) -> np.ndarray:
    obs, action = np.split(points, [len(features.columns)], axis=1)
    actions = [np.full(len(obs), a) for a in range(features.n_actions)] if features.n_actions else [action]
    return np.column_stack([features.taken(obs, each) @ theta for each in actions]).clip(*bounds)


def _backward(log: Log, inverse: Matrix, moves: Matrix, earned: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Q's coefficients for ever more steps to go. Under a horizon some are kept, a few percent apart."""
    theta, length = np.zeros(len(earned)), log.returns.length(NEGLIGIBLE)
    kept, latest = {0: theta}, 0
    for left in range(1, length + 1):
        theta, before = (inverse @ (earned + log.gamma * (moves @ theta))).clip(-1e100, 1e100), theta
        settled = np.abs(theta - before).max() <= NEGLIGIBLE**2 * np.abs(theta).max()
        if settled or left == length or (log.returns.horizon and left > 1.03 * latest):
            kept[left], latest = theta, left
        if settled:
            break
    return np.array(list(kept)), np.array(list(kept.values()))
