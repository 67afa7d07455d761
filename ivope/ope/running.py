"""Runs each estimator on each policy, here or on an executor's workers, with the same findings either way."""

import dataclasses
import math
import time
from collections.abc import Mapping, Sequence
from concurrent.futures import Executor, as_completed
from typing import Any, NamedTuple

import numpy as np
import torch

from ivope import executors, progress, shipping
from ivope.errors import InputError
from ivope.iv import Fit
from ivope.numerics.background import background
from ivope.numerics.devices import OUT_OF_MEMORY, on_device
from ivope.numerics.isolation import isolated, seed_globals
from ivope.ope.data.actions import Labels
from ivope.ope.data.log import Log
from ivope.ope.data.policies import Policy, PolicyFailed
from ivope.ope.data.transitions import Transitions
from ivope.ope.returns import Return
from ivope.ope.shared import PreparedLog, Shared
from ivope.ope.study import Evaluator, Finding, Question, Study
from ivope.ope.trust.check import completed

# Policies are fitted together, as many as keep their working arrays near this many numbers.
MOST_TOGETHER = 8
NUMBERS_TOGETHER = 5 * 10**7
NUMBERS_PER_ROW = 16  # roughly what a policy's problem holds


class Answer(NamedTuple):
    finding: Finding
    seconds: float
    device: str


Answers = dict[tuple[str, str, Question], Answer]  # by policy, estimator and question


def answers_of(
    prepared: PreparedLog,
    log: Log,
    policies: Sequence[Policy],
    methods: Mapping[str, Evaluator],
    seed: int,
    device: str,
    executor: Executor | None = None,
) -> Answers:
    # Batches never depend on the executor, since a policy's companions change how its sums are rounded.
    together = int(np.clip(NUMBERS_TOGETHER // (len(log) * (log.n_actions or log.obs.shape[1])), 1, MOST_TOGETHER))
    if executor is not None:
        batches = [policies[start : start + together] for start in range(0, len(policies), together)]
        return _spread(executor, log, batches, methods, seed, device)
    return on_device(
        device,
        NUMBERS_PER_ROW * len(log) * len(policies),
        lambda place: _here(prepared.shared(log, seed, place), policies, methods, together),
        lambda answers: not all(math.isfinite(answer.finding.value) for answer in answers.values()),
    )


def _here(shared: Shared, policies: Sequence[Policy], methods: Mapping[str, Evaluator], together: int) -> Answers:
    studies: list[Study] = []
    for policy in reversed(policies):
        studies.insert(0, Study(shared, policy, following=studies[0] if studies else None))
    with background():
        found = [_batch(studies[start : start + together], methods) for start in range(0, len(studies), together)]
    return {key: answer for answers in found for key, answer in answers.items()}


def _batch(studies: Sequence[Study], methods: Mapping[str, Evaluator]) -> Answers:
    answers: Answers = {}
    try:
        for name, method in methods.items():
            for question in Question.all_of(studies[0].whole.log):
                found = _timed(name, method, [study.about(question) for study in studies])
                answers |= {(own.policy.name, name, question): one for own, one in zip(studies, found, strict=True)}
    finally:
        for study in studies:
            study.kept.clear()  # it is large, and may refer to its study
    return answers


def _timed(name: str, method: Evaluator, studies: Sequence[Study]) -> list[Answer]:
    """A failure becomes a finding with no value, and costs only the policy that it concerns."""
    start = time.perf_counter()
    try:
        with progress.stage(f"{name}: {', '.join(study.policy.name for study in studies)}"):
            seed_globals(studies[0].seed ^ 1)
            found = list(method.find(studies))
            if len(found) != len(studies):
                raise InputError(f"estimator {name!r} gave {len(found)} answers for {len(studies)} policies")
            findings = [completed(name, *pair) for pair in zip(found, studies, strict=True)]
    except InputError:
        raise
    except Exception as error:
        if len(studies) > 1:
            return [answer for study in studies for answer in _timed(name, method, [study])]
        cause = f"{name} failed: {type(error).__name__}: {error}. Try another estimator"
        cause = f"{name} failed: {OUT_OF_MEMORY}" if isinstance(error, torch.OutOfMemoryError) else cause
        findings = [Finding(math.nan, flags=[f"{error if isinstance(error, PolicyFailed) else cause}."])]
    seconds = (time.perf_counter() - start) / len(studies)
    return [Answer(finding, seconds, str(studies[0].device)) for finding in findings]


def _spread(
    executor: Executor,
    log: Log,
    batches: Sequence[Sequence[Policy]],
    methods: Mapping[str, Evaluator],
    seed: int,
    device: str,
) -> Answers:
    """A task for each batch and estimator. `model` is a part of `auto`, so those two stay together."""
    groups: dict[str, dict[str, Evaluator]] = {}
    for name, method in methods.items():
        groups.setdefault("auto" if method.name in ("auto", "model") else name, {})[name] = method
    parcels = [[shipping.Parcel(policy, f"policy {policy.name!r}") for policy in batch] for batch in batches]
    asked = [shipping.Parcel(group, f"estimator {name!r}") for name, group in groups.items()]
    answers: Answers = {}
    content = log.data, log.returns, log.labels
    with shipping.shared(executor, content) as (name, source):
        settings = torch.get_num_threads(), seed, device, torch.cuda.device_count() > 0
        tasks = [executor.submit(_task, name, source, batch, group, *settings) for batch in parcels for group in asked]
        try:
            with progress.stage(f"{', '.join(methods)}: {len(tasks)} for the workers to run", len(tasks)) as advance:
                for task in as_completed(tasks):
                    answers |= task.result().open()
                    advance(1)
        finally:
            for task in tasks:
                task.cancel()
    return answers


def _task(
    name: str,
    source: Any,
    policies: Sequence[shipping.Parcel],
    methods: shipping.Parcel,
    threads: int,
    seed: int,
    device: str,
    caller_has_gpu: bool,
) -> shipping.Parcel:
    with executors.alone(threads):
        prepared, log = shipping.received(name, source, lambda content: _rebuilt(*content))
        with isolated(seed):
            answers = answers_of(prepared, log, [policy.open() for policy in policies], methods.open(), seed, device)
        if not caller_has_gpu:
            answers = {key: _without_q(own) if own.device != "cpu" else own for key, own in answers.items()}
        return shipping.Parcel(answers, "a fit")


def _rebuilt(data: Transitions, returns: Return, labels: Labels | None) -> tuple[PreparedLog, Log]:
    """The caller's log. It counted the actions from all the policies, and a worker sees only some."""
    log = Log.of(data, [], returns)
    return PreparedLog(data), dataclasses.replace(log, labels=labels, n_actions=len(labels.names) if labels else None)


def _without_q(answer: Answer) -> Answer:
    fit = answer.finding.fit and Fit(_left_on_the_worker, answer.finding.fit.losses)
    return answer._replace(finding=dataclasses.replace(answer.finding, fit=fit))


def _left_on_the_worker(points: np.ndarray) -> np.ndarray:
    raise InputError("this Q was fitted on a worker's GPU, and there is none here; evaluate with device cpu to get it")
