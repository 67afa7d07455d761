"""The cell of the policy benchmarks: one estimator on one setting's logs, beside the true values."""

import dataclasses
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Self

from ivope.bench import gym_cases
from ivope.bench.case import Case
from ivope.bench.families import PARTS, load_family
from ivope.bench.grid.cell import Cell, Row
from ivope.bench.own import Own
from ivope.bench.regimes import ROWS, load_cases
from ivope.bench.robots.cases import load_robot
from ivope.bench.tasks.task import Task
from ivope.bench.tasks.wrapped import GymnasiumTask
from ivope.bench.truth import tabular_estimate
from ivope.errors import InputError, unknown
from ivope.ope.result import Result
from ivope.ope.returns import Return

_ESTIMATE = ("value", "raw_value", "low", "high", "status", "flags")
# Rough seconds for one policy on a log of full length. `model` is free beside `auto`.
_SECONDS = {"auto": 10.0, "model": 1.0, "deepiv": 10.0, "2sls": 1.0}


@dataclass(frozen=True)
class Setting:
    """One log, and what is estimated on it.

    Attributes:
        regime: `near` or `replay` on a bsuite task, `good` or `poor` coverage on a Gymnasium one, a family's part,
            `checkpoints` on a robot, or `own` for a user's policies.
        own: with that regime, the `Task` or Gymnasium's specification of it, the policies by name, and the behaviour.
    """

    task: str
    regime: str
    rows: int
    seed: int
    noise: float | None = None
    gamma: float | None = None
    horizon: int | None = None
    own: Own | None = None

    def __str__(self) -> str:
        given = {"noise": self.noise, "gamma": self.gamma, "horizon": self.horizon}
        details = "".join(f", {name} {value:g}" for name, value in given.items() if value is not None)
        return f"{self.task}, {self.regime}{details}, {self.rows:,} rows, seed {self.seed}"

    def cases(self) -> list[Case]:
        asked: dict[str, Any] = {"gamma": self.gamma, "horizon": self.horizon}
        if self.own:
            task, policies, behaviour, _ = self.own.open()
            task = task if isinstance(task, Task) else GymnasiumTask(task)
            return [gym_cases.own_case(task, policies, behaviour, self.rows, self.seed, Return.of(**asked), self.own)]
        if self.regime == "checkpoints":
            return [load_robot(self.task, self.rows, self.seed, Return.of(**asked))]
        if self.regime in PARTS:
            return [load_family(self.task, self.seed, self.rows)]
        if self.regime in gym_cases.COVERAGES:
            return [gym_cases.load_case(self.task, self.rows, self.seed, self.regime, population=True, **asked)]
        return load_cases(self.task, self.noise or 0.0, self.regime, self.rows, self.seed, **asked)


@dataclass(frozen=True)
class Choice:
    """A built-in estimator by its name and changed settings, which need no torch; or a user's `own`."""

    name: str
    settings: tuple[tuple[str, Any], ...] = ()
    own: Own | None = None

    def __str__(self) -> str:
        listed = ", ".join(f"{name}={value}" for name, value in self.settings)
        return f"{self.name}({listed})" if listed else self.name

    def method(self, kinds: Mapping[str, Any] | None = None) -> Any:
        """One of `kinds`, which are by default the estimators of a policy's value."""
        from ivope.ope.evaluators.names import METHODS

        if self.own:
            return self.own.open()
        kinds = kinds or METHODS
        if self.name not in kinds:
            raise unknown("estimator", self.name, kinds)
        known = [field.name for field in dataclasses.fields(kinds[self.name])]
        for name, _ in self.settings:
            if name not in known:
                raise InputError(f"{self.name} has no setting {name!r}; it has {', '.join(known) or 'none'}")
        return kinds[self.name](**dict(self.settings))


