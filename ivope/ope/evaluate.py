"""Gathers what the estimators found into a result."""

import dataclasses
import itertools
import math
from collections.abc import Mapping, Sequence
from concurrent.futures import Executor
from importlib import metadata
from typing import Any

import numpy as np
import torch

from ivope.ope.data.log import Log
from ivope.ope.data.log_return import LogReturn, log_return
from ivope.ope.data.policies import Policy
from ivope.ope.data.transitions import Transitions
from ivope.ope.estimates import Difference, Estimate
from ivope.ope.q_function import QFunction
from ivope.ope.result import Result
from ivope.ope.returns import Return
from ivope.ope.running import Answer, Answers, answers_of
from ivope.ope.shared import PreparedLog, Shared
from ivope.ope.study import Evaluator, Finding, Question, Study
from ivope.ope.trust.flags import is_chance
from ivope.ope.uncertainty import Uncertainty, Z, student

Methods = Mapping[str, Evaluator]


def run(
    prepared: PreparedLog,
    policies: Sequence[Policy],
    methods: Methods,
    returns: Return,
    seed: int,
    device: str,
    executor: Executor | None = None,
) -> Result:
    log = Log.of(prepared.data, policies, returns)
    return _gathered(log, seed, policies, methods, answers_of(prepared, log, policies, methods, seed, device, executor))


def run_each(
    data: Transitions, policies: Sequence[Policy], methods: Methods, returns: Return, seed: int, device: str
) -> dict[str, Result]:
    """The result that each estimator would give alone, for the cost of running them together."""
    log = Log.of(data, policies, returns)
    answers = answers_of(PreparedLog(data), log, policies, methods, seed, device)
    return {name: _gathered(log, seed, policies, {name: methods[name]}, answers) for name in methods}


def _gathered(log: Log, seed: int, policies: Sequence[Policy], methods: Methods, answers: Answers) -> Result:
    shared, names = Shared(log, seed, torch.device("cpu")), [policy.name for policy in policies]
    logs = {question: Study(shared, policies[0], question).log for question in Question.all_of(log)}
    estimates, outcomes, segments = [], [], []
    for policy, name, question in itertools.product(names, methods, logs):
        row = _estimate(policy, name, answers[policy, name, question], logs[question])
        if question.segment is not None:
            segments.append(dataclasses.replace(row, segment=str(log.segments[question.segment])))
        elif question.signal:
            chance = {"chance": True} if (log.gamma == 1 or log.terminated.all()) and is_chance(logs[question]) else {}
            outcome = list(log.outcomes)[question.signal - 1]
            outcomes.append(dataclasses.replace(row, outcome=outcome, diagnostics=row.diagnostics | chance))
        else:
            estimates.append(row)
    q_functions = {
        (policy, name): QFunction(fit.function, log.layout, log.n_actions, log.action.shape[1:])
        for policy, name in itertools.product(names, methods)
        if (fit := answers[policy, name, Question()].finding.fit)
    }
    settings = {
        "seed": seed,
        "device": ", ".join(sorted({answer.device for answer in answers.values()})),
        "estimators": {name: _settings(method) for name, method in methods.items()},
        "policy_paths": {policy.name: policy.path for policy in policies if policy.path},
        "versions": {name: metadata.version(name) for name in ("numpy", "torch")},
    }
    own = {question: _log_return(log, logs[question], question) for question in logs}
    leading = {policy: answers[policy, next(iter(methods)), Question()].finding for policy in names}
    return Result(
        log.gamma,
        estimates,
        _differences(leading, own[Question()], log),
        [{"policies": names} | _summary(logs, own)],
        _notes(log, policies, estimates),
        settings,
        q_functions=q_functions,
        horizon=log.returns.horizon,
        outcomes=outcomes,
        segments=segments,
    )


def _settings(method: Any) -> dict[str, Any]:
    method = getattr(method, "estimator", method)
    names = [field.name for field in dataclasses.fields(method)] if dataclasses.is_dataclass(method) else []
    settings = {name: getattr(method, name) for name in names}
    return {name: value for name, value in settings.items() if isinstance(value, int | float | str | None)}


def _ends(spread: Uncertainty | None, value: float, low: float, high: float) -> tuple[float | None, float | None]:
    if spread is None:
        return None, None
    bottom, top = spread.around(value)
    if not (math.isfinite(bottom) and math.isfinite(top)):
        return low, high
    # Rounding must not push an exact answer out of an interval of no width.
    slack = 1e-7 * abs(value)
    return float(np.clip(bottom - slack, low, high)), float(np.clip(top + slack, low, high))


def _clipped(finding: Finding, log: Log) -> tuple[float, tuple[float, float]]:
    """The value within its bounds, and the bounds on its interval."""
    bounds = log.bounds if finding.uncertainty and finding.uncertainty.open_ended else log.likely_bounds
    return float(np.clip(finding.value, *log.likely_bounds)), bounds


