"""The jackknife IV estimate (Angrist, Imbens and Krueger 1999), in a form that covariates do not bias (Kolesar 2013).

Each row's instrument is its first-stage prediction with its own part taken out: P x - diag(P) / diag(M) M x, where P
projects on the instruments net of the covariates, and M leaves what neither explains. With clusters, a row's whole
cluster is taken out of P x. That one instrument for each treatment then goes to the exact solve.
"""

from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import torch
from torch import Tensor

from ivope.iv.sparse import Rows, Sparse
from ivope.regression.data.encoding import Encoding, as_csr, dense, joined
from ivope.regression.linear.exact import TwoStage
from ivope.regression.linear.scores import Scores, cluster_sums, lifted, times
from ivope.regression.linear.totals import Totals

CLUSTER_NUMBERS = 5 * 10**7
# Clusters are left out only if the others keep this share of an instrument. A judge's own cluster holds all of it.
LEAST_KEPT = 0.6


def jackknifed(stage: TwoStage) -> tuple[TwoStage, str]:
    """The solve on the jackknife's instruments, and a note."""
    totals, white = stage.totals, lifted(stage.totals.z, stage.instruments)
    fitted, projection = white @ stage.reduced_form.moments[:, :-1], white @ white.T / totals.weight
    own = (_by_cluster(stage, white, projection) if totals.clustered else None) or _by_row(stage, projection)
    shards = stage.shards.changed(partial(_with_instruments, fitted, own, totals.layout.x.width))
    layout = replace(totals.layout, z=Encoding("z", (len(stage.treatments),)), z_basis=None)
    unit = "cluster" if isinstance(own, _OwnCluster) else "row"
    return TwoStage(Totals.of(layout, shards), shards), f"Each {unit} is left out of its own first stage."


def with_pair_noise(stage: TwoStage, final: TwoStage, scores: Scores) -> Scores:
    """Adds what the sandwich misses: two rows each enter the other's instrument (Chao et al. 2012)."""
    form, count = stage.reduced_form, len(stage.treatments)
    confounding = (form.total - form.explained)[:-1] @ np.r_[-final.theta[stage.treatments], 1] / stage.freedom
    confounding *= final.totals.z.scale.numpy()[:count]
    extra = np.pad(stage.excluded * np.outer(confounding, confounding), (0, len(scores.matrix) - count))
    return replace(scores, ways=[way + extra for way in scores.ways])


@dataclass(frozen=True, eq=False)
class _OwnRow:
    """`excluded` and `full` give a row's leverage, and `on_x` and `on_z` its first-stage residuals."""

    excluded: Tensor
    full: Tensor
    absorbed: float
    on_x: np.ndarray
    on_z: np.ndarray

    def __call__(self, rows: Rows, fitted: np.ndarray) -> np.ndarray:
        own, full = ((rows.z.quadratic(matrix) * rows.weight).numpy()[:, None] for matrix in (self.excluded, self.full))
        residual, others = times(rows.x, self.on_x) - times(rows.z, self.on_z), 1 - full
        # A row that is alone with its instrument gets no prediction.
        return np.where(others > 1e-8, own / np.maximum(others - self.absorbed, others / 4 + 1e-9) * residual, fitted)


@dataclass(frozen=True, eq=False)
class _OwnCluster:
    """For each treatment `[clusters, columns of z + 1]`: each cluster's part of the first stage's coefficients."""

    parts: list[np.ndarray]

    def __call__(self, rows: Rows, fitted: np.ndarray) -> np.ndarray:
        assert rows.cluster is not None
        z, cluster = rows.z.to_scipy().tocoo(), rows.cluster.numpy()[:, 0]
        own = [np.bincount(z.row, z.data * part[cluster[z.row], z.col], len(cluster)) for part in self.parts]
        return np.column_stack([sums + part[cluster, -1] for sums, part in zip(own, self.parts, strict=True)])


def _by_row(stage: TwoStage, projection: np.ndarray) -> _OwnRow:
    totals, inverse = stage.totals, stage.z_root.solve(np.eye(len(stage.zz)))
    full = lifted(totals.z, lifted(totals.z, inverse).T)
    full[-1, -1] += totals.layout.intercept
    net = stage.reduced_form.net
    on_x, on_z = lifted(totals.x, net), lifted(totals.z, inverse @ (stage.zx @ net))
    matrices = torch.from_numpy(projection), torch.from_numpy(full / totals.weight)
    return _OwnRow(*matrices, totals.layout.absorbed / totals.rows, on_x, on_z)


def _by_cluster(stage: TwoStage, white: np.ndarray, projection: np.ndarray) -> _OwnCluster | None:
    probe = np.random.default_rng(0).normal(size=(white.shape[1], 1))
    work = partial(_first_stage_sums, lifted(stage.totals.x, stage.reduced_form.net), white @ probe)
    *sums, probed = cluster_sums(stage.shards, work)
    if len(sums) * probed.shape[0] * probed.shape[1] > CLUSTER_NUMBERS:
        return None
    lost = np.square(dense(probed @ white) / stage.totals.weight).sum() / np.square(probe).sum()
    return _OwnCluster([own @ projection for own in sums]) if 1 - lost >= LEAST_KEPT else None


def _first_stage_sums(on_x: np.ndarray, on_z: np.ndarray, rows: Rows) -> list[np.ndarray]:
    assert rows.cluster is not None
    columns = np.hstack([times(rows.x, on_x), times(rows.z, on_z)]).T
    return [rows.z.group_sums(torch.from_numpy(column) * rows.weight, rows.cluster[:, 0]) for column in columns]


def _with_instruments(on_z: np.ndarray, own: _OwnRow | _OwnCluster, width: int, rows: Rows) -> Rows:
    fitted = times(rows.z, on_z)
    covariates = [rows.x.to_scipy()[:, width:]] if rows.x.width > width else []
    return rows._replace(z=Sparse.of(as_csr(joined([fitted - own(rows, fitted), *covariates]))))
