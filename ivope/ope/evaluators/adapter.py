"""From a fitted Q-function to a finding: its value, its sampling error and its diagnostics."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from ivope.iv import Estimator, Fit
from ivope.numerics.sampling import spread_rows
from ivope.ope.data.log import Log
from ivope.ope.study import Finding, Study
from ivope.ope.trust import flags as diagnostics
from ivope.ope.trust.intervals import Uncertainty, start_influence
from ivope.ope.trust.sparse_cells import sparse_cell_error
from ivope.ope.trust.support import coverage, logged_visits, table_coverage

# An estimate from a Q-function needs this many effective rows for each step of the horizon.
ROWS_PER_STEP = 10


def fit_all(estimator: Estimator, studies: Sequence[Study]) -> list[Fit]:
    return estimator.fit_all([study.problem for study in studies], seed=studies[0].seed, device=studies[0].device)


def find_by_fitting(estimator: Estimator, studies: Sequence[Study]) -> list[Finding]:
    fits = fit_all(estimator, studies)
    return [
        table_finding(study, fit) if study.table else _smooth_finding(study, fit, estimator.fixed_features)
        for study, fit in zip(studies, fits, strict=True)
    ]


def value_of(study: Study, fit: Fit) -> float:
    return float(fit.apply((study.problem.target,)).mean())


def sampling_error(study: Study, fit: Fit, ratio: np.ndarray, residual: np.ndarray | None = None) -> Uncertainty:
    residual = fit.residual(study.problem) if residual is None else residual
    rows = study.log.weight * ratio * residual / len(residual)
    return Uncertainty(rows, start_influence(fit.apply((study.problem.target,)), study.log))


def table_finding(study: Study, fit: Fit | None = None, total: bool = False) -> Finding:
    """A finite problem's finding. It has no approximation error, so its sampling interval is the whole interval."""
    table, log = study.table, study.log
    assert table is not None
    fit = fit or table.fit(table.solve())
    assert fit.adjoint is not None
    residual = fit.residual(study.problem)
    spread = sampling_error(study, fit, fit.adjoint, residual)
    own = sparse_cell_error(table, log, fit.apply((log.logged,)), residual)
    finding = Finding(value_of(study, fit), fit, replace(spread, own=own, total=total))
    if not fit.converged:
        finding = diagnostics.with_flag(finding, diagnostics.NO_CONVERGENCE, log, 1.0)
    return diagnostics.with_coverage(finding, table_coverage(study), log)


def _smooth_finding(study: Study, fit: Fit, with_interval: bool) -> Finding:
    log, visits = study.log, study.derived("visits", lambda: logged_visits(study))
    spread = None
    if with_interval and fit.adjoint is not None:
        spread = sampling_error(study, fit, fit.adjoint, fit.own_residual)
    finding = Finding(value_of(study, fit), fit, spread)
    if not fit.converged or runs_away(study, fit):
        finding = diagnostics.with_flag(finding, diagnostics.NO_CONVERGENCE, log, 1.0)
    if fit.adjoint is not None:
        finding = diagnostics.with_strength(finding, fit.adjoint, log, ROWS_PER_STEP * visits.weight.sum())
    return diagnostics.with_coverage(finding, study.derived("coverage", lambda: coverage(study, visits)), log)


def runs_away(study: Study, fit: Fit) -> bool:
    """Whether Q is far outside the rewards' bounds at many of the states where the policy acts."""
    log: Log = study.log
    obs = study.derived("visits", lambda: logged_visits(study)).obs
    obs = obs[spread_rows(len(obs), 3000)]
    values = fit.apply((log.choice_term(obs, log.ask(study.policy, obs, np.random.default_rng(study.seed))),))
    low, high = log.likely_bounds
    return bool(np.mean(np.maximum(low - values, values - high) > 0.25 * log.span) > 0.05)
