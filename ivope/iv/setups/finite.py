"""The setup for a finite problem. Networks see a code for each distinct point, so that they can tell them all apart."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor

from ivope.iv.features.dense import MAX_COLUMNS
from ivope.iv.fit import Fit
from ivope.iv.problem import Points, Problem, Term
from ivope.iv.scaled import Part, Scaled
from ivope.iv.setups.fixed_point import FixedPoint
from ivope.iv.setups.setup import Ridges
from ivope.iv.solvers.counts import Table
from ivope.iv.solvers.two_stage import Moments
from ivope.numerics.chunks import Function, floats
from ivope.numerics.hashing import fingerprints
from ivope.numerics.whitening import Whitener

CODE_COLUMNS = 32
CODE_SIZE = 0.3
EVEN_SHARE = 0.02
RIDGE = 1e-9
SIDES: tuple[Literal["left"], Literal["right"]] = "left", "right"


@dataclass(frozen=True, eq=False, kw_only=True)
class Finite(FixedPoint):
    """Rows that differ only in y are merged, and the visit ratio is counted. Cells never seen stay at the level."""

    table: Table

    @cached_property
    def scaled(self) -> Scaled:
        problem, table, (first, merged) = self.problem, self.table, self._merged
        weight = np.bincount(merged, problem.weight)

        def coded(term: Term, rows: np.ndarray | slice = first) -> Term:
            states = table.states.of_term(term)[rows]
            return Term(Points(self._codes[states]), term.coefficients[rows] * self._seen[states])

        # Centred, so that leaving a cell out gives it the level.
        y = np.bincount(merged, problem.weight * problem.centred_y) / weight
        stencil, target = tuple(map(coded, problem.stencil)), coded(problem.target, slice(None))
        scaled = Scaled.of(Problem(stencil, stencil[0], y, weight / weight.mean(), target), self.device, whiten=False)
        cells = table.cells[first]
        ratio = table.visits[cells].clip(min=0) / table.mass[cells]
        ratio = (1 - EVEN_SHARE) * ratio / max(np.average(ratio, weights=weight), 1e-300) + EVEN_SHARE
        return scaled.reweighted(floats(ratio, self.device))

    @cached_property
    def _merged(self) -> tuple[np.ndarray, np.ndarray]:
        """A row of each kind, and the kind of each row."""
        keys = self.table.cells.astype(np.uint64)
        for term in self.problem.stencil[1:]:
            keys = keys * 0x9E3779B97F4A7C15 + (term.points.fingerprints ^ fingerprints(term.coefficients))
        return np.unique(keys, return_index=True, return_inverse=True)[1:]

    @cached_property
    def _codes(self) -> np.ndarray:
        """`[states + 1, columns]`: each point whitened, beside a random projection of its indicator."""
        points, states = self.problem.instrument.points, self.table.states
        values = points.values[np.unique(points.fingerprints, return_index=True)[1]]
        whitened = np.pad(Whitener.of(values, points.pixels)(values), ((0, 1), (0, 0)))
        shape = len(states.keys) + 1, min(CODE_COLUMNS, len(states.keys))
        return np.hstack([whitened, CODE_SIZE * np.random.default_rng(0).standard_normal(shape, np.float32)])

    @property
    def _seen(self) -> np.ndarray:
        return (self.table.mass > 0).reshape(-1, self.problem.outputs)

    @property
    def _growth(self) -> float:
        return 1.0

    @property
    def group(self) -> Hashable:
        return super().group, self._codes.shape

    @property
    def most_features(self) -> int:
        return max(1, MAX_COLUMNS // 2 // self.problem.outputs)

    @property
    def scaled_bounds(self) -> np.ndarray:
        return super().scaled_bounds - self.problem.level / self.scaled.scale

    def restored(self, fit: Fit) -> Fit:
        return self.table.fit((fit(self._codes) * self._seen).ravel(), fit.losses, fit.converged)

    def redrawn(self, rows: Tensor, generator: torch.Generator) -> Scaled:
        """The density is the counts': each row is replaced by one of its own cell. A cell's draws are evenly spaced."""
        scaled, cells = self.scaled, self.table.cells[self._merged[0]]
        order, total = np.argsort(cells), np.zeros(len(cells) + 1)
        np.cumsum(scaled.problem.weight[order], out=total[1:])
        luck, jitter = torch.rand(2, len(rows), generator=generator, device=self.device).cpu().numpy()
        turns = np.lexsort((luck, cells[rows.cpu().numpy()]))
        wanted = cells[rows.cpu().numpy()][turns]
        first, last = (np.searchsorted(wanted, wanted, side) for side in SIDES)
        low, high = (total[np.searchsorted(cells[order], wanted, side)] for side in SIDES)
        places = low + (high - low) * (np.arange(len(rows)) - first + jitter) / (last - first)
        picked = order[np.searchsorted(total[:-1], places, "right") - 1]
        drawn = torch.from_numpy(picked[np.argsort(turns)]).to(self.device)
        stencil = tuple(Part(points[drawn], coefficients[drawn]) for points, coefficients in scaled.stencil)
        y = scaled.y[drawn]
        return replace(scaled, stencil=stencil, instrument=stencil[0], y=y, weight=torch.ones_like(y), importance=1.0)

    def ridges(self, moments: Moments, residual: Tensor, given: Ridges) -> tuple[float, float]:
        return given[0] or 0.01, given[1] or RIDGE

    def best_ridge(self, solved: Callable[[float], Function]) -> float:
        return 1000 * RIDGE


def fixed_point(problem: Problem, device: torch.device, finite: bool = False, **known: Any) -> FixedPoint:
    """The setup for a Bellman problem, which is found to be finite if not known to be. `known` are its attributes."""
    table = Table.of(problem, finite)
    return Finite(problem, device, table=table, **known) if table else FixedPoint(problem, device, **known)
