"""Exact two-stage least squares, with robust or clustered standard errors and tests of the first stage.

Passes over the rows give matrices of columns by columns, so memory is linear in the rows.
"""

from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import scipy.linalg
import scipy.sparse
import scipy.special
import torch
from torch import Tensor

from ivope.errors import InputError
from ivope.iv import Rows, Shards, Standard
from ivope.numerics.sampling import spread_rows
from ivope.regression.answer import Answer, Linear, counting_faults, weakness
from ivope.regression.linear.totals import Totals

MAX_COLUMNS = 8000
# A standardised column with less variance than this left, given others, is redundant.
REDUNDANT = 1e-11
# Up to this many columns, the effective F and the whole covariance are worked out too.
FEW_COLUMNS = 300
# A sample that stands for all the rows holds about this many entries of the rarest column.
SAMPLED_ENTRIES = 400
# The model is identified if a first stage of too low a rank is rejected at this level.
RANK_LEVEL = 0.01
FEW_CLUSTERS = 20


@dataclass(frozen=True, eq=False)
class Root:
    """The Cholesky factor of a correlation matrix, on a largest set of independent columns."""

    kept: np.ndarray
    factor: np.ndarray

    @classmethod
    def of(cls, matrix: np.ndarray, among: np.ndarray) -> "Root":
        factor, order, rank, _ = scipy.linalg.lapack.dpstrf(matrix[np.ix_(among, among)], tol=REDUNDANT, lower=1)
        return cls(among[order[:rank] - 1], factor[:rank, :rank])

    def whiten(self, matrix: np.ndarray) -> np.ndarray:
        return np.asarray(scipy.linalg.solve_triangular(self.factor, matrix[self.kept], lower=True, check_finite=False))

    def unwhiten(self, white: np.ndarray, size: int) -> np.ndarray:
        """The transpose of `whiten`."""
        full = np.zeros((size, *white.shape[1:]))
        full[self.kept] = scipy.linalg.solve_triangular(self.factor, white, trans="T", lower=True, check_finite=False)
        return full


