"""`auto`: estimators chosen and combined by held-out evidence, with an interval for the whole error.

A finite problem is solved exactly. Otherwise the learned model goes first, and is checked on rows that it did not see.
Only if that leaves doubt are model-free estimators fitted too.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import ClassVar

import numpy as np
import torch

from ivope.iv import KIV, Fit, Settings
from ivope.numerics.whitening import MAX_DIMENSIONS
from ivope.ope.evaluators.adapter import fit_all, runs_away, sampling_error, table_finding, value_of
from ivope.ope.evaluators.fqe import FQE
from ivope.ope.evaluators.model import Model
from ivope.ope.model.dynamics import steps_for
from ivope.ope.model.rollouts import Rollouts
from ivope.ope.study import Finding, Study
from ivope.ope.trust import flags as diagnostics
from ivope.ope.trust.intervals import Uncertainty, Z, start_influence
from ivope.ope.trust.model_check import ModelCheck, check_model
from ivope.ope.trust.support import Coverage, coverage, logged_visits

# These four were set on tuning seeds, so that intervals hold about 95% of truths. See `_model_uncertainty`.
MEMBER_SPREAD = 0.8
MEMBER_CAP = 0.7
LOCAL_SHARE = 0.7
BIAS_SHARE = 0.6
LEAST_ERROR = 1e-4  # of the rewards' range


@dataclass(frozen=True, eq=False)
class _Candidate:
    value: float
    spread: Uncertainty
    fit: Fit
    coverage: Coverage

    @property
    def error(self) -> float:
        """Its own standard error: the start states are common to all candidates."""
        return replace(self.spread, starts=np.zeros(0)).deviation


@dataclass(frozen=True, kw_only=True)
class Auto(Settings):
    """The default estimator.

    Attributes:
        doubt: the model's standard error, over the scale of the values, beyond which model-free estimators are fitted.
    """

    name: ClassVar[str] = "auto"

    doubt: float = 0.04

    def find(self, studies: Sequence[Study]) -> list[Finding]:
        modelled = {study: _from_model(study) for study in studies if not study.table}
        doubtful = [
            study
            for study, (model, _) in modelled.items()
            if not model.error <= max(self.doubt * study.problem.scale, 2 * LEAST_ERROR * study.log.span)
            and not diagnostics.leaves_support(model.coverage)
        ]
        free = _model_free(doubtful)
        return [
            _exact(study) if study.table else _combined(study, *modelled[study], free.get(study)) for study in studies
        ]


def _model_free(studies: Sequence[Study]) -> dict[Study, tuple[Fit, Fit]]:
    """FQE's and KIV's fits, for the policies where they can be had."""
    if not studies:
        return {}
    try:
        fits = zip(
            fit_all(FQE(steps=steps_for(studies[0].log, 1500)), studies),
            fit_all(KIV(centres=250), studies),
            strict=True,
        )
    except (FloatingPointError, torch.linalg.LinAlgError):
        return {} if len(studies) == 1 else {study: fit for one in studies for study, fit in _model_free([one]).items()}
    return dict(zip(studies, fits, strict=True))


def _exact(study: Study) -> Finding:
    why = "the log has few distinct states, so the Bellman equation was solved exactly on its counts."
    return replace(table_finding(study, total=True), chosen="tabular", why=why)


def _from_model(study: Study) -> tuple[_Candidate, ModelCheck]:
    method = Model()
    rollouts = method.rollouts(study)
    check = check_model(study, method.dynamics(study), rollouts.visits)
    # The measured bias is corrected only as far as it is beyond doubt.
    correction = check.bias * max(1 - (3 * check.bias_error) ** 2 / max(check.bias**2, 1e-300), 0.0)
    low, high = study.log.likely_bounds
    value = float(np.clip(rollouts.value + correction, min(low, rollouts.value), max(high, rollouts.value)))
    spread, covered = _model_uncertainty(study, rollouts, check), coverage(study, rollouts.visits)
    if study.log.pixels.any() or study.log.obs.shape[1] > MAX_DIMENSIONS:
        # Wide observations are modelled only roughly, so strange states count against the model and not the policy.
        spread = replace(spread, own=float(np.hypot(spread.own, 0.1 * covered.novel * study.log.span)))
        covered = coverage(study, logged_visits(study))
    return _Candidate(value, spread, check.fit, covered), check


def _model_uncertainty(study: Study, rollouts: Rollouts, check: ModelCheck) -> Uncertainty:
    """The members' spread, the sampling error that they share, the measured bias and the start states."""
    log, values = study.log, rollouts.values[:, 0]
    members = (values - values.mean()) / np.sqrt(len(values) - 1)
    # Sampling error lies between that of trusting only the rows where the policy goes, and that of pooling all rows.
    # The members' spread shows how far the model pools.
    local = float(np.linalg.norm(check.influence))
    pooled = local * np.sqrt(diagnostics.effective_rows(check.ratio, log) / len(log))
    sampling = max(pooled, min(LOCAL_SHARE * local, MEMBER_CAP * float(np.linalg.norm(members))))
    bias = np.sqrt(max(check.bias**2 - (2 * check.bias_error) ** 2, 0.0))
    return Uncertainty(
        rows=check.influence * sampling / max(local, 1e-300),
        starts=start_influence(check.fit.apply((study.problem.target,)).clip(*log.bounds), log),
        members=MEMBER_SPREAD * members,
        own=float(np.hypot(BIAS_SHARE * bias, LEAST_ERROR * log.span)),
        total=True,
    )


