"""The exact solve of two-stage least squares and of LIML, and the strength of their first stage.

Passes over the rows give matrices of columns by columns, so memory is linear in the rows. Columns are standardised.
"""

import copy
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import NamedTuple

import numpy as np
import scipy.linalg
import torch
from torch import Tensor

from ivope.errors import InputError
from ivope.iv.sparse import Rows, Shards, Standard
from ivope.numerics.sampling import spread_rows
from ivope.regression.linear.scores import Residual, Scores
from ivope.regression.linear.strength import Strength
from ivope.regression.linear.totals import Totals

MAX_COLUMNS = 8000
# A standardised column with less variance than this left, given others, is redundant.
REDUNDANT = 1e-11
# Up to this many columns, the whole covariance is kept.
FEW_COLUMNS = 300
# Up to this many treatments, each gets a column of its own in memory, for the finer tests and corrections.
FEW_TREATMENTS = 30
# A sample that stands for all the rows holds about this many entries of the rarest column.
SAMPLED_ENTRIES = 400


@dataclass(frozen=True, eq=False)
class Root:
    """The Cholesky factor of a correlation matrix, on a largest set of independent columns."""

    kept: np.ndarray
    factor: np.ndarray

    @classmethod
    def of(cls, matrix: np.ndarray, among: np.ndarray) -> "Root":
        among = among[matrix.diagonal()[among] > REDUNDANT]
        factor, order, rank, _ = scipy.linalg.lapack.dpstrf(matrix[np.ix_(among, among)], tol=REDUNDANT, lower=1)
        return cls(among[order[:rank] - 1], factor[:rank, :rank])

    def whiten(self, matrix: np.ndarray) -> np.ndarray:
        return np.asarray(scipy.linalg.solve_triangular(self.factor, matrix[self.kept], lower=True, check_finite=False))

    def unwhiten(self, white: np.ndarray, size: int) -> np.ndarray:
        """The transpose of `whiten`."""
        full = np.zeros((size, *white.shape[1:]))
        full[self.kept] = scipy.linalg.solve_triangular(self.factor, white, trans="T", lower=True, check_finite=False)
        return full

    def solve(self, matrix: np.ndarray) -> np.ndarray:
        return self.unwhiten(self.whiten(matrix), len(matrix))


class ReducedForm(NamedTuple):
    """The p treatments and then y, all net of the covariates, against the k white excluded instruments.

    Attributes:
        net: `[columns of x, p]`, which gives the treatments net of the covariates.
        moments: `[k, p + 1]`, with the instruments.
        total: `[p + 1, p + 1]`, their covariance.
    """

    net: np.ndarray
    moments: np.ndarray
    total: np.ndarray

    @property
    def explained(self) -> np.ndarray:
        return np.asarray(self.moments.T @ self.moments)


