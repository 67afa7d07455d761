"""Runs each estimator on each policy, here or on an executor's workers, with the same findings either way."""

import copy
import dataclasses
import gc
import math
import time
from collections.abc import Sequence
from concurrent.futures import Executor, as_completed
from typing import Any

import numpy as np
import torch

from ivope import executors, progress, shipping
from ivope.errors import InputError
from ivope.numerics.devices import OUT_OF_MEMORY
from ivope.numerics.isolation import isolated, seed_globals
from ivope.ope.data.log import Log
from ivope.ope.data.policies import Policy
from ivope.ope.data.transitions import Transitions
from ivope.ope.evaluators.names import Method, find
from ivope.ope.returns import Return
from ivope.ope.study import Finding, Study
from ivope.ope.trust import flags as diagnostics

# Policies are fitted together, as many as keep their working arrays near this many numbers.
MOST_TOGETHER = 8
NUMBERS_TOGETHER = 5 * 10**7

Outcome = tuple[Finding, float]  # with its seconds
Outcomes = dict[tuple[str, str], Outcome]  # by policy and estimator


def outcomes_of(
    log: Log,
    policies: Sequence[Policy],
    methods: dict[str, Method],
    seed: int,
    device: torch.device,
    executor: Executor | None = None,
) -> Outcomes:
    # Batches never depend on the executor, since a policy's companions change how its sums are rounded.
    together = int(np.clip(NUMBERS_TOGETHER // (len(log) * (log.n_actions or log.obs.shape[1])), 1, MOST_TOGETHER))
    batches = [policies[start : start + together] for start in range(0, len(policies), together)]
    if executor is not None:
        return _spread(executor, log, batches, methods, seed, device)
    outcomes = _batch(log, batches[0], methods, seed, device)
    for batch in batches[1:]:
        gc.collect()  # a problem and what is derived from it refer to each other, and are large
        outcomes |= _batch(log, batch, methods, seed, device)
    return outcomes


def _batch(
    log: Log, policies: Sequence[Policy], methods: dict[str, Method], seed: int, device: torch.device
) -> Outcomes:
    studies = [Study(log, policy, seed, device) for policy in policies]
    return {
        (study.policy.name, name): outcome
        for name, method in methods.items()
        for study, outcome in zip(studies, _timed(name, method, studies), strict=True)
    }


def _timed(name: str, method: Method, studies: Sequence[Study]) -> list[Outcome]:
    """A failure becomes a finding with no value, and costs only the policy that it concerns."""
    start = time.perf_counter()
    try:
        with progress.stage(f"{name}: {', '.join(study.policy.name for study in studies)}"):
            # What a policy draws from the global generators must not depend on which estimators ran before.
            for study in studies:
                seed_globals(study.seed)
                _ = study.problem
            seed_globals(studies[0].seed ^ 1)
            findings = find(method, studies)
            findings = [diagnostics.with_final_checks(*pair) for pair in zip(findings, studies, strict=True)]
    except InputError:
        raise
    except Exception as error:
        if len(studies) > 1:
            return [outcome for study in studies for outcome in _timed(name, method, [study])]
        cause = f"{type(error).__name__}: {error}. Try another estimator"
        cause = OUT_OF_MEMORY if isinstance(error, torch.OutOfMemoryError) else cause
        findings = [Finding(math.nan, flags=[f"{name} failed: {cause}."])]
    seconds = (time.perf_counter() - start) / len(studies)
    return [(_lightened(finding), seconds) for finding in findings]


def _lightened(finding: Finding) -> Finding:
    """Without the arrays that are as long as the log, and have done their work."""
    return dataclasses.replace(
        finding, fit=finding.fit and dataclasses.replace(finding.fit, adjoint=None, own_residual=None)
    )


def _spread(
    executor: Executor,
    log: Log,
    batches: Sequence[Sequence[Policy]],
    methods: dict[str, Method],
    seed: int,
    device: torch.device,
) -> Outcomes:
    """A task for each batch and estimator. `model` is a part of `auto`, so those two stay together."""
    groups: dict[str, dict[str, Method]] = {}
    for name, method in methods.items():
        groups.setdefault("auto" if method.name in ("auto", "model") else name, {})[name] = method
    parcels = [[shipping.Parcel(policy, f"policy {policy.name!r}") for policy in batch] for batch in batches]
    asked = [shipping.Parcel(group, f"estimator {name!r}") for name, group in groups.items()]
    outcomes: Outcomes = {}
    with shipping.shared(executor, (log.data, log.gamma, log.n_actions)) as (name, source):
        settings = seed, device, torch.get_num_threads()
        tasks = [executor.submit(_task, name, source, batch, group, *settings) for batch in parcels for group in asked]
        try:
            with progress.stage(f"{', '.join(methods)}: {len(tasks)} for the workers to run", len(tasks)) as advance:
                for task in as_completed(tasks):
                    outcomes |= task.result().open()
                    advance(1)
        finally:
            for task in tasks:
                task.cancel()
    return outcomes


def _task(
    name: str,
    source: Any,
    policies: Sequence[shipping.Parcel],
    methods: shipping.Parcel,
    seed: int,
    device: torch.device,
    threads: int,
) -> shipping.Parcel:
    with executors.alone(threads), isolated(seed):
        log = shipping.received(name, source, lambda content: _rebuilt(*content))
        outcomes = _batch(log, [policy.open() for policy in policies], methods.open(), seed, device)
        return shipping.Parcel(outcomes, "a fit")


def _rebuilt(data: Transitions, gamma: float, n_actions: int | None) -> Log:
    """The caller's log. It counted the actions from all the policies, and a worker sees only some."""
    counted = copy.copy(data)
    counted.n_actions, counted.n_actions_declared = n_actions, True
    return dataclasses.replace(Log.of(counted, [], Return(gamma)), data=data)
