"""The sandwich covariance of an exact fit, and its small-sample corrections.

The usual factors count the columns and the clusters. They fail where a few rows or clusters decide the estimate,
as an effective count shows (Carter, Schnepel and Steigerwald 2017). There each is left out in turn.
"""

from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import scipy.sparse
import torch

from ivope.iv.sparse import Rows
from ivope.regression.answer import Linear
from ivope.regression.linear.exact import FEW_COLUMNS, FEW_TREATMENTS, TwoStage
from ivope.regression.linear.scores import Residual, Scores, cluster_sums, combined, lifted, times

CORRECTIONS = "auto", "standard", "jackknife", "none"
# With an effective count below this, `auto` takes the jackknife.
FEW_UNITS = 15
# In a sample this large it corrects nothing, and so gives the textbooks' figures.
MANY_UNITS = 50
NEGLIGIBLE_FACTOR = 1.02
# With fewer than these, nothing holds.
LEAST_CLUSTERS = 5
LEAST_UNITS = 1.5
JACKKNIFE_NUMBERS = 10**7


@dataclass(frozen=True, eq=False)
class Units:
    """The independent units: rows, or the clusters of each way. `effective` is the least over ways and treatments."""

    clusters: list[int]
    effective: float

    @classmethod
    def of(cls, stage: TwoStage) -> "Units":
        totals = stage.totals
        influence = lifted(totals.z, stage.weights[stage.treatments if stage.narrow else []].T)
        if not totals.clustered:
            squares, fourths = stage.shards.sum(partial(_row_leverage, influence))
            return cls([], float(np.min(squares**2 / fourths, initial=totals.rows)))
        clusters, effective = [], []
        for sums in cluster_sums(stage.shards, partial(_leverage, influence, Residual.of(totals, stage.theta, 1.0))):
            (sizes, residuals, squares), (together, apart) = sums[:, :3].T, np.split(sums[:, 3:], 2, 1)
            # Each cluster's share of the variance, if errors have one correlation within clusters.
            alike = (residuals @ residuals - squares.sum()) / max(sizes @ sizes - sizes.sum(), 1)
            correlation = np.clip(alike * sizes.sum() / (squares.sum() or 1), 0, 0.999)
            shares = correlation * together**2 + (1 - correlation) * apart
            clusters.append(int(np.count_nonzero(sizes)))
            effective.append(np.min(shares.sum(0) ** 2 / np.square(shares).sum(0), initial=clusters[-1]))
        return cls(clusters, float(min(effective)))


def usual_factor(stage: TwoStage, scores: Scores, units: Units, correction: str) -> float:
    """n / (n - k), or with G clusters (n - 1) / (n - k) G / (G - 1). Fixed effects within a cluster do not count."""
    totals, layout = stage.totals, stage.totals.layout
    columns = len(stage.theta) - stage.redundant + layout.intercept + layout.absorbed - layout.nested - scores.nested
    factor, least = totals.rows / max(totals.rows - columns, 1), min(units.clusters, default=0)
    factor *= (1 - 1 / totals.rows) * least / max(least - 1, 1) if least else 1
    plain = len(units.clusters) < 2 and not layout.absorbed
    large = factor < NEGLIGIBLE_FACTOR and units.effective >= MANY_UNITS
    return 1.0 if correction == "none" or (correction == "auto" and plain and large) else factor


def with_errors(stage: TwoStage, scores: Scores, units: Units, correction: str) -> tuple[Linear, list[str], list[str]]:
    """The line with its standard errors, then flags and notes."""
    totals, factor = stage.totals, usual_factor(stage, scores, units, correction)
    influence = np.pad(stage.weights, (0, 1))
    influence[-1, -1] = totals.layout.intercept
    influence = totals.in_caller_units(influence)
    halves = [factor * (torch.from_numpy(influence) @ torch.from_numpy(way)).numpy() for way in scores.ways]
    variances = [np.einsum("kz,kz->k", half, influence) for half in halves]
    covariance = combined(halves) @ influence.T if len(influence) <= FEW_COLUMNS else None
    variance = combined(variances)
    # Two ways can give a negative variance, and with few clusters one too small (MacKinnon, Nielsen and Webb 2024).
    variance = np.where(variance > 0, variance, np.max(variances[:2], 0)).clip(min=0)

    jackknifed = stage.narrow and (correction == "jackknife" or (correction == "auto" and units.effective < FEW_UNITS))
    if jackknifed:
        places, ways = _jackknife(stage, units)
        variance[places] = np.max([way.diagonal() for way in (combined(ways), *ways[:2])], 0)
        if len(places) == len(variance):
            covariance = combined(ways)
        elif totals.layout.absorbed + len(variance) > totals.rows / 10:  # it cannot see these fixed effects
            variance[places] *= factor
    errors = np.sqrt(variance)
    if covariance is not None:
        own = np.sqrt(np.abs(covariance.diagonal()))
        ratio = np.divide(errors, own, out=np.ones(len(own)), where=own > 0)
        covariance = covariance * np.outer(ratio, ratio)
        np.fill_diagonal(covariance, variance)
    errors[np.r_[~stage.weights.any(1), False] | (1 in units.clusters)] = np.nan

    freedom = min(units.clusters) - 1 if units.clusters else totals.rows / factor
    freedom = max(freedom if correction == "standard" else min(freedom, units.effective), 1.0)
    line = replace(totals.line(stage.theta), errors=errors, covariance=covariance)
    return replace(line, freedom=None if factor == 1 else freedom), _flags(units), _notes(units, jackknifed)