def _estimate(policy: str, estimator: str, answer: Answer, log: Log) -> Estimate:
    finding, seconds, _ = answer
    if not math.isfinite(finding.value):
        flags = finding.flags or [f"{estimator} diverged and gave no number. Try another estimator."]
        return Estimate(policy, estimator, None, seconds=seconds, status="failed", flags=flags)
    value, bounds = _clipped(finding, log)
    low, high = _ends(finding.uncertainty, finding.value, *bounds)
    return Estimate(
        policy,
        estimator,
        value,
        low,
        high,
        seconds=seconds,
        status="unreliable" if finding.flags else "ok",
        flags=finding.flags,
        raw_value=finding.value,
        interval=None if finding.uncertainty is None else "total",
        chosen=finding.chosen,
        why=finding.why,
        diagnostics=finding.diagnostics,
        curve=[loss for loss in finding.fit.losses if math.isfinite(loss)] if finding.fit else [],
    )


def _differences(findings: dict[str, Finding], own: LogReturn | None, log: Log) -> list[Difference]:
    width = float(np.ptp(log.bounds))
    known = {name: _clipped(found, log)[0] for name, found in findings.items() if math.isfinite(found.value)}

    def difference(name: str, other: str | None, gap: float, spread: Uncertainty | None) -> Difference:
        error = spread.deviation if spread and math.isfinite(spread.deviation) else None
        return Difference(name, other, gap, *_ends(spread, gap, -width, width), error)

    differences = []
    for name, other in itertools.combinations(known, 2):
        first, second = findings[name].uncertainty, findings[other].uncertainty
        differences.append(
            difference(name, other, known[name] - known[other], first and second and first.minus(second))
        )
    for name in known if own else ():
        assert own is not None
        mine = findings[name].uncertainty
        differences.append(difference(name, None, known[name] - own.value, mine and mine.minus_log(own, log)))
    return differences


def _log_return(whole: Log, log: Log, question: Question) -> LogReturn | None:
    values = list(whole.data.outcomes.values())[question.signal - 1] if question.signal else None
    if question.segment is not None and log.start_episode is None:
        return None
    return log_return(whole.data, log.returns, values, None if question.segment is None else log.start_episode)


def _summary(logs: dict[Question, Log], own: dict[Question, LogReturn | None]) -> dict[str, Any]:
    def described(question: Question) -> dict[str, Any]:
        found, log = own[question], logs[question]
        if found is None:
            return dict.fromkeys(("return", "low", "high"))
        margin = Z * student(found.episodes) * found.standard_error
        ends = np.clip(found.value + margin * np.array([0, -1, 1]), *log.likely_bounds)
        return dict(zip(("return", "low", "high"), ends.tolist(), strict=True))

    log = logs[Question()]
    return {
        "rows": len(log),
        "start_states": len(log.start_obs),
        **described(Question()),
        "bounds": list(log.bounds),
        "one_step": bool(log.terminated.all()),
        "time_limit": log.data.time_limit,
        "outcomes": {name: described(Question(index + 1)) for index, name in enumerate(log.outcomes)},
        "segments": {
            str(label): described(Question(0, index)) | {"start_states": len(logs[Question(0, index)].start_obs)}
            for index, label in enumerate(log.segments)
        },
    }


def _notes(log: Log, policies: Sequence[Policy], estimates: Sequence[Estimate]) -> list[str]:
    notes = [*log.data.notes, *log.notes]
    notes += [f"{policy.name}: {note}" for policy in policies for note in policy.notes]
    if log.dropped:
        notes.append(f"{log.dropped:,} truncated rows were dropped, because their next_obs is a reset and not a step.")
    if (limit := log.data.time_limit) and not log.returns.horizon:
        notes.append(
            f"The log's episodes are cut off after {limit:,} steps. For the episode reward under that limit, give "
            f"--horizon {limit} (in Python, horizon={limit})."
        )
    if rows := [
        row.diagnostics["effective_rows"]
        for row in estimates
        if row.status == "ok" and "effective_rows" in row.diagnostics
    ]:
        # The rule of three: an event this rare is absent from one log in twenty.
        notes.append(
            f"The log could have missed an event rarer than 1 in {max(min(rows) / 3, 1):,.0f} of a policy's steps, "
            "and no interval allows for what a kind of event that it never shows would cost."
        )
    trained_at: dict[float, list[str]] = {}
    for policy in policies:
        if policy.gamma is not None and not math.isclose(policy.gamma, log.gamma) and not log.returns.horizon:
            trained_at.setdefault(policy.gamma, []).append(policy.name)
    return notes + [
        f"{', '.join(names)}: trained at gamma {gamma:g}, and evaluated at {log.gamma:g}."
        for gamma, names in trained_at.items()
    ]
