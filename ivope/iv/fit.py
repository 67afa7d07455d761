"""What an estimator returns."""

from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np

from ivope.iv.problem import Problem, Stencil


@dataclass(frozen=True, eq=False)
class Fit:
    """A fitted function h.

    Attributes:
        function: points `[n, d]` to h's outputs `[n, outputs]`.
        losses: the estimator's own loss as the fit went on, in standardised units.
        adjoint: weights u `[n]` such that a change e in y moves the target by mean(weight * u * e), with the features
            held fixed. In policy evaluation u is the policy's discounted visits over the log's.
        converged: false if the solver stopped far from its solution.
        own_residual: on the problem that was fitted, if the solver had it to hand.
    """

    function: Callable[[np.ndarray], np.ndarray] = field(repr=False)
    losses: tuple[float, ...] = field(default=(), repr=False)
    adjoint: np.ndarray | None = field(default=None, repr=False)
    converged: bool = True
    own_residual: np.ndarray | None = field(default=None, repr=False)

    def __call__(self, points: np.ndarray) -> np.ndarray:
        return self.function(points)

    def apply(self, stencil: Stencil) -> np.ndarray:
        """stencil(h) for each row `[n]`."""
        return np.sum([np.einsum("na,na->n", self(term.points.values), term.coefficients) for term in stencil], axis=0)

    def residual(self, problem: Problem) -> np.ndarray:
        return problem.y - self.apply(problem.stencil)
