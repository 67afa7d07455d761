"""The cell of the policy benchmarks: one estimator on one setting's logs, beside the true values."""

import dataclasses
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Self

from ivope.bench import gym_cases
from ivope.bench.case import Case
from ivope.bench.grid.cell import Cell, Row
from ivope.bench.gym_truth import true_values
from ivope.bench.regimes import ROWS, load_cases
from ivope.bench.truth import tabular_estimate
from ivope.errors import InputError, unknown
from ivope.ope.result import Result

_ESTIMATE = ("value", "raw_value", "low", "high", "status", "flags")
# Rough seconds for one policy on a log of full length. `model` is free beside `auto`.
_SECONDS = {"auto": 13.0, "model": 1.0, "deepiv": 10.0, "2sls": 1.0}


@dataclass(frozen=True)
class Setting:
    """One log. `regime` is `near` or `replay` on a bsuite task, and `good` or `poor` coverage on a Gymnasium one."""

    task: str
    regime: str
    rows: int
    seed: int
    noise: float | None = None

    def __str__(self) -> str:
        noise = "" if self.noise is None else f", noise {self.noise:g}"
        return f"{self.task}, {self.regime}{noise}, {self.rows:,} rows, seed {self.seed}"

    def cases(self) -> list[Case]:
        if self.noise is None:
            return [gym_cases.load_case(self.task, self.rows, self.seed, self.regime)]
        return load_cases(self.task, self.noise, self.regime, self.rows, self.seed)


@dataclass(frozen=True)
class Choice:
    """An estimator's name and the settings that differ from its defaults. Unlike the estimator, it needs no torch."""

    name: str
    settings: tuple[tuple[str, Any], ...] = ()

    def __str__(self) -> str:
        listed = ", ".join(f"{name}={value}" for name, value in self.settings)
        return f"{self.name}({listed})" if listed else self.name

    def method(self, kinds: Mapping[str, Any] | None = None) -> Any:
        """One of `kinds`, which are by default the estimators of a policy's value."""
        from ivope.ope.evaluators.names import METHODS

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
        "nn/*.py",
        "numerics/*.py",
        "bench/grid/accuracy.py",
        "bench/tasks/*.py",
        "bench/agents/*.py",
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
        from ivope.numerics.devices import device_named
        from ivope.numerics.isolation import isolated
        from ivope.ope.data.policies import Policy
        from ivope.ope.evaluation import run_each

        setting, place = cells[0].setting, device_named(device)
        methods = {str(cell.estimator): cell.estimator.method() for cell in cells}
        rows: dict[str, list[Row]] = {name: [] for name in methods}
        for case in setting.cases():
            policies = [Policy(name, act) for name, act in case.policies.items()]
            with isolated(setting.seed):
                results = run_each(case.data, policies, methods, case.gamma, setting.seed, place)
            known = _known(setting, case)
            for name, result in results.items():
                rows[name] += _scored(setting, result, known)
        return list(rows.values())


def _known(setting: Setting, case: Case) -> dict[str, Row]:
    """What each policy's estimates are compared with."""
    # An interval allows for the draw of start states, so it is judged against the task's own start distribution.
    population = case.truth if setting.noise is not None else true_values(gym_cases.TASKS[setting.task])[0]
    return {
        name: {
            "truth": case.truth[name],
            "population_truth": population[name],
            "tabular": tabular_estimate(case.data, policy) if setting.task == "catch" else None,
        }
        for name, policy in case.policies.items()
    }


def _scored(setting: Setting, result: Result, known: dict[str, Row]) -> list[Row]:
    rows = []
    for row in result.estimates:
        gains = {other: result.difference(row.policy, other) for other in known if other != row.policy}
        rows.append(
            dataclasses.asdict(setting)
            | {"policy": row.policy, "estimator": row.estimator}
            | {name: getattr(row, name) for name in _ESTIMATE}
            | known[row.policy]
            | {
                "seconds": round(row.seconds, 4),
                "log_return": result.logs[0]["return"],
                "bound": result.logs[0]["bounds"][1],
                "gains": {
                    other: [gain.low, gain.high] for other, gain in gains.items() if gain and gain.low is not None
                },
            }
        )
    return rows
