"""A cross-fitted model of the mean reward of a state and an action, which all policies share.

It is a stack of a linear model on curved features, boosted trees and, where states recur, a table. Where one value
makes up much of the reward, as 0 does of revenue, the stack models the chance of any other, and a second linear model
the amount.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import scipy.special

from ivope.ope.data.log import Log
from ivope.ope.importance import glm
from ivope.ope.supervised.basis import Basis, Cells, by_action
from ivope.ope.supervised.folds import Folds, Predictor, convex_weights, held_out
from ivope.ope.supervised.trees import boosted

MOST_ROWS = 200_000
MOST_FEATURES = 160
HURDLE_SHARE = 0.3
LEAST_SHARE = 0.03  # a member with less of the stack is not worth asking

Member = Sequence[Predictor]  # for each fold, a model from states and actions to the mean target


@dataclass(frozen=True, eq=False)
class RewardModel:
    """The reward is `base` + target x amount, where the target is 0 or 1 if `binary`, and the amount 1 if not.

    Attributes:
        fitted: for each row, each member's held-out target and then the amount `[n, members + 1]`.
        losses: each member's mean squared error on held-out rows.
    """

    log: Log
    folds: Folds
    binary: bool
    base: float
    target: np.ndarray
    members: dict[str, Member]
    shares: np.ndarray
    amounts: Member
    fitted: np.ndarray
    losses: tuple[float, ...]

    @classmethod
    def fit(cls, log: Log, seed: int) -> "RewardModel":
        n = len(log)
        folds = Folds.of(log.episode, 5 if n <= 5000 else 3 if n <= MOST_ROWS else 2, MOST_ROWS, seed)
        rows, rng = folds.sample, np.random.default_rng(seed)
        values, counts = np.unique(log.reward, return_counts=True)
        base = float(values[counts.argmax()])
        binary = len(values) > 1 and counts.max() >= HURDLE_SHARE * n and base in (0, values[0], values[-1])
        base, target = (base, (log.reward != base).astype(np.float64)) if binary else (0.0, log.reward)
        x, action, y, fold = states(log, rows), log.action[rows], target[rows], folds.fold[rows]

        members = {"linear": _linear(log, x, action, y, log.weight[rows], folds, binary, rng)}
        members["trees"] = tree_member(log, x, action, y, folds, binary)
        if log.n_actions and (cells := Cells.of(x)):
            members["table"] = _table(cells, members["linear"], x, action, log.n_actions, y, folds, binary)
        errors = np.column_stack([held_out(member, fold, x, action) - y for member in members.values()])
        shares = convex_weights(errors)
        used = shares >= LEAST_SHARE
        members = {name: member for (name, member), use in zip(members.items(), used, strict=True) if use}

        amounts: Member = [partial(_constant, float(log.reward[target > 0].mean() - base) if binary else 1.0)]
        amounts = list(amounts) * folds.count
        if binary and len(values) > 2 and y.sum() >= 8 * folds.count:
            paid = rows[y > 0]
            amount, among = log.reward[paid] - base, Folds(folds.fold, paid, folds.count)
            amounts = _linear(log, x[y > 0], action[y > 0], amount, log.weight[paid], among, False, rng)
        fitted = _asked(log, folds, [*members.values(), amounts], np.arange(n), log.action)
        losses = tuple(np.square(errors).mean(0).tolist())
        return cls(
            log, folds, binary, base, target, members, shares[used] / shares[used].sum(), amounts, fitted, losses
        )

    def ask(self, rows: np.ndarray, action: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """For these actions in these rows' states: each member's held-out target `[pairs, members]`, and the amount."""
        new = (action != self.log.action[rows]).reshape(len(rows), -1).any(1)
        answers = self.fitted[rows]
        if new.any():
            answers[new] = _asked(self.log, self.folds, [*self.members.values(), self.amounts], rows[new], action[new])
        return answers[:, :-1], answers[:, -1]


@dataclass(frozen=True, eq=False)
class MeanReward:
    """The stack as a Q-function, apart from the log: `[n, A]` at states, or `[n, 1]` at states and actions."""

    features: np.ndarray
    n_actions: int | None
    base: float
    members: list[Member]
    shares: np.ndarray
    amounts: Member

    @classmethod
    def of(cls, model: RewardModel) -> "MeanReward":
        log, members = model.log, list(model.members.values())
        return cls(log.layout.features, log.n_actions, model.base, members, model.shares, model.amounts)

    def __call__(self, points: np.ndarray) -> np.ndarray:
        width = len(self.features)
        x = points[:, :width][:, self.features]
        actions = [np.full(len(x), a) for a in range(self.n_actions)] if self.n_actions else [points[:, width:]]

        def mean(member: Member, action: np.ndarray) -> np.ndarray:
            return np.mean([model(x, action) for model in member], axis=0)

        targets = np.array([self.shares @ [mean(member, action) for member in self.members] for action in actions])
        amounts = np.array([mean(self.amounts, action) for action in actions])
        return (self.base + targets * amounts).T


def states(log: Log, rows: np.ndarray) -> np.ndarray:
    """The columns that describe the state, at these rows."""
    features = log.layout.features
    return log.obs[rows] if features.all() else log.obs[rows][:, features]


def _asked(log: Log, folds: Folds, members: list[Member], rows: np.ndarray, action: np.ndarray) -> np.ndarray:
    def at(models: Sequence[Predictor], rows: np.ndarray, action: np.ndarray) -> np.ndarray:
        x = states(log, rows)
        return np.column_stack([model(x, action) for model in models])

    return held_out([partial(at, models) for models in zip(*members, strict=True)], folds.fold[rows], rows, action)


def _linear(
    log: Log,
    x: np.ndarray,
    action: np.ndarray,
    y: np.ndarray,
    weight: np.ndarray,
    folds: Folds,
    binary: bool,
    rng: np.random.Generator,
) -> Member:
    """A discrete action has coefficients of its own; a continuous one is more columns."""
    levels, count = log.layout.levels[log.layout.features], log.n_actions or 1
    if log.n_actions is None:
        x, levels, action = np.column_stack([x, action]), np.pad(levels, (0, action.shape[1])), np.zeros(len(x), int)
    # Each step inverts a matrix for each action, and forms them from all the rows.
    most = int(min(MOST_FEATURES, (3e7 / count) ** (1 / 3), max(20, len(x) / 2)))
    basis = Basis.linear(x, levels, by_action(y, action, count), most - 1).curved(
        x, min(most, int((1e9 / len(x)) ** 0.5)), rng
    )
    coefficients = glm.cross_fitted(basis(x), basis.groups, action, count, y, weight, folds, binary)
    return [partial(_linear_mean, basis, theta, binary) for theta in coefficients]


def _linear_mean(basis: Basis, theta: np.ndarray, binary: bool, x: np.ndarray, action: np.ndarray) -> np.ndarray:
    if action.ndim > 1:
        scores = basis(np.column_stack([x, action])) @ theta[0]
    else:  # the constant is added in float64, where a large one does not round the rest away
        scores = theta[action, 0] + np.einsum("np,np->n", basis(x)[:, 1:], theta.astype(np.float32)[action, 1:])
    return scipy.special.expit(scores) if binary else scores


def tree_member(
    log: Log, x: np.ndarray, action: np.ndarray, y: np.ndarray, folds: Folds, binary: bool, **settings: Any
) -> Member:
    """Boosted trees on the state and `action`, which is a category `[n]` or numbers `[n, k]`."""
    levels = np.r_[log.layout.levels[log.layout.features], np.zeros(action.shape[1]) if action.ndim > 1 else 1]
    centre, scale = (0.0, 1.0) if binary else (float(y.mean()), float(y.std()) or 1.0)
    rounds, rate = (100, 0.2) if len(log) <= MOST_ROWS else (30, 0.3)  # a long log is costly to predict
    settings = {"objective": "binary" if binary else "l2", "learning_rate": rate} | settings
    weight = log.weight[folds.sample]
    trees = boosted(_joined(x, action), levels, (y - centre) / scale, folds.splits(), rounds, weight, **settings)
    return [partial(_tree_mean, model, centre, scale) for model in trees]


def _tree_mean(trees: Predictor, centre: float, scale: float, x: np.ndarray, action: np.ndarray) -> np.ndarray:
    return centre + scale * trees(_joined(x, action))


def _joined(x: np.ndarray, action: np.ndarray) -> np.ndarray:
    return np.concatenate([x, action.reshape(len(x), -1)], axis=1, dtype=x.dtype)


def _table(
    cells: Cells,
    linear: Member,
    x: np.ndarray,
    action: np.ndarray,
    count: int,
    y: np.ndarray,
    folds: Folds,
    binary: bool,
) -> Member:
    """The linear model, plus a shrunken mean of its residuals for each state, and then for each state and action."""
    cell, member = cells(x), []
    for (rows, _), model in zip(folds.splits(), linear, strict=True):
        residual = y[rows] - model(x[rows], action[rows])
        table = np.repeat(_shrunken_means(cell[rows], residual, len(cells)), count)
        pair = cell[rows] * count + action[rows]
        table += _shrunken_means(pair, residual - table[pair], len(table))
        member.append(partial(_table_mean, cells, table.reshape(-1, count), model, binary))
    return member


def _shrunken_means(group: np.ndarray, y: np.ndarray, size: int) -> np.ndarray:
    """Posterior means of each group's effect, whose variance comes from a one-way analysis of variance."""
    counts, sums = np.bincount(group, minlength=size), np.bincount(group, y, size)
    between, held = sums @ (sums / counts.clip(1)), np.count_nonzero(counts)
    noise = max(y @ y - between, 0) / max(len(y) - int(held), 1)
    real = max(between - held * noise, 0) / len(y)
    return real * sums / np.maximum(real * counts + noise, 1e-300)


def _table_mean(
    cells: Cells, table: np.ndarray, linear: Predictor, binary: bool, x: np.ndarray, action: np.ndarray
) -> np.ndarray:
    mean = linear(x, action) + table[cells(x), action]
    return mean.clip(0, 1) if binary else mean


def _constant(value: float, x: np.ndarray, action: np.ndarray) -> np.ndarray:
    return np.full(len(x), value)
