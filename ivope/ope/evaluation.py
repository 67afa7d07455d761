"""Gathers what the estimators found into a result."""

import dataclasses
import itertools
import math
from collections.abc import Sequence
from concurrent.futures import Executor
from importlib import metadata
from typing import Any

import numpy as np
import torch

from ivope.ope.data.log import Log
from ivope.ope.data.log_return import LogReturn, log_return
from ivope.ope.data.policies import Policy
from ivope.ope.data.transitions import Transitions
from ivope.ope.evaluators.names import Method
from ivope.ope.q_function import QFunction
from ivope.ope.result import Difference, Estimate, Result
from ivope.ope.returns import Return
from ivope.ope.running import Outcomes, outcomes_of
from ivope.ope.study import Finding
from ivope.ope.trust import flags as diagnostics
from ivope.ope.trust.intervals import Uncertainty, Z, student


def run(
    data: Transitions,
    policies: Sequence[Policy],
    methods: dict[str, Method],
    gamma: float,
    seed: int,
    device: torch.device,
    executor: Executor | None = None,
) -> Result:
    log = Log.of(data, policies, Return(gamma))
    outcomes = outcomes_of(log, policies, methods, seed, device, executor)
    return _gathered(log, log_return(data, log.returns), policies, methods, outcomes, seed, device)


def run_each(
    data: Transitions,
    policies: Sequence[Policy],
    methods: dict[str, Method],
    gamma: float,
    seed: int,
    device: torch.device,
) -> dict[str, Result]:
    """The result that each estimator would give alone, for the cost of running them together."""
    log = Log.of(data, policies, Return(gamma))
    outcomes, own = outcomes_of(log, policies, methods, seed, device), log_return(data, log.returns)
    return {name: _gathered(log, own, policies, {name: methods[name]}, outcomes, seed, device) for name in methods}


def _gathered(
    log: Log,
    own: LogReturn | None,
    policies: Sequence[Policy],
    methods: dict[str, Method],
    outcomes: Outcomes,
    seed: int,
    device: torch.device,
) -> Result:
    estimates, leading, q_functions = [], {}, {}
    for policy in (policy.name for policy in policies):
        findings = _compared({name: outcomes[policy, name][0] for name in methods}, methods, log)
        leading[policy] = next(iter(findings.values()))
        for name, finding in findings.items():
            estimates.append(_estimate(policy, name, finding, outcomes[policy, name][1], log))
            if finding.fit:
                function = finding.fit.function
                q_functions[policy, name] = QFunction(function, log.layout, log.n_actions, log.action.shape[1:])
    settings = {
        "seed": seed,
        "device": str(device),
        "estimators": {name: dataclasses.asdict(method) for name, method in methods.items()},
        "policy_paths": {policy.name: policy.path for policy in policies if policy.path},
        "versions": {name: metadata.version(name) for name in ("numpy", "torch")},
    }
    summary, differences = _summary(log, own, policies), _differences(leading, own, log)
    return Result(log.gamma, estimates, differences, [summary], _notes(log, policies), settings, False, q_functions)


def _compared(findings: dict[str, Finding], methods: dict[str, Method], log: Log) -> dict[str, Finding]:
    """Flags an estimator that lies far from the median of those that were run. `auto` makes its own comparison."""
    values = {name: finding.value for name, finding in findings.items() if math.isfinite(finding.value)}
    sound = [value for name, value in values.items() if not findings[name].flags]
    for name, value in values.items():
        gap = abs(value - np.median(sound)) / log.span if sound else 0.0
        if gap > diagnostics.DISAGREEMENT and methods[name].name != "auto":
            findings[name] = diagnostics.with_flag(
                findings[name], diagnostics.disagreement(values), log, 4 * float(gap)
            )
    return findings


def _ends(spread: Uncertainty | None, value: float, low: float, high: float) -> tuple[float | None, float | None]:
    if spread is None:
        return None, None
    bottom, top = spread.around(value)
    if not (math.isfinite(bottom) and math.isfinite(top)):
        return low, high
    # Rounding must not push an exact answer out of an interval of no width.
    slack = 1e-7 * abs(value)
    return float(np.clip(bottom - slack, low, high)), float(np.clip(top + slack, low, high))


def _estimate(policy: str, estimator: str, finding: Finding, seconds: float, log: Log) -> Estimate:
    if not math.isfinite(finding.value):
        flags = finding.flags or [f"{estimator} diverged and gave no number. Try another estimator."]
        return Estimate(policy, estimator, None, seconds=seconds, status="failed", flags=flags)
    value, spread = float(np.clip(finding.value, *log.bounds)), finding.uncertainty
    least, most = log.bounds if spread and spread.open_ended else log.likely_bounds
    low, high = _ends(spread, value, min(least, value), max(most, value))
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
        interval=None if spread is None else "total" if spread.total else "sampling",
        chosen=finding.chosen,
        why=finding.why,
        diagnostics=finding.diagnostics,
        curve=[loss for loss in finding.fit.losses if math.isfinite(loss)] if finding.fit else [],
    )


def _differences(findings: dict[str, Finding], own: LogReturn | None, log: Log) -> list[Difference]:
    low, high = log.bounds
    known = {
        name: float(np.clip(found.value, low, high)) for name, found in findings.items() if math.isfinite(found.value)
    }
    differences = []
    for name, other in itertools.combinations(known, 2):
        first, second, gap = findings[name].uncertainty, findings[other].uncertainty, known[name] - known[other]
        spread = first.minus(second) if first and second else None
        differences.append(Difference(name, other, gap, *_ends(spread, gap, low - high, high - low)))
    for name in known if own else ():
        assert own is not None
        mine, gap = findings[name].uncertainty, known[name] - own.value
        spread = mine.minus_log(own, log) if mine else None
        differences.append(Difference(name, None, gap, *_ends(spread, gap, low - high, high - low)))
    return differences


def _summary(log: Log, own: LogReturn | None, policies: Sequence[Policy]) -> dict[str, Any]:
    value = low = high = None
    if own:
        margin = Z * student(own.episodes) * own.standard_error
        value, (low, high) = own.value, np.clip([own.value - margin, own.value + margin], *log.bounds).tolist()
    return {
        "policies": [policy.name for policy in policies],
        "rows": len(log),
        "start_states": len(log.start_obs),
        "return": value,
        "low": low,
        "high": high,
        "bounds": list(log.bounds),
    }


def _notes(log: Log, policies: Sequence[Policy]) -> list[str]:
    notes = list(log.data.notes)
    if log.dropped:
        notes.append(f"{log.dropped:,} truncated rows were dropped, because their next_obs is a reset and not a step.")
    trained_at: dict[float, list[str]] = {}
    for policy in policies:
        if policy.gamma is not None and not math.isclose(policy.gamma, log.gamma):
            trained_at.setdefault(policy.gamma, []).append(policy.name)
    return notes + [
        f"{', '.join(names)}: trained at gamma {gamma:g}, and evaluated at {log.gamma:g}."
        for gamma, names in trained_at.items()
    ]
