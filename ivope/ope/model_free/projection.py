"""The Bellman equation on features that are their own instruments: c = regress(y + carry * following c).

`backward` solves it, which gives values. `forward` solves its adjoint, which gives each row's weight: the policy's
discounted visits over the log's. Under a horizon both step through time and report sums over a few stages of it, so
arrays have an axis of stages after their first.
"""

import itertools
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any, NamedTuple

import numpy as np
import scipy.sparse
import scipy.sparse.linalg

from ivope.numerics.recurrence import Linear, by_arnoldi, stepwise
from ivope.ope.returns import Return

STAGES = 5
DIRECT_SOLVE = 3000  # the most unknowns for a sparse factorisation, which can fill in


def stage_edges(returns: Return) -> np.ndarray:
    """The first step of each stage, then the horizon. The first stage is one step. With no horizon there is one."""
    if returns.horizon is None:
        return np.array([0, np.inf])
    return np.unique(np.r_[0, np.linspace(1, returns.length(1e-9), STAGES).round()])


def discount(returns: Return) -> float:
    """Gamma, or just under 1, so that an episode that never ends has a huge value and not none."""
    return 1 - 1e-4 / returns.patience if returns.patience else returns.gamma


def times(matrix: Any, array: np.ndarray) -> np.ndarray:
    """`matrix` times the first axis of `array`, in float64 and without copying a float32 matrix."""
    flat = array.reshape(len(array), -1).astype(matrix.dtype, copy=False)
    return np.asarray(matrix @ flat, np.float64).reshape(-1, *array.shape[1:])


class Values(NamedTuple):
    """Coefficients `[p, stages, signals]`: their mean over each stage's steps, and over the steps after those."""

    now: np.ndarray
    after: np.ndarray


class Visits(NamedTuple):
    """Row weights `[n, stages]`: their sum over each stage's steps, and over the steps before those."""

    now: np.ndarray
    before: np.ndarray


@dataclass(frozen=True, eq=False)
class Projection:
    """Features `[n, p]` at each row's state and action, and at its next state under the policy.

    Attributes:
        carry: gamma, or 0 where the episode ends `[n]`.
        regress, spread: the regression of rows `[n, ..]` on `own`, and its transpose.
        step: `regress` of `carry * following` as a matrix `[p, p]`, where that is small.
        coarse: otherwise `[p, m]`, a step that reads only the first m coefficients. It preconditions the solves.
    """

    returns: Return
    own: Any
    following: Any
    carry: np.ndarray
    regress: Linear
    spread: Linear
    step: Any = None
    coarse: Any = None

    def carried(self, coefficients: np.ndarray) -> np.ndarray:
        return (times(self.following, coefficients).T * self.carry).T

    def inflow(self, weights: np.ndarray) -> np.ndarray:
        """The features that rows with these weights pass on."""
        return times(self.following.T, (weights.T * self.carry).T)

    def residual(self, y: np.ndarray, values: Values) -> np.ndarray:
        return y + self.carried(values.after) - times(self.own, values.now)

    def backward(self, y: np.ndarray) -> Values:
        """The values of rewards `y` `[n, stages, signals]`."""
        source = self.regress(y)
        if self.returns.horizon is None:
            solved = self._solve(source[:, 0], transposed=False)[:, None]
            return Values(solved, solved)
        now, after, last = np.zeros_like(source), np.zeros_like(source), np.zeros_like(source[:, 0])
        for stage, length in reversed(self._lengths):
            first, total = self._repeated(False, last, source[:, stage], length)
            now[:, stage], after[:, stage], last = total / length, (total - first + last) / length, first
        return Values(now, after)

    def forward(self, source: np.ndarray) -> Visits:
        """The weights on rows that stand for the features `source` `[p, stages]` and all that follows from them."""
        if self.returns.horizon is None:
            weights = self.spread(self._solve(source, transposed=True))
            return Visits(weights, weights)
        now, before, first = np.zeros_like(source), np.zeros_like(source), np.zeros_like(source[:, 0])
        for stage, length in self._lengths:
            last, total = self._repeated(True, first, source[:, stage] / length, length)
            now[:, stage], before[:, stage], first = total, total - last + first, last
        return Visits(self.spread(now), self.spread(before))

    def starting(self, features: np.ndarray) -> np.ndarray:
        """Mean features `[p]` at the first step, as a source for `forward`."""
        return np.outer(features, np.arange(len(stage_edges(self.returns)) - 1) == 0)

    @cached_property
    def _lengths(self) -> list[tuple[int, int]]:
        return list(enumerate(int(stop - start) for start, stop in itertools.pairwise(stage_edges(self.returns))))

    def _operator(self, transposed: bool) -> Linear:
        if self.step is not None:
            return (self.step.T if transposed else self.step).dot
        return (lambda u: self.inflow(self.spread(u))) if transposed else (lambda c: self.regress(self.carried(c)))

    def _repeated(self, transposed: bool, x: np.ndarray, source: np.ndarray, count: int) -> tuple[np.ndarray, ...]:
        return (by_arnoldi if self.step is None else stepwise)(self._operator(transposed), x, source, count)

    def _solve(self, source: np.ndarray, transposed: bool) -> np.ndarray:
        """(1 - step)^-1 source, for `source` `[p, k]`."""
        size, step = len(source), self.step.T if transposed and self.step is not None else self.step
        if isinstance(step, np.ndarray):
            return np.linalg.solve(np.eye(size) - step, source)
        if step is None or size > DIRECT_SOLVE:
            operator = self._operator(transposed)
            system = scipy.sparse.linalg.LinearOperator((size, size), lambda x: x - operator(x), dtype=np.float64)
            settings: dict[str, Any] = {"rtol": 1e-4 if step is None else 1e-10, "restart": 50, "maxiter": 10}
            if self.coarse is not None:
                inverse = partial(self._coarse_solve, transposed=transposed)
                settings["M"] = scipy.sparse.linalg.LinearOperator((size, size), inverse, dtype=np.float64)
            solved, stalled = zip(
                *(scipy.sparse.linalg.gmres(system, part, **settings) for part in source.T), strict=True
            )
            # Where iteration stalls the graph is long and thin, and then a factor does not fill in.
            if step is None or not any(stalled):
                return np.column_stack(solved)
        return scipy.sparse.linalg.splu((scipy.sparse.eye_array(size) - step).tocsc()).solve(source)

    @cached_property
    def _coarse_factor(self) -> Any:
        size = self.coarse.shape[1]
        return scipy.sparse.linalg.splu((scipy.sparse.eye_array(size) - self.coarse[:size]).tocsc())

    def _coarse_solve(self, x: np.ndarray, transposed: bool) -> np.ndarray:
        """(1 - coarse)^-1 x, by Woodbury's identity."""
        size = self.coarse.shape[1]
        if transposed:
            return np.r_[x[:size] + self._coarse_factor.solve(self.coarse.T @ x, "T"), x[size:]]
        return x + self.coarse @ self._coarse_factor.solve(x[:size])
