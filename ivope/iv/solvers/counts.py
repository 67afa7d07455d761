"""Finite problems, found from the data: few distinct points, each seen again and again.

A cell is a distinct point and an output. With its indicator as both feature and instrument, two-stage least squares is
one sparse solve on the counts.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import scipy.sparse

from ivope.iv.fit import Fit
from ivope.iv.problem import Points, Problem, Term
from ivope.numerics.hashing import Distinct

MAX_SINGLETON_SHARE = 0.05
DIRECT_SOLVE_CELLS = 3000


class States(Distinct):
    """The distinct points of a finite problem."""

    @classmethod
    def of(cls, points: Points) -> "States | None":
        """None unless a new row would almost surely repeat a point, or the points are ids or a few integer vectors."""
        values = points.values
        keys, counts = np.unique(points.fingerprints, return_counts=True)
        repeats = (counts == 1).sum() <= MAX_SINGLETON_SHARE * len(values)
        labels = (len(keys) <= 64 or values.shape[1] == 1) and (values == np.round(values)).all()
        return cls(keys) if repeats or labels else None

    def of_term(self, term: Term) -> np.ndarray:
        return self.numbers(term.points.fingerprints)


@dataclass(frozen=True, eq=False)
class Table:
    """A finite problem. A function is a vector over cells, as its difference from `problem.level`.

    The last state stands for all unseen points. Cells that the instrument never shows stay at the level.
    """

    problem: Problem
    states: States

    @classmethod
    def of(cls, problem: Problem, finite: bool = False) -> "Table | None":
        """None unless the problem is found, or known, to be `finite`."""
        if finite:
            return cls(problem, States(np.unique(problem.instrument.points.fingerprints)))
        states = States.of(problem.instrument.points) if problem.exogenous else None
        if states is None:
            return None
        terms = *problem.stencil[1:], problem.target
        if any(np.mean(states.of_term(term) == len(states.keys)) > 0.5 for term in terms):
            return None
        return cls(problem, states)

    @property
    def size(self) -> int:
        return (len(self.states.keys) + 1) * self.problem.outputs

    @cached_property
    def cells(self) -> np.ndarray:
        """The instrument's cell for each row."""
        return self.states.of_term(self.problem.instrument) * self.problem.outputs + self.problem.classes

    @cached_property
    def mass(self) -> np.ndarray:
        """Each cell's share of the rows' weight."""
        return np.bincount(self.cells, self.problem.weight, self.size) / len(self.cells)

    def design(self, term: Term) -> scipy.sparse.csr_array:
        """A term as a matrix `[n, cells]`, exact where float32 only rounded its coefficients."""
        entries = scipy.sparse.csr_array(term.coefficients)
        columns = np.repeat(self.states.of_term(term), np.diff(entries.indptr)) * self.problem.outputs + entries.indices
        return scipy.sparse.csr_array(
            (entries.data.astype(float), columns, entries.indptr), (entries.shape[0], self.size)
        )

    @cached_property
    def _averaging(self) -> scipy.sparse.csr_array:
        shares = self.problem.weight / self.mass[self.cells] / len(self.cells)
        rows = np.arange(len(self.cells) + 1)
        return scipy.sparse.csr_array((shares, self.cells, rows), (len(self.cells), self.size)).T.tocsr()

    @cached_property
    def others(self) -> scipy.sparse.csr_array:
        """Each cell's mean of the terms after the first, `[cells, cells]`."""
        empty = scipy.sparse.csr_array((self.size, self.size))
        return sum((self._averaging @ self.design(term) for term in self.problem.stencil[1:]), empty)

    @cached_property
    def outcome(self) -> np.ndarray:
        """Each cell's mean residual at the level."""
        return self._averaging @ self.problem.centred_y

    def solve(self, ridge: float = 0.0) -> np.ndarray:
        """Minimises the cells' mean squared moment, plus `ridge` times the squared coefficients."""
        if not ridge:
            return _solve_with_identity(self.others, self.outcome)
        root, seen = scipy.sparse.diags_array(self.mass**0.5), scipy.sparse.diags_array(1.0 * (self.mass > 0))
        system = root @ (seen + self.others @ seen)
        return scipy.sparse.linalg.lsqr(system, root @ self.outcome, ridge**0.5, atol=1e-10, btol=1e-10)[0]

    @cached_property
    def visits(self) -> np.ndarray:
        """The target's derivative with respect to each cell's outcome."""
        return _solve_with_identity(self.others.T, self.design(self.problem.target).mean(0))

    def loss(self, solution: np.ndarray) -> float:
        return float(self.mass @ (self.outcome - solution - self.others @ solution) ** 2) / self.problem.scale**2

    def fit(self, solution: np.ndarray, losses: Sequence[float] = (), converged: bool = True) -> Fit:
        values, states = self.problem.level + solution.reshape(-1, self.problem.outputs), self.states
        return Fit(
            lambda points: values[states(points)],
            tuple(losses) or (self.loss(0 * solution), self.loss(solution)),
            self.visits[self.cells] / self.mass[self.cells],
            converged,
        )


def _solve_with_identity(matrix: scipy.sparse.sparray, right: np.ndarray) -> np.ndarray:
    system = (scipy.sparse.eye_array(len(right)) + matrix).tocsc()
    if len(right) > DIRECT_SOLVE_CELLS:
        # A large factor can fill in. Where iteration stalls the graph is long and thin, and then it does not.
        solution, stalled = scipy.sparse.linalg.gmres(system, right, rtol=1e-10, restart=50, maxiter=20)
        if not stalled:
            return solution
    return scipy.sparse.linalg.spsolve(system, right)
