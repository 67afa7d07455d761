"""A cross-fitted model of the logging policy: a mixture of simple models, weighted by held-out likelihood."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

import numpy as np
import scipy.ndimage
import scipy.optimize
import scipy.special

from ivope.numerics.chunks import chunks
from ivope.ope.data.log import Log
from ivope.ope.supervised.basis import Basis, Cells
from ivope.ope.supervised.folds import Folds, Predictor, convex_weights, held_out
from ivope.ope.supervised.trees import INSTALLED, boosted

FOLDS = 3
MOST_ROWS = 30_000
MOST_NUMBERS = 1_000_000
MOST_FEATURES = 256
MOST_COEFFICIENTS = 2500
MOST_TREES = 120  # in a fold, over all the actions
LEAST_SHARE = 0.01  # a member with less of the mixture is not worth asking
LEAST_CHANCE = 1e-6

Member = Sequence[Predictor]  # a model for each fold
Keep = Callable[[str, Callable[[], Any]], Any]  # from a name and a maker to its result, which may have been stored


def not_kept(name: str, make: Callable[[], Any]) -> Any:
    return make()


@dataclass(frozen=True, eq=False)
class Behaviour:
    """The policy that made a log. Nothing is fitted until it is needed, and logged propensities need no fit."""

    log: Log
    seed: int
    keep: Keep = not_kept

    @property
    def estimated(self) -> bool:
        return self.log.propensity is None

    @cached_property
    def logged(self) -> np.ndarray:
        """The chance, or density, of each logged action `[n]`."""
        return self.keep("propensity", self._estimated) if self.log.propensity is None else self.log.propensity

    def _estimated(self) -> np.ndarray:
        log = self.log
        if log.n_actions is None:
            deviation = log.action - self.held_out(np.arange(len(log)))
            size = Behaviour(replace(log, action=np.abs(deviation)), self.seed).held_out(np.arange(len(log)))
            size = np.maximum(size, 0.1 * np.abs(deviation).mean(0, dtype=np.float64) + 1e-12)
            return _density(deviation / size) / size.prod(1)
        parts = np.array_split(np.arange(len(log)), len(chunks(len(log), 8 + log.n_actions // 8)))
        chances = [self.held_out(rows)[np.arange(len(rows)), log.action[rows]] for rows in parts]
        return np.concatenate(chances, dtype=np.float64).clip(min=LEAST_CHANCE)

    def held_out(self, rows: np.ndarray) -> np.ndarray:
        """At these rows, by models that did not see them: chances `[n, A]`, or the mean continuous action `[n, k]`."""
        obs, fold = self.log.obs[rows], self._folds.fold[rows]
        x = obs[:, self.log.layout.features]
        return self._allowed(obs, [share * held_out(member, fold, x) for share, member in self._mixture])

    def probabilities(self, obs: np.ndarray) -> np.ndarray:
        """At any flat observations: each action's chance `[n, A]`, or the mean continuous action `[n, k]`."""
        x = obs[:, self.log.layout.features]
        return self._allowed(obs, [share / FOLDS * model(x) for share, member in self._mixture for model in member])

    def _allowed(self, obs: np.ndarray, parts: list[np.ndarray]) -> np.ndarray:
        """The sum of the members' parts, kept to the actions that are allowed."""
        total, allowed = np.sum(parts, axis=0), self.log.layout.allowed(obs)
        if allowed is None:
            return total
        total = total.clip(LEAST_CHANCE) * allowed
        return total / total.sum(1, keepdims=True).clip(LEAST_CHANCE)

    @cached_property
    def _folds(self) -> Folds:
        most = int(np.clip(MOST_NUMBERS // max(self.log.layout.features.sum(), 1), MOST_ROWS // 4, MOST_ROWS))
        return Folds.of(self.log.episode, FOLDS, most, self.seed)

    @cached_property
    def _mixture(self) -> list[tuple[float, Member]]:
        return self.keep("behaviour", self._fit)

    def _fit(self) -> list[tuple[float, Member]]:
        log, folds = self.log, self._folds
        x, action = log.obs[folds.sample][:, log.layout.features], log.action[folds.sample]
        levels, fold = log.layout.levels[log.layout.features], folds.fold[folds.sample]
        if log.n_actions is None:
            members = _mean_members(x, levels, action, folds)
            errors = np.array([(held_out(member, fold, x) - action).ravel() for member in members])
            shares = convex_weights(errors.T)
        else:
            members = _chance_members(x, levels, action, log.n_actions, folds)
            chances = np.array([held_out(member, fold, x)[np.arange(len(x)), action] for member in members])
            shares = _likeliest_weights(chances.T.astype(np.float64))
        shares[1:] *= shares[1:] >= LEAST_SHARE
        return [(float(share / shares.sum()), member) for share, member in zip(shares, members, strict=True) if share]


def _likeliest_weights(chances: np.ndarray) -> np.ndarray:
    """The mixture's weights by EM, from each member's chance of what happened `[n, members]`."""
    shares, chances = np.full(chances.shape[1], 1 / chances.shape[1]), chances + 1e-12
    for _ in range(200):
        shares *= (1 / (chances @ shares)) @ chances / len(chances)
    return shares


def _chance_members(x: np.ndarray, levels: np.ndarray, action: np.ndarray, count: int, folds: Folds) -> list[Member]:
    """A constant; counts in each state, where states recur; multinomial logistic regression; and trees."""
    splits, chosen = folds.splits(), np.eye(count, dtype=np.float32)[action]
    overall = [(chosen[rows].sum(0) + 1 / count) / (len(rows) + 1) for rows, _ in splits]
    members: list[Member] = [[Constant(chances) for chances in overall]]
    if count == 1 or not np.ptp(x, axis=0).any():
        return members
    if cells := Cells.of(x):
        cell, tables = cells(x), []
        for (rows, _), prior in zip(splits, overall, strict=True):
            counts = np.bincount(cell[rows] * count + action[rows], minlength=len(cells) * count).reshape(-1, count)
            tables.append(((counts + prior) / (counts.sum(1, keepdims=True) + 1)).astype(np.float32))
        members.append([Table(cells, table) for table in tables])
    basis = Basis.linear(x, levels, chosen, min(MOST_FEATURES, max(MOST_COEFFICIENTS // count, 8)))
    features = basis(x)
    members.append([Linear(basis, _logistic(features[rows], chosen[rows]), softmax=True) for rows, _ in splits])
    if (rounds := min(MOST_TREES // count, 30)) < 3:
        return members
    rate = float(np.clip(6 / rounds, 0.4, 0.7))
    settings: dict[str, Any] = {
        "objective": "multiclass",
        "num_class": count,
        "learning_rate": rate,
        "max_delta_step": 3.0,
    }
    bins = 255 if x.shape[1] <= 32 else 31
    # Trees that need evidence for each split are less noisy, but miss what shows only after two.
    grow = partial(boosted, x, levels, action, splits, rounds, num_leaves=8, max_bin=bins, **settings)
    return [*members, grow(), grow(min_gain_to_split=6.0)] if INSTALLED else members


def _logistic(features: np.ndarray, chosen: np.ndarray) -> np.ndarray:
    """Coefficients `[features, A]` under a weak ridge, so that a sharp rule stays sharp."""
    ridge, across, wanted = 0.1, np.ascontiguousarray(features.T), np.ascontiguousarray(chosen.T)

    def loss(flat: np.ndarray) -> tuple[float, np.ndarray]:
        logs = scipy.special.log_softmax(flat.reshape(len(wanted), -1).astype(np.float32) @ across, axis=0)
        slope = (np.exp(logs.clip(-30)) - wanted) @ features
        return -(logs * wanted).sum(dtype=float) + ridge * flat @ flat / 2, slope.ravel() + ridge * flat

    start = np.zeros(features.shape[1] * len(wanted))
    found = scipy.optimize.minimize(loss, start, jac=True, method="L-BFGS-B", options={"maxiter": 30, "ftol": 1e-5})
    return found.x.reshape(len(wanted), -1).T.astype(np.float32)


def _mean_members(x: np.ndarray, levels: np.ndarray, action: np.ndarray, folds: Folds) -> list[Member]:
    """A constant, a ridge regression on curved features, and trees for each part of the action."""
    splits = folds.splits()
    members: list[Member] = [[Constant(action[rows].mean(0)) for rows, _ in splits]]
    if not np.ptp(x, axis=0).any():
        return members
    basis = Basis.linear(x, levels, action, MOST_FEATURES).curved(x, MOST_FEATURES // 2, np.random.default_rng(0))
    features = basis(x).astype(np.float64)
    ridge = np.diag(1e-3 * (basis.groups > 0))
    parts = [(features[rows], action[rows]) for rows, _ in splits]
    members.append([Linear(basis, np.linalg.solve(f.T @ f + ridge, f.T @ a)) for f, a in parts])
    rounds = int(np.clip(MOST_TREES // action.shape[1], 10, 40))
    each = [boosted(x, levels, part, splits, rounds, learning_rate=0.3) for part in action.T]
    return [*members, [SideBySide(models) for models in zip(*each, strict=True)]]


def _density(deviation: np.ndarray) -> np.ndarray:
    """A kernel estimate of the density `[n]` of scaled deviations `[n, k]`, whose parts are taken as independent."""
    density = np.ones(len(deviation))
    for part in deviation.T.astype(np.float64):
        counts, edges = np.histogram(part, 1024)
        step = edges[1] - edges[0]
        spread = min(part.std(), np.ptp(np.quantile(part, [0.25, 0.75])) / 1.35)
        smooth = scipy.ndimage.gaussian_filter1d(counts / (len(part) * step), max(spread * len(part) ** -0.2 / step, 1))
        density *= np.interp(part, edges[:-1] + step / 2, smooth)
    return density.clip(min=1e-300)


@dataclass(frozen=True, eq=False)
class Constant:
    value: np.ndarray

    def __call__(self, x: np.ndarray) -> np.ndarray:
        return np.tile(self.value, (len(x), 1))


@dataclass(frozen=True, eq=False)
class Table:
    cells: Cells
    values: np.ndarray

    def __call__(self, x: np.ndarray) -> np.ndarray:
        return self.values[self.cells(x)]


@dataclass(frozen=True, eq=False)
class Linear:
    basis: Basis
    coefficients: np.ndarray
    softmax: bool = False

    def __call__(self, x: np.ndarray) -> np.ndarray:
        outputs = self.basis(x) @ self.coefficients
        return scipy.special.softmax(outputs, axis=1) if self.softmax else outputs


@dataclass(frozen=True, eq=False)
class SideBySide:
    models: Sequence[Predictor]

    def __call__(self, x: np.ndarray) -> np.ndarray:
        return np.column_stack([model(x) for model in self.models])