class TwoStage:
    """`weights` takes the instruments' moments with the residual to the error in the coefficients `theta`."""

    def __init__(self, totals: Totals, shards: Shards) -> None:
        self.totals, self.shards = totals, shards
        x, z, layout = totals.x, totals.z, totals.layout
        if (widest := max(len(x.scale), len(z.scale))) > MAX_COLUMNS:
            raise InputError(f"2sls takes at most {MAX_COLUMNS:,} columns, not {widest:,}; use auto, pairwise or lbfgs")
        zx, zy = shards.sum(_cross_products)
        self.zx, self.zy = _correlations(zx / totals.weight, z, x), (z.lower(zy) / totals.weight).numpy()
        self.treatments = np.flatnonzero(x.live[: layout.x.width])
        self.unique, self.redundant, self.rank, self.excluded = True, 0, len(z.scale), layout.z.width
        if not self._solve_square():
            self._solve()
        self.theta = self.weights @ self.zy

    @property
    def narrow(self) -> bool:
        """Whether there is a `reduced_form`."""
        return self.unique and len(self.treatments) <= FEW_TREATMENTS

    @property
    def freedom(self) -> float:
        """Of the first stage's residuals."""
        layout = self.totals.layout
        return max(self.totals.effective_rows - self.rank - layout.intercept - layout.absorbed, 1)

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
        if self.zx.shape[1] != size or size <= FEW_COLUMNS or every < 2 or self.narrow:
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
        layout, (self.zz, self.xx) = self.totals.layout, self._within()
        self.z_root = Root.of(self.zz, np.arange(len(self.zz)))
        self.shared = Root.of(self.zz, np.arange(layout.z.width, len(self.zz)))
        wanted = np.r_[self.treatments, self.shared.kept - layout.z.width + layout.x.width]
        self.x_root, first_stage = Root.of(self.xx, wanted), self.z_root.whiten(self.zx)
        self.redundant, self.rank = len(self.xx) - layout.x.width - len(self.shared.kept), len(self.z_root.kept)
        self.excluded = self.rank - len(self.shared.kept)

        self.canonical = self.x_root.whiten(first_stage.T)
        least, direction = scipy.linalg.eigh(
            self.canonical @ self.canonical.T, subset_by_index=(0, 0), check_finite=False
        )
        self.weakest = self.x_root.unwhiten(direction[:, 0], len(self.xx))
        self.unique = len(self.x_root.kept) == len(wanted) and float(least[0]) > 1e-12
        self.least_strength = min(float(least[0]), 1 - 1e-15) * self.unique
        white = self._inverted(0.0, self.canonical) if self.unique else scipy.linalg.pinv(first_stage, atol=1e-6)
        self.weights = self.z_root.unwhiten(white.T, len(self.zz)).T

    def _inverted(self, share: float, white: np.ndarray) -> np.ndarray:
        """(X'P X - share X'X)^-1 times moments with x, which come whitened."""
        strength = self.canonical @ self.canonical.T - share * np.eye(len(self.canonical))
        return self.x_root.unwhiten(scipy.linalg.cho_solve(scipy.linalg.cho_factor(strength), white), len(self.xx))

    def limited_information(self) -> "TwoStage":
        """LIML, the k-class estimate whose 1 - 1/k is the least share of any residual that the instruments explain."""
        form = self.reduced_form
        scale = np.maximum(form.total.diagonal(), 1e-300) ** -0.5
        explained, total = (matrix * np.outer(scale, scale) for matrix in (form.explained, form.total))
        # A perfect fit leaves no residual, and every k then gives the same answer.
        if self.excluded == len(self.treatments) or np.linalg.eigvalsh(total)[0] < REDUNDANT:
            return self
        share = min(float(scipy.linalg.eigvalsh(explained, total)[0]), (1 - 1e-9) * self.least_strength)
        other = copy.copy(self)
        white = self.canonical @ self.z_root.whiten(self.zy) - share * self.x_root.whiten(self._outcome[0])
        other.theta = self._inverted(share, white)
        other.weights = (1 - share) * self.z_root.unwhiten(self._inverted(share, self.canonical).T, len(self.zz)).T
        return other

    @cached_property
    def _outcome(self) -> tuple[np.ndarray, float]:
        """y's covariance with x, and its variance."""
        totals, (xy, yy) = self.totals, self.shards.sum(_outcome_products)
        return (totals.x.lower(xy) / totals.weight).numpy(), yy / totals.weight - totals.y_mean**2

    @cached_property
    def instruments(self) -> np.ndarray:
        """`[columns of z, k]`: gives the excluded instruments, net of the covariates and white."""
        width = self.totals.layout.z.width
        net = np.eye(len(self.zz), width) - self.shared.solve(self.zz[:, :width])
        return Root.of(self.zz[:width] @ net, np.arange(width)).whiten(net.T).T

    @cached_property
    def reduced_form(self) -> ReducedForm:
        layout, own, (xy, yy) = self.totals.layout, self.treatments, self._outcome
        with_z = np.column_stack([self.zx[:, own], self.zy])
        within = np.block([[self.xx[np.ix_(own, own)], xy[own, None]], [xy[own], yy]])
        on_covariates = self.shared.solve(with_z)
        net = np.vstack([np.arange(layout.x.width)[:, None] == own, -on_covariates[layout.z.width :, :-1]])
        return ReducedForm(net, self.instruments.T @ with_z, within - with_z.T @ on_covariates)

    def scores(self, on_x: np.ndarray, on_y: float = 0.0, on_z: np.ndarray | None = None) -> Scores:
        return Scores.of(self.totals, self.shards, Residual.of(self.totals, on_x, on_y, on_z))

    @cached_property
    def strength(self) -> Strength:
        """From the least canonical correlation of the treatments with the instruments."""
        totals, least = self.totals, self.least_strength
        f = self.freedom / max(self.excluded, 1) * least / (1 - least)
        effective = self._effective_f() if self.narrow or (self.unique and len(self.zz) <= FEW_COLUMNS) else None
        statistic = (totals.effective_rows - totals.layout.absorbed) * least
        return Strength(totals, self.excluded, f, statistic, effective)

    def first_stage(self) -> tuple[bool, list[str], dict[str, float]]:
        """Whether the model is identified, the flags, and the diagnostics."""
        faults = self.strength.faults()
        return not faults, faults + self.strength.weakness() * self.unique, self.strength.diagnostics()

    def _effective_f(self) -> float:
        """Montiel Olea and Pflueger's (2013), for the weakest mix of treatments."""
        moments, white = self.zx @ self.weakest, self.instruments
        ways = self.scores(self.weakest, on_z=self.z_root.solve(moments)).ways
        traces = [float((white * (way[:-1, :-1] @ white)).sum()) for way in ways]
        noise = max(*traces[:2], sum(traces[:2]) - sum(traces[2:]), 1e-300)
        return min(float(np.square(moments @ white).sum()) / noise, 1e15)


def _correlations(means: Tensor, left: Standard, right: Standard) -> np.ndarray:
    return means.addr_(left.mean, right.mean, alpha=-1).mul_(left.scale[:, None]).mul_(right.scale).numpy()


def _cross_products(rows: Rows) -> tuple[Tensor, Tensor]:
    return rows.z.products(rows.x, rows.weight), rows.z.transposed_times(rows.weight * rows.y)


def _outcome_products(rows: Rows) -> tuple[Tensor, float]:
    weighted = rows.weight * rows.y
    return rows.x.transposed_times(weighted), float(weighted @ rows.y)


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