def _from_fits(study: Study, model: _Candidate, check: ModelCheck, fqe: Fit, kiv: Fit) -> _Candidate | None:
    """FQE, its error judged by KIV's distance from it and by its residuals where the model's rollouts go."""
    value, other = value_of(study, fqe), value_of(study, kiv)
    if (
        fqe.adjoint is None
        or not np.isfinite(value + other)
        or diagnostics.overshoots(value, study.log)
        or runs_away(study, fqe)
    ):
        return None
    residual = fqe.residual(study.problem)
    bias = float(np.mean(study.log.weight * check.ratio * residual))
    least = max(0.01 * study.problem.scale, LEAST_ERROR * study.log.span)
    own = float(np.sqrt(2 * bias**2 + (value - other) ** 2 + least**2))
    spread = replace(sampling_error(study, fqe, fqe.adjoint, residual), own=own, total=True)
    return replace(model, value=value, spread=spread, fit=fqe)


def _combined(study: Study, model: _Candidate, check: ModelCheck, fits: tuple[Fit, Fit] | None) -> Finding:
    log, free = study.log, _from_fits(study, model, check, *fits) if fits else None
    evidence = {"model": model.value, "model_error": model.error, "held_out_bias": check.bias}
    best, chosen = model, "model"
    why = "the learned model's error on held-out rows left little doubt, so nothing else was fitted."
    if diagnostics.leaves_support(model.coverage):
        why = "the policy leaves the log's support, where no other estimator could improve on the learned model."
    if fits:
        evidence |= {"fqe": value_of(study, fits[0]), "kiv": value_of(study, fits[1])}
        why = "the learned model left doubt, so fqe and kiv were fitted too; the model's held-out error was the least."
    if free:
        evidence["fqe_error"] = free.error
        # Steeper than inverse variance, since errors are themselves rough and a poor estimate should count for nothing.
        share = 1 / (1 + (free.error / model.error) ** 4) if np.isfinite(model.value) else 1.0
        if share > 0.9:
            best, chosen = free, "fqe"
            why = "the learned model left doubt, so fqe and kiv were fitted too; fqe's measured error was the least."
        elif share > 0.1:
            nearer = free if share > 0.5 else model
            best = replace(nearer, value=share * free.value + (1 - share) * model.value)
            chosen, why = "model+fqe", "the learned model and fqe had errors of like size, and were weighted by them."

    finding = Finding(best.value, best.fit, best.spread, [], evidence, chosen, why)
    if free and abs(free.value - model.value) > max(1.5 * Z * np.hypot(free.error, model.error), 0.02 * log.span):
        reach = max(abs(free.value - best.value), abs(model.value - best.value))
        finding = replace(finding, uncertainty=replace(best.spread, down=reach, up=reach))
        flag = diagnostics.disagreement({name: evidence[name] for name in ("model", "fqe", "kiv")})
        finding = diagnostics.with_flag(finding, flag, log)
    finding = diagnostics.with_strength(finding, check.ratio, log)
    return diagnostics.with_coverage(finding, best.coverage, log)
