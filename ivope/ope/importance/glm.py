"""Linear and logistic regression in which each action's coefficients are shrunk towards shared ones.

Action a has the coefficients beta + delta_a, with Gaussian priors on both. The priors' variances maximise the evidence
(MacKay 1992), so the fit is a posterior mean: it keeps of each difference between actions only the share that is real.
"""

from dataclasses import dataclass

import numpy as np
import scipy.special

from ivope.ope.supervised.folds import Folds

EVIDENCE_STEPS = 10
POOLING = 3.0  # the degrees of freedom with which a feature's variance is drawn to that of its group
FLAT = 1e3  # the prior variance of the shared constant


@dataclass(frozen=True, eq=False)
class _Rows:
    """Rows sorted by action; those of action a lie between `edges[a]` and `edges[a + 1]`."""

    features: np.ndarray
    y: np.ndarray
    weight: np.ndarray
    offset: np.ndarray
    edges: np.ndarray
    binary: bool

    def take(self, rows: np.ndarray) -> "_Rows":
        arrays = (values[rows] for values in (self.features, self.y, self.weight, self.offset))
        return _Rows(*arrays, np.searchsorted(rows, self.edges), self.binary)  # type: ignore[call-arg, arg-type]

    @property
    def parts(self) -> list[slice]:
        return list(map(slice, self.edges[:-1], self.edges[1:]))

    def scores(self, theta: np.ndarray) -> np.ndarray:
        return self.offset + np.concatenate([self.features[part] @ theta[a] for a, part in enumerate(self.parts)])

    def loss(self, scores: np.ndarray) -> float:
        each = np.logaddexp(0, scores) - self.y * scores if self.binary else np.square(self.y - scores) / 2
        return float(self.weight @ each)

    def quadratic(self, scores: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """For each action, the normal equations `[A, p, p]` and `[A, p]` of the loss's expansion at `scores`."""
        mean = scipy.special.expit(scores) if self.binary else scores
        curvature = self.weight * (np.maximum(mean * (1 - mean), 1e-6) if self.binary else 1)
        pull = curvature * (scores - self.offset) + self.weight * (self.y - mean)
        scaled = (self.features[part] * np.sqrt(curvature[part, None]) for part in self.parts)
        return np.array([f.T @ f for f in scaled]), np.array([pull[part] @ self.features[part] for part in self.parts])


def cross_fitted(
    features: np.ndarray,
    groups: np.ndarray,
    action: np.ndarray,
    n_actions: int,
    y: np.ndarray,
    weight: np.ndarray,
    folds: Folds,
    binary: bool,
    offset: np.ndarray | None = None,
) -> np.ndarray:
    """Coefficients `[folds, A, p]`, each fitted without its fold, for the log-odds if `binary`.

    `features` `[rows of folds.sample, p]` begin with a constant, and those with one number in `groups` are of a kind.
    """
    order, scale, level = np.argsort(action, kind="stable"), 1.0, 0.0
    if offset is None:
        level = float(scipy.special.logit((weight @ y + 0.5) / (weight.sum() + 1)) if binary else y.mean())
    start = level + (np.zeros(len(y)) if offset is None else offset)
    if not binary:
        scale = float(np.sqrt(np.mean(np.square(y - start)))) or 1.0
        y, start = (y - start) / scale, np.zeros(len(y))
    edges = np.searchsorted(action[order], np.arange(n_actions + 1))
    rows = _Rows(features[order].astype(np.float64), y[order], weight[order], start[order], edges, binary)
    fit = _Posterior(groups, n_actions)
    fit.learn(rows)
    place = np.argsort(order)
    theta = scale * np.array([fit.refitted(rows.take(np.sort(place[fitted]))) for fitted, _ in folds.splits()])
    theta[:, :, 0] += level
    return theta


class _Posterior:
    """`shared` `[p]` and `own` `[A, p]` are beta and delta; `priors` `[2, p]` holds their prior variances."""

    def __init__(self, groups: np.ndarray, n_actions: int) -> None:
        self.groups, self.noise = groups, 1.0
        self.shared, self.own = np.zeros(len(groups)), np.zeros((n_actions, len(groups)))
        self.priors = np.array([[0.3], [0.1 if n_actions > 1 else 1e-10]]) / np.bincount(groups)[groups]
        self.priors[0, 0] = FLAT

    def learn(self, rows: _Rows) -> None:
        """Newton steps on the coefficients, each followed by MacKay's update of the variances."""
        equations = None
        for _ in range(EVIDENCE_STEPS):
            if rows.binary or equations is None:
                equations = rows.quadratic(rows.scores(self.shared + self.own))
            (self.shared, self.own), inverse, covariance = self._step(rows, equations, self.shared, self.own)
            if len(self.own) > 1:
                rest = np.eye(len(self.shared)) - inverse / self.priors[1]
                variance = np.einsum("app->p", inverse) + np.einsum("apq,apq->p", rest @ covariance, rest)
                used = len(self.own) - variance / self.priors[1]
                self.priors[1] = self._variances(np.square(self.own).sum(0), used)
            else:
                used = np.zeros(1)
            used_shared = 1 - np.diag(covariance) / self.priors[0]
            self.priors[0, 1:] = self._variances(np.square(self.shared), used_shared)[1:]
            if not rows.binary:
                left = max(len(rows.y) - used.sum() - used_shared.sum(), 0.05 * len(rows.y))
                self.noise = max(2 * rows.loss(rows.scores(self.shared + self.own)) / left, 1e-6)

    def refitted(self, rows: _Rows) -> np.ndarray:
        """The coefficients `[A, p]` on these rows alone, under the priors that were learned."""
        shared, own = self.shared, self.own
        for _ in range(4 if rows.binary else 1):
            before = rows.scores(shared + own)
            (shared, own), *_ = self._step(rows, rows.quadratic(before), shared, own)
            if np.mean(np.square(rows.scores(shared + own) - before)) < 0.2**2:  # the next step would be its square
                break
        return shared + own

    def _variances(self, squares: np.ndarray, used: np.ndarray) -> np.ndarray:
        used = used.clip(1e-9)
        pooled = (np.bincount(self.groups, squares) / np.bincount(self.groups, used))[self.groups]
        return ((squares + POOLING * pooled) / (used + POOLING)).clip(1e-9, FLAT)

    def _step(
        self, rows: _Rows, equations: tuple[np.ndarray, np.ndarray], shared: np.ndarray, own: np.ndarray
    ) -> tuple[tuple[np.ndarray, np.ndarray], np.ndarray, np.ndarray]:
        """A Newton step, solved action by action. Also each action's inverse Hessian, and beta's covariance."""
        gram, pull = (part / self.noise for part in equations)
        common, each = 1 / self.priors
        inverse = np.linalg.inv(gram + np.diag(each))
        covariance = np.linalg.inv(np.diag(common) + each[:, None] * (inverse @ gram).sum(0))
        new_shared = covariance @ (each * np.einsum("apq,aq->p", inverse, pull))
        new_own = np.einsum("apq,aq->ap", inverse, pull - gram @ new_shared)

        def cost(beta: np.ndarray, delta: np.ndarray) -> float:
            return rows.loss(rows.scores(beta + delta)) + float(common @ beta**2 + each @ (delta**2).sum(0)) / 2

        if rows.binary:
            before = cost(shared, own)
            for _ in range(8):
                if cost(new_shared, new_own) <= before + 1e-6:
                    break
                new_shared, new_own = (new_shared + shared) / 2, (new_own + own) / 2
        return (new_shared, new_own), inverse, covariance