def _flags(units: Units) -> list[str]:
    if 0 < (least := min(units.clusters, default=0)) < LEAST_CLUSTERS:
        return [f"few clusters: with {least}, no interval holds. Use finer clusters."]
    if units.effective < LEAST_UNITS:
        unit = "cluster" if units.clusters else "row"
        return [f"few {unit}s: one {unit} all but decides the estimate, so no interval holds. Check the instruments."]
    return []


def _notes(units: Units, jackknifed: bool) -> list[str]:
    counts = " and ".join(f"{count:,}" for count in units.clusters)
    note = f"Standard errors are {f'clustered ({counts} clusters)' if counts else 'robust'}."
    unit = "cluster" if counts else "row"
    return [note + f" They leave out each {unit} in turn, as in effect there are {units.effective:.0f}." * jackknifed]


def _jackknife(stage: TwoStage, units: Units) -> tuple[np.ndarray, list[np.ndarray]]:
    """Which coefficients, and their covariance for each way, from leaving out one unit with the first stage held.

    All are refitted if they are few. Otherwise the treatments are, net of the covariates.
    """
    totals, size = stage.totals, len(stage.theta) + 1
    whole = size <= FEW_TREATMENTS and size**2 * max(units.clusters, default=1) <= JACKKNIFE_NUMBERS
    if whole := whole and totals.layout.absorbed < totals.rows / 10:
        places, scale = np.arange(size), totals.in_caller_units(np.eye(size))
        influence, regressors = lifted(totals.z, stage.weights.T), lifted(totals.x, np.eye(size - 1))
        influence, regressors = (np.pad(side, ((0, 0), (0, 1))) for side in (influence, regressors))
        influence[-1, -1] = regressors[-1, -1] = totals.layout.intercept
    else:
        places, scale = stage.treatments, np.diag(totals.x.scale.numpy()[stage.treatments])
        influence, regressors = lifted(totals.z, stage.weights[places].T), lifted(totals.x, stage.reduced_form.net)
    parts = influence / totals.weight, regressors, Residual.of(totals, stage.theta, 1.0)
    if not totals.clustered:
        return places, [scale @ stage.shards.sum(partial(_row_changes, *parts))[0] @ scale.T]
    ways = []
    for way, sums in enumerate(cluster_sums(stage.shards, partial(_cluster_parts, *parts))):
        sums = sums.reshape(len(sums), len(places), -1)
        changes = sums[:, :, -1]
        if way < 2:  # cells are too small to need it
            # The pseudo-inverse passes over a covariate that only this cluster has.
            changes = (np.linalg.pinv(np.eye(len(places)) - sums[:, :, :-1], 1e-8) @ changes[:, :, None])[:, :, 0]
            changes = changes * (1 - 1 / units.clusters[way]) ** 0.5
        ways.append(scale @ changes.T @ changes @ scale.T)
    return places, ways


def _row_leverage(influence: np.ndarray, rows: Rows) -> tuple[np.ndarray, np.ndarray]:
    squares = np.square(times(rows.z, influence) * rows.weight.numpy()[:, None])
    return squares.sum(0), np.square(squares).sum(0)


def _leverage(influence: np.ndarray, residual: Residual, rows: Rows) -> list[np.ndarray]:
    assert rows.cluster is not None
    weight = rows.weight.numpy()
    errors, own = residual(rows).numpy() * (weight > 0), times(rows.z, influence).T * weight
    columns = [weight > 0, errors, errors**2, *own, *own**2]
    return [np.column_stack([np.bincount(way, column) for column in columns]) for way in rows.cluster.numpy().T[:2]]


def _row_changes(influence: np.ndarray, regressors: np.ndarray, residual: Residual, rows: Rows) -> list[np.ndarray]:
    own = times(rows.z, influence) * rows.weight.numpy()[:, None]
    others = 1 - (own * times(rows.x, regressors)).sum(1)
    changes = own * (residual(rows).numpy() / np.where(np.abs(others) > 1e-8, others, 1))[:, None]
    return [changes.T @ changes]


def _cluster_parts(influence: np.ndarray, regressors: np.ndarray, residual: Residual, rows: Rows) -> list[np.ndarray]:
    """For each cluster, its influence times the regressors and the residual, flat. Cells get only the residual's."""
    assert rows.cluster is not None
    own = times(rows.z, influence) * rows.weight.numpy()[:, None]
    right, places = np.column_stack([times(rows.x, regressors), residual(rows).numpy()]), np.arange(len(own))
    return [
        np.hstack([scipy.sparse.csr_array((column, (way, places))) @ right[:, -(k == 2) :] for column in own.T])
        for k, way in enumerate(rows.cluster.numpy().T)
    ]