@dataclass(frozen=True)
class PolicyCell(Cell):
    """Its rows are those of the estimator run alone, so none is flagged for disagreeing with a companion."""

    sources: ClassVar[tuple[str, ...]] = (
        "iv/**/*.py",
        "ope/**/*.py",
        "io/policies/*.py",
        "nn/*.py",
        "numerics/*.py",
        "bench/grid/accuracy.py",
        "bench/tasks/*.py",
        "bench/agents/*.py",
        "bench/families/**/*.py",
        "bench/robots/*.py",
        "bench/*.py",
        "agents/*.toml",
        "agents/*/*.json",
        "agents/*/*.safetensors",
        "envs/*.toml",
    )

    setting: Setting
    estimator: Choice

    @property
    def label(self) -> str:
        return f"{self.setting}: {self.estimator}"

    @property
    def shares(self) -> Setting:
        return self.setting

    @property
    def cost(self) -> float:
        task, near = self.setting.task, self.setting.regime == "near"
        finite = task in ("catch", "FrozenLake-v1")
        policies = 2.7 if not near else 2 if task == "cartpole" else 1
        length = 0.4 + 0.6 * self.setting.rows / ROWS  # training steps do not shrink with the log
        return (0.3 if finite else _SECONDS.get(self.estimator.name, 5.0)) * policies * length

    def measure(self, device: str) -> list[Row]:
        return self.measure_together([self], device)[0]

    @classmethod
    def measure_together(cls, cells: Sequence[Self], device: str) -> list[list[Row]]:
        from ivope.numerics.isolation import isolated
        from ivope.ope.data.policies import Policy
        from ivope.ope.evaluate import run_each
        from ivope.ope.evaluators.names import methods_named
        from ivope.ope.returns import Return

        setting = cells[0].setting
        methods = {str(cell.estimator): next(iter(methods_named(cell.estimator.method()).values())) for cell in cells}
        rows: dict[str, list[Row]] = {name: [] for name in methods}
        with isolated(setting.seed):  # a user's behaviour may draw from NumPy's or torch's own generator
            cases = setting.cases()
        for case in cases:
            policies = [Policy(name, act) for name, act in case.policies.items()]
            with isolated(setting.seed):
                results = run_each(case.data, policies, methods, Return(case.gamma, case.horizon), setting.seed, device)
            known = {name: _known(setting, case, name) for name in case.policies}
            for name, result in results.items():
                rows[name] += _scored(setting, result, known)
        return list(rows.values())


def _known(setting: Setting, case: Case, policy: str) -> Row:
    """What a policy's estimates are compared with."""
    counted = setting.task == "catch" and not (case.horizon or setting.own)
    family = {"covered": case.covered[policy], "log_truth": case.log_value} if case.covered else {}
    return {
        "truth": case.truth[policy],
        "truth_error": case.truth_error[policy],
        # An interval allows for the draw of start states, so it is judged against the task's own start distribution.
        "population_truth": (case.population or case.truth)[policy],
        "tabular": tabular_estimate(case.data, case.policies[policy], case.gamma) if counted else None,
    } | family


def _scored(setting: Setting, result: Result, known: dict[str, Row]) -> list[Row]:
    rows = []
    for row in result.estimates:
        gains = {other: result.difference(row.policy, other) for other in known if other != row.policy}
        rows.append(
            {name: getattr(setting, name) for name in ("task", "regime", "rows", "seed", "noise")}
            | {"gamma": result.gamma, "horizon": result.horizon, "policy": row.policy, "estimator": row.estimator}
            | {name: getattr(row, name) for name in _ESTIMATE}
            | known[row.policy]
            | {
                "seconds": round(row.seconds, 4),
                "log_return": result.logs[0]["return"],
                "bound": result.logs[0]["bounds"][1],
                "winner": row.policy == result.winner,
                "beats_log": dataclasses.replace(result, estimates=[row]).beats_log,
                "gains": {
                    other: [gain.low, gain.high] for other, gain in gains.items() if gain and gain.low is not None
                },
            }
        )
    return rows
