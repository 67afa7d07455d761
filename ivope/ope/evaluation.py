"""Runs each estimator on each policy, and gathers the result."""

import dataclasses
import itertools
import math
import random
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from importlib import metadata
from typing import Any

import numpy as np
import threadpoolctl
import torch

from ivope import progress
from ivope.errors import InputError
from ivope.ope import diagnostics
from ivope.ope.estimators import Method, find
from ivope.ope.intervals import Uncertainty, Z, student
from ivope.ope.log import Log
from ivope.ope.policies import Policy
from ivope.ope.q_function import QFunction
from ivope.ope.result import Difference, Estimate, Result
from ivope.ope.returns import LogReturn, log_return
from ivope.ope.study import Finding, Study
from ivope.ope.transitions import Transitions

# Policies are fitted together, as many as keep their working arrays near this many numbers.
MOST_TOGETHER = 8
NUMBERS_TOGETHER = 5 * 10**7
# The networks are small, and more threads only add waiting.
MOST_THREADS = 8

Outcome = tuple[Finding, float]  # with its seconds


@contextmanager
def isolated(seed: int) -> Iterator[None]:
    """Seeds the global generators, which a user's policy may draw from, then restores them and the threads."""
    python_state, numpy_state, threads = random.getstate(), np.random.get_state(), torch.get_num_threads()  # noqa: NPY002
    gpus = range(torch.cuda.device_count()) if torch.cuda.is_initialized() else []
    # NumPy's idle threads would spin against torch's.
    numpy_pools = threadpoolctl.ThreadpoolController().select(internal_api="openblas")
    try:
        with torch.random.fork_rng(gpus), numpy_pools.limit(limits=1), torch.inference_mode(False), torch.enable_grad():
            random.seed(seed)
            np.random.seed(seed)  # noqa: NPY002
            for generator in (torch.default_generator, *(torch.cuda.default_generators[gpu] for gpu in gpus)):
                generator.manual_seed(seed)
            torch.set_num_threads(min(threads, MOST_THREADS))
            yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)  # noqa: NPY002
        torch.set_num_threads(threads)


def run(
    data: Transitions,
    policies: Sequence[Policy],
    methods: dict[str, Method],
    gamma: float,
    seed: int,
    device: torch.device,
) -> Result:
    log = Log.of(data, policies, gamma)
    together = int(np.clip(NUMBERS_TOGETHER // (len(log) * (log.n_actions or log.obs.shape[1])), 1, MOST_TOGETHER))
    estimates, leading, q_functions = [], {}, {}
    for start in range(0, len(policies), together):
        studies = [Study(log, policy, seed, device) for policy in policies[start : start + together]]
        outcomes = {name: _timed(name, method, studies) for name, method in methods.items()}
        for index, study in enumerate(studies):
            policy = study.policy.name
            findings = _compared({name: outcome[index][0] for name, outcome in outcomes.items()}, methods, log)
            leading[policy] = dataclasses.replace(next(iter(findings.values())), fit=None)
            for name, finding in findings.items():
                estimates.append(_estimate(policy, name, finding, outcomes[name][index][1], log))
                if finding.fit:
                    q_functions[policy, name] = QFunction(
                        finding.fit.function, log.layout, log.n_actions, log.action.shape[1:]
                    )

    own = log_return(data, log.gamma)
    settings = {
        "seed": seed,
        "device": str(device),
        "estimators": {name: dataclasses.asdict(method) for name, method in methods.items()},
        "policy_paths": {policy.name: policy.path for policy in policies if policy.path},
        "versions": {name: metadata.version(name) for name in ("numpy", "torch")},
    }
    summary, differences = _summary(log, own, policies), _differences(leading, own, log)
    return Result(log.gamma, estimates, differences, [summary], _notes(log, policies), settings, False, q_functions)


def _timed(name: str, method: Method, studies: Sequence[Study]) -> list[Outcome]:
    """A failure becomes a finding with no value, and costs only the policy that it concerns."""
    start = time.perf_counter()
    try:
        with progress.stage(f"{name}: {', '.join(study.policy.name for study in studies)}"):
            findings = find(method, studies)
            findings = [diagnostics.with_final_checks(*pair) for pair in zip(findings, studies, strict=True)]
    except InputError:
        raise
    except Exception as error:
        if len(studies) > 1:
            return [outcome for study in studies for outcome in _timed(name, method, [study])]
        findings = [
            Finding(math.nan, flags=[f"{name} failed: {type(error).__name__}: {error}. Try another estimator."])
        ]
    seconds = (time.perf_counter() - start) / len(studies)
    return [(finding, seconds) for finding in findings]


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