class TwoStage:
    """The solve on standardised columns. `weights` takes the instruments' moments with y to the coefficients."""

    def __init__(self, totals: Totals, shards: Shards) -> None:
        self.totals, self.shards = totals, shards
        x, z, layout = totals.x, totals.z, totals.layout
        if (widest := max(len(x.scale), len(z.scale))) > MAX_COLUMNS:
            raise InputError(f"2sls takes at most {MAX_COLUMNS:,} columns, not {widest:,}; use auto, pairwise or lbfgs")
        zx, zy = shards.sum(_cross_products)
        self.zx = _correlations(zx / totals.weight, z, x)
        self.unique, self.redundant, self.rank, self.excluded = True, 0, len(z.scale), layout.z.width
        if not self._solve_square():
            self._solve()
        self.theta = self.weights @ (z.lower(zy) / totals.weight).numpy()
        self.linear = Linear.of(totals, self.theta)

    def _within(self, every: int = 1) -> tuple[np.ndarray, np.ndarray]:
        """The correlations within z and within x, from about one row in `every`."""
        totals = self.totals
        zz, xx, z_sums, x_sums, weight = self.shards.sum(partial(_own_products, every))
        z, x = (
            replace(axes, mean=sums[:-1] / weight * totals.layout.intercept)
            for axes, sums in ((totals.z, z_sums), (totals.x, x_sums))
        )
        return _correlations(zz / weight, z, z), _correlations(xx / weight, x, x)

    def _solve_square(self) -> bool:
        """With an instrument for each treatment, Z'Z and X'X serve only the test of strength, so a sample will do."""
        totals, size = self.totals, len(self.zx)
        every = min(totals.rarest // SAMPLED_ENTRIES, int(totals.effective_rows) // (30 * size))
        if self.zx.shape[1] != size or size <= FEW_COLUMNS or every < 2:
            return False
        weights, singular = torch.linalg.inv_ex(torch.from_numpy(self.zx))
        if singular or not weights.norm() < 1e5:
            return False
        self.weights, (self.zz, xx) = weights.numpy(), self._within(every)
        vector = np.random.default_rng(0).normal(size=size)
        for _ in range(20):  # towards the weakest mix of treatments
            pushed = xx @ vector
            vector, before = self.weights @ (self.zz @ (pushed @ self.weights)), vector
            self.least_strength = min(float(before @ pushed / (vector @ pushed)), 1 - 1e-15)
            vector /= np.linalg.norm(vector)
        return True

    def _solve(self) -> None:
        layout, (self.zz, xx) = self.totals.layout, self._within()
        z_root = self.z_root = Root.of(self.zz, np.arange(len(self.zz)))
        shared = self.shared = Root.of(self.zz, np.arange(layout.z.width, len(self.zz)))
        treatments = np.flatnonzero(self.totals.x.live[: layout.x.width])
        wanted = np.r_[treatments, shared.kept - layout.z.width + layout.x.width]
        x_root, first_stage = Root.of(xx, wanted), z_root.whiten(self.zx)
        self.redundant, self.rank = len(xx) - layout.x.width - len(shared.kept), len(z_root.kept)
        self.excluded = self.rank - len(shared.kept)

        canonical = x_root.whiten(first_stage.T)
        strength = canonical @ canonical.T
        least, direction = scipy.linalg.eigh(strength, subset_by_index=(0, 0), check_finite=False)
        self.weakest = x_root.unwhiten(direction[:, 0], len(xx))
        self.unique = len(x_root.kept) == len(wanted) and float(least[0]) > 1e-12
        self.least_strength = min(float(least[0]), 1 - 1e-15) * self.unique
        if self.unique:
            white = x_root.unwhiten(scipy.linalg.cho_solve(scipy.linalg.cho_factor(strength), canonical), len(xx))
        else:
            white = scipy.linalg.pinv(first_stage, atol=1e-6)
        self.weights = z_root.unwhiten(white.T, len(self.zz)).T

    def answer(self) -> Answer:
        linear, notes = self.linear, []
        identified, flags, diagnostics = self.first_stage()
        if self.unique:
            errors, covariance, clusters = self._covariance()
            errors[:-1][~self.weights.any(1)] = np.nan
            linear = replace(linear, errors=errors, covariance=covariance)
            notes.append(f"Standard errors are {f'clustered ({clusters:,} clusters)' if clusters else 'robust'}.")
            if 0 < clusters < FEW_CLUSTERS:
                flags.append(f"few clusters: with {clusters}, the intervals are too narrow. Use finer clusters.")
        if self.redundant:
            notes.append(f"{self.redundant:,} covariates are constant or repeat others, and get coefficient 0.")
        return Answer(linear, flags, notes, diagnostics, identified=identified)

    def first_stage(self) -> tuple[bool, list[str], dict[str, float]]:
        """Anderson's test of rank, Cragg and Donald's F, and the effective F of the weakest mix of treatments."""
        totals, strength = self.totals, self.least_strength
        freedom = max(totals.effective_rows - self.rank - totals.layout.intercept, 1)
        spare = max(self.excluded - totals.treatments + 1, 1)
        diagnostics = {
            "first_stage_f": freedom / max(self.excluded, 1) * strength / (1 - strength),
            "rank_p": float(scipy.special.chdtrc(spare, totals.effective_rows * strength)),
        }
        if self.unique and len(self.zz) <= FEW_COLUMNS:
            diagnostics["effective_f"] = self._effective_f()
        faults = counting_faults(totals)
        if diagnostics["rank_p"] > RANK_LEVEL and totals.instruments >= totals.treatments:
            faults.append(
                "not identified: the instruments move some treatment, or some mix of treatments, no more than chance "
                f"would (p = {diagnostics['rank_p']:.2g}). Each treatment needs an instrument of its own."
            )
        weak = weakness(min(value for name, value in diagnostics.items() if name.endswith("_f")))
        return not faults, faults + weak * self.unique, diagnostics

    def _effective_f(self) -> float:
        """Montiel Olea and Pflueger (2013). It allows for uneven variance and for clusters."""
        size, moments = len(self.zz), self.zx @ self.weakest
        inverse, shared = (root.unwhiten(root.whiten(np.eye(size)), size) for root in (self.z_root, self.shared))
        spread, _ = self._score_covariance(self.weakest, inverse @ moments, 0.0)
        noise = float(((inverse - shared) * spread[:-1, :-1]).sum())
        return min(float(moments @ (inverse - shared) @ moments) / max(noise, 1e-300), 1e15)

    def _covariance(self) -> tuple[np.ndarray, np.ndarray | None, int]:
        x, layout = self.totals.x, self.totals.layout
        spread, clusters = self._score_covariance(self.theta, np.zeros(len(self.zz)), 1.0)
        slopes = np.pad(x.scale.numpy()[:, None] * self.weights, ((0, 0), (0, 1)))
        intercept = -(x.mean.numpy() + layout.shift) @ slopes
        intercept[-1] = layout.intercept
        influence = np.vstack([slopes, intercept])
        half = (torch.from_numpy(influence) @ torch.from_numpy(spread)).numpy()
        errors = np.sqrt(np.einsum("kz,kz->k", half, influence).clip(min=0))
        return errors, half @ influence.T if len(half) <= FEW_COLUMNS else None, clusters

    def _score_covariance(self, on_x: np.ndarray, on_z: np.ndarray, on_y: float) -> tuple[np.ndarray, int]:
        """Of the mean of [z, 1] (x on_x - z on_z - y on_y), and the number of clusters, or 0 for none."""
        totals, z = self.totals, self.totals.z
        x_part, z_part = totals.x.lift(torch.from_numpy(on_x)), z.lift(torch.from_numpy(on_z))
        x_part[-1] += on_y * totals.y_mean
        squares, by_cluster = np.zeros(()), None
        for part in self.shards.map(partial(_scores, x_part, z_part if on_z.any() else None, on_y)):
            if isinstance(part, np.ndarray):
                squares = squares + part
            else:
                by_cluster = part if by_cluster is None else _padded(by_cluster, part) + _padded(part, by_cluster)
        sums = np.asarray(squares if by_cluster is None else (by_cluster.T @ by_cluster).toarray()) / totals.weight**2
        for _ in range(2):
            sums[:-1] = (sums[:-1] - np.outer(z.mean.numpy(), sums[-1])) * z.scale.numpy()[:, None]
            sums = sums.T
        return sums, 0 if by_cluster is None else by_cluster.shape[0]


def _correlations(means: Tensor, left: Standard, right: Standard) -> np.ndarray:
    return means.addr_(left.mean, right.mean, alpha=-1).mul_(left.scale[:, None]).mul_(right.scale).numpy()


def _cross_products(rows: Rows) -> tuple[Tensor, Tensor]:
    return rows.z.products(rows.x, rows.weight), rows.z.transposed_times(rows.weight * rows.y)


def _own_products(every: int, rows: Rows) -> list[Tensor]:
    if every > 1:
        some = torch.from_numpy(spread_rows(len(rows.y), len(rows.y) // every + 1))
        rows = rows.take(some, rows.weight[some])
    sides, weight = (rows.z, rows.x), rows.weight
    return [
        *(side.products(side, weight) for side in sides),
        *(s.transposed_times(weight) for s in sides),
        weight.sum(),
    ]


def _scores(on_x: Tensor, on_z: Tensor | None, on_y: float, rows: Rows) -> Any:
    """The scores' sum of outer products, or their sparse sums by cluster."""
    scores = rows.x.times(on_x).sub_(rows.y, alpha=on_y)
    scores = (scores if on_z is None else scores - rows.z.times(on_z)) * rows.weight
    if rows.cluster is None:
        squares = scores.square()
        sums = np.pad(rows.z.products(rows.z, squares).numpy(), (0, 1))
        sums[-1] = sums[:, -1] = rows.z.transposed_times(squares).numpy()
        return sums
    members = scipy.sparse.csr_array((scores.numpy(), (rows.cluster.numpy(), np.arange(len(scores)))))
    return scipy.sparse.hstack([members @ rows.z.to_scipy(), scipy.sparse.csr_array(members.sum(1)[:, None])], "csr")


def _padded(matrix: Any, other: Any) -> Any:
    matrix.resize(max(matrix.shape[0], other.shape[0]), matrix.shape[1])
    return matrix
