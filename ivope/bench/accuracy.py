"""The measurements behind the docs' tables. Each log's rows are cached, so a run resumes where it stopped."""

import dataclasses
import hashlib
import json
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

import ivope
from ivope import progress
from ivope.bench import gym_cases
from ivope.bench.cache import cached
from ivope.bench.case import Case
from ivope.bench.gym_truth import true_values
from ivope.bench.regimes import ROWS, load_cases
from ivope.bench.scoring import FIVE, evaluate_cases
from ivope.bench.tasks import TASKS
from ivope.bench.truth import tabular_estimate
from ivope.errors import unknown

OTHERS = ["model", "deepiv", "agmm", "2sls"]
Row = dict[str, Any]


@dataclass(frozen=True)
class Setting:
    """One log. `regime` is `near` or `replay` on a bsuite task, and `good` or `poor` coverage on a Gymnasium one."""

    task: str
    regime: str
    rows: int
    seed: int
    noise: float | None = None

    def cases(self) -> list[Case]:
        if self.noise is None:
            return [gym_cases.load_case(self.task, self.rows, self.seed, self.regime)]
        return load_cases(self.task, self.noise, self.regime, self.rows, self.seed)


Job = tuple[Setting, list[str]]


def _near(seed: int) -> Iterator[Job]:
    for task in TASKS:
        for noise in (0.0, 0.3, 0.5):
            for offset in range(3):
                yield Setting(task, "near", ROWS, seed + offset, noise), ["auto", "model", *FIVE]


def _replay(seed: int) -> Iterator[Job]:
    for task in TASKS:
        yield Setting(task, "replay", ROWS, seed, 0.3), ["auto", *FIVE, *OTHERS]


def _gym(seed: int) -> Iterator[Job]:
    for task in gym_cases.TASKS:
        yield Setting(task, "good", 100_000, seed), ["auto", "model", "fqe", "kiv", "2sls"]


def _calibration(seed: int) -> Iterator[Job]:
    for setting, _ in (*_near(seed), *_replay(seed), *_gym(seed)):
        yield setting, ["auto"]
    for rows, seeds in ((2000, 2), (20_000, 1)):
        for own in range(seed, seed + seeds):
            yield from ((Setting(task, "good", rows, own), ["auto"]) for task in gym_cases.TASKS)
            for task in TASKS:
                yield Setting(task, "replay", rows, own, 0.3), ["auto"]
                yield from ((Setting(task, "near", rows, own, noise), ["auto"]) for noise in (0.0, 0.3, 0.5))
    yield from ((Setting(task, "poor", 20_000, seed), ["auto"]) for task in gym_cases.TASKS)
    yield from ((Setting(task, "good", 200_000, seed), ["auto"]) for task in ("CartPole-v1", "FrozenLake-v1"))


SUITES: dict[str, Callable[[int], Iterator[Job]]] = {
    "near": _near,
    "replay": _replay,
    "gym": _gym,
    "calibration": _calibration,
}


def jobs_of(suite: str, seed: int, tasks: Sequence[str] = (), estimators: Sequence[str] = ()) -> list[Job]:
    if suite not in SUITES:
        raise unknown("suite", suite, SUITES)
    jobs = list(SUITES[suite](seed))
    known = list(dict.fromkeys(setting.task for setting, _ in jobs))
    for task in tasks:
        if task not in known:
            raise unknown("task", task, known)
    return [(setting, list(estimators or names)) for setting, names in jobs if setting.task in (tasks or known)]


def measure(jobs: Sequence[Job], device: str) -> list[Row]:
    """A row for each log, policy and estimator."""
    rows = []
    for setting, estimators in jobs:
        # `model` is part of `auto`, and the rest share their preparation.
        for group in (
            [e for e in estimators if e in ("auto", "model")],
            [e for e in estimators if e not in ("auto", "model")],
        ):
            if group:
                rows += [row for row in _rows(setting, group, device) if row["estimator"] in group]
    return rows


def _rows(setting: Setting, estimators: list[str], device: str) -> list[Row]:
    estimators = ["auto", "model"] if estimators == ["auto"] else estimators

    def make(path: Path) -> None:
        with progress.stage(f"{setting.task}, {setting.regime}, {setting.rows:,} rows, seed {setting.seed}"):
            path.write_text(
                json.dumps([row for case in setting.cases() for row in _scored(setting, case, estimators, device)])
            )

    key = hashlib.sha256(repr((setting, estimators, device, _code_version())).encode()).hexdigest()[:20]
    return json.loads(cached(f"benchmark/{key}.json", make).read_text())


def _scored(setting: Setting, case: Case, estimators: list[str], device: str) -> list[Row]:
    result = evaluate_cases([case], estimator=estimators, seed=setting.seed, device=device)
    # An interval allows for the draw of start states, so it is judged against the task's own start distribution.
    population = case.truth if setting.noise is not None else true_values(gym_cases.TASKS[setting.task])[0]
    rows = []
    for row in result.to_dict()["estimates"]:
        policy = row["policy"]
        tabular = tabular_estimate(case.data, case.policies[policy]) if setting.task == "catch" else None
        gains = {other: result.difference(policy, other) for other in case.policies if other != policy}
        rows.append(
            dataclasses.asdict(setting)
            | row
            | {
                "population_truth": population[policy],
                "tabular": tabular,
                "log_return": result.logs[0]["return"],
                "bound": result.logs[0]["bounds"][1],
                "gains": {other: [gain.low, gain.high] for other, gain in gains.items() if gain},
            }
        )
    return rows


@cache
def _code_version() -> str:
    """Changes whenever an estimator's code does."""
    package = Path(ivope.__file__).parent
    sources = sorted(path for folder in ("iv", "ope") for path in (package / folder).glob("*.py"))
    return hashlib.sha256(b"".join(path.read_bytes() for path in sources)).hexdigest()
