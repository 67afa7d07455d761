"""Cases on Gymnasium tasks: the benchmark's five with their written policies, and any task with a user's own."""

import zlib
from collections.abc import Mapping

import numpy as np

from ivope import progress
from ivope.bench.agents.written import TASKS, Proposals
from ivope.bench.cache import SIMULATORS
from ivope.bench.case import Case
from ivope.bench.tasks.rollouts import record
from ivope.bench.tasks.task import Task
from ivope.bench.tasks.values import Truth, cached_values, true_values
from ivope.errors import InputError, unknown
from ivope.files import source_digest
from ivope.ope.data.policies import Act, Policy
from ivope.ope.data.transitions import Transitions
from ivope.ope.returns import Return

__all__ = ["COVERAGES", "TASKS", "load_case", "own_case"]

COVERAGES = ("good", "poor")
WAVE = 250  # episodes recorded side by side
OWN_ERROR_SHARE = 0.005  # of the spread of true values


def load_case(
    task: str,
    rows: int,
    seed: int,
    coverage: str = "good",
    *,
    gamma: float | None = None,
    horizon: int | None = None,
    population: bool = False,
) -> Case:
    """A fresh log of `rows` rows, with the task's policies and their values for `gamma` and `horizon`.

    `population` adds their values from the task's start distribution.
    """
    if task not in TASKS:
        raise unknown("task", task, TASKS)
    chosen = TASKS[task]
    data, starts = coverage_log(chosen, rows, seed, coverage)
    returns = _limited(Return.of(gamma, horizon), data)
    truths = _truths(chosen, returns, starts if chosen.wide_starts else None)
    values = {name: truth.value for name, truth in _truths(chosen, returns).items()} if population else {}
    return Case.of(f"{task} {coverage}", data, chosen.policies, truths, returns, population=values)


def _limited(returns: Return, data: Transitions) -> Return:
    """Undiscounted episodes are followed as far as an estimator follows them."""
    return returns.on(data.terminated, int(data.runs.lengths.max()))


def coverage_log(chosen: Proposals, rows: int, seed: int, coverage: str) -> tuple[Transitions, np.ndarray]:
    """A log under the task's usual time limit, and the state at the start of each episode.

    With "good" coverage, noisy forms of all the policies take turns by episode, as in a replay buffer.
    With "poor" coverage one policy acts, with little noise, so that others leave the log's support.
    """
    if coverage not in COVERAGES:
        raise unknown("coverage", coverage, COVERAGES)
    if rows < 1 or seed < 0:
        raise InputError(f"rows is {rows} and seed is {seed}; give at least 1 row, and a seed of 0 or more")
    if coverage == "good":
        behaviours = [chosen.noisy(name, 0.3 if chosen.task.n_actions else 0.4) for name in chosen.policies]
    else:
        behaviours = [chosen.noisy(chosen.narrow, 0.05)]
    return record(chosen.task, behaviours, rows, np.random.default_rng(seed), WAVE)


def _truths(chosen: Proposals, returns: Return, starts: np.ndarray | None = None) -> dict[str, Truth]:
    task, policies, rng = chosen.task, [Policy(*named) for named in chosen.policies.items()], np.random.default_rng(0)
    key = returns, starts is None or zlib.crc32(starts.tobytes()), source_digest(SIMULATORS)
    return cached_values(task.name, key, lambda: true_values(task, policies, returns, rng, starts=starts))


def own_case(
    task: Task, policies: Mapping[str, Act], behaviour: Act, rows: int, seed: int, returns: Return, key: object
) -> Case:
    """A log by `behaviour`, and the policies' values from the task's start distribution.

    The text of `key` must change with the task and the policies.
    """
    with progress.stage(f"recording {rows:,} rows of {task.name}"):
        wave = min(task.batch, WAVE)
        data, _ = record(task, [Policy("behaviour", behaviour)], rows, np.random.default_rng(seed), wave)
    returns = _limited(returns, data)

    def find() -> dict[str, Truth]:
        # A stream of its own, so that no episode of a log is also one of the truth.
        named, rng = [Policy(*each) for each in policies.items()], np.random.default_rng([0, 1])
        return true_values(task, named, returns, rng, share=OWN_ERROR_SHARE, batches=(2, 500), steps=task.budget)

    truths = cached_values(task.name, (key, returns, source_digest(SIMULATORS)), find)
    return Case.of(task.name, data, policies, truths, returns)
