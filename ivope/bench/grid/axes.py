"""What a benchmark is asked to cover, from keywords or a TOML file."""

import dataclasses
import numbers
import tomllib
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ivope.bench.grid.accuracy import Choice
from ivope.bench.own import Own
from ivope.bench.regimes import MAX_ROWS
from ivope.errors import InputError, unknown
from ivope.files import PathLike
from ivope.importing import import_object, is_function_spec
from ivope.ope.data.policies import Act
from ivope.ope.evaluators.names import HOMES, METHODS, methods_named
from ivope.ope.returns import Return

MAX_SEED = 2**32 - 1


@dataclass(frozen=True)
class Grid:
    """Suites, and the axes that depart from theirs. An empty axis is left to the suite."""

    suites: tuple[str, ...] = ()
    tasks: tuple[str, ...] = ()
    noises: tuple[float, ...] = ()
    regimes: tuple[str, ...] = ()
    estimators: tuple[Choice, ...] = ()
    seeds: tuple[int, ...] = ()
    rows: tuple[int, ...] = ()
    first_seed: int = 0
    images: str | None = None
    gamma: float | None = None
    horizon: int | None = None
    policies: dict[str, Act] | None = None
    behaviour: Act | None = None

    @classmethod
    def of(cls, asked: Mapping[str, Any]) -> "Grid":
        """Checks each value. An axis is one value or several."""
        checks: dict[str, Callable[[Any], Any]] = {
            "suites": str,
            "tasks": str,
            "noises": _noise,
            "regimes": str,
            "estimators": _choice,
            "seeds": lambda seed: _whole("a seed", seed, 0, MAX_SEED),
            "rows": lambda rows: _whole("rows", rows, 1, MAX_ROWS),
        }
        singles: dict[str, Callable[[Any], Any]] = {
            "first_seed": lambda seed: _whole("the first seed", seed, 0, MAX_SEED - 100),
            "images": str,
            "gamma": lambda gamma: Return.of(gamma).gamma,
            "horizon": lambda horizon: Return.of(horizon=horizon).horizon,
            "policies": _policies,
            "behaviour": lambda behaviour: _policies({"behaviour": behaviour})["behaviour"],
        }
        axes: dict[str, Any] = {}
        for name, given in asked.items():
            if name not in checks | singles:
                raise unknown("grid key", name, checks | singles)
            if name in checks:
                several = isinstance(given, Iterable) and not isinstance(given, str | Mapping)
                axes[name] = tuple(dict.fromkeys(map(checks[name], given if several else [given])))
            elif given is not None:
                axes[name] = singles[name](given)
        axes["estimators"] = _numbered(axes.get("estimators", ()))
        grid = cls(**axes)
        if len({grid.policies is None, grid.behaviour is None}) > 1 or (grid.policies and not grid.tasks):
            raise InputError(
                "your own policies need all three of tasks, policies and behaviour (--task, --policy and --behaviour); "
                "the behaviour is the policy that records the log"
            )
        if grid.seeds and grid.first_seed:
            raise InputError("both seeds and a first seed were given; list the seeds, or give only the first")
        if grid == cls():
            raise InputError("nothing to measure; name a suite such as quick, a TOML file, or an axis such as the task")
        return dataclasses.replace(grid, suites=grid.suites or ("grid",))

    def seeds_or(self, count: int) -> tuple[int, ...]:
        """The seeds that were asked for, or else `count` of them from the first."""
        return self.seeds or tuple(range(self.first_seed, self.first_seed + count))

    def to_dict(self) -> dict[str, Any]:
        """What was asked. A user's estimators and policies appear by name."""
        given = vars(self) | {
            "first_seed": self.first_seed or None,
            "policies": tuple(self.policies or ()),
            "behaviour": None,
        }
        asked = {
            name: list(axis) if isinstance(axis, tuple) else axis
            for name, axis in given.items()
            if axis not in (None, ())
        }
        if self.estimators:
            asked["estimators"] = [
                {"name": each.name, **dict(each.settings)} if each.settings else each.name for each in self.estimators
            ]
        return asked


def read_toml(path: PathLike) -> dict[str, Any]:
    try:
        return tomllib.loads(Path(path).read_text(encoding="utf-8-sig"))
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}; give the path of a TOML file") from None
    except ValueError as error:
        raise InputError(f"{path} is not valid TOML: {error}") from None


def _whole(name: str, value: Any, least: int, most: int) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or not least <= int(value) <= most:
        raise InputError(f"{name} must be a whole number from {least} to {most:,}; got {value!r}")
    return int(value)


def _noise(value: Any) -> float:
    if isinstance(value, bool) or not isinstance(value, numbers.Real) or not 0 <= float(value) <= 1:
        raise InputError(f"a noise must be a probability from 0 to 1; got {value!r}")
    # 3 * 0.1 should find the agents shipped for 0.3, and -0.0 those for 0.
    return abs(round(float(value), 10))


def _policies(given: Any) -> dict[str, Act]:
    from ivope.io.policies import named_policies

    return {policy.name: policy.act for policy in named_policies(given)}


def _numbered(choices: tuple[Choice, ...]) -> tuple[Choice, ...]:
    """A second estimator under one label is `name#2`."""
    labels = [str(choice) for choice in choices]
    counts = [labels[: at + 1].count(label) for at, label in enumerate(labels)]
    return tuple(
        dataclasses.replace(choice, name=f"{choice.name}#{count}") if count > 1 else choice
        for choice, count in zip(choices, counts, strict=True)
    )


def _choice(asked: Any) -> Choice:
    """From a name, a table with a name and settings, or an estimator as `evaluate` takes it."""
    if not isinstance(asked, str | Mapping) or is_function_spec(asked):
        return _object_choice(asked)
    settings = dict(asked) if isinstance(asked, Mapping) else {"name": asked}
    name = settings.pop("name", None)
    if not isinstance(name, str):
        raise InputError(f'an estimator is a name, or a table such as {{name = "dfiv", steps = 4000}}; got {asked!r}')
    choice = Choice(name, tuple(sorted(settings.items())))
    if settings or name not in HOMES:
        choice.method(_built_in())  # refuses what is wrong, but loads torch
    return choice


def _object_choice(asked: Any) -> Choice:
    """Only a built-in class itself is known by its name. Anything else is kept whole, under a name of its own."""
    asked = import_object(asked) if isinstance(asked, str) else asked
    asked, built_in = asked() if isinstance(asked, type) else asked, _built_in()
    if not isinstance(asked, tuple(built_in.values())):
        methods_named(asked)  # refuses what is no estimator
    name = getattr(asked, "name", None) or getattr(asked, "__name__", None) or type(asked).__name__
    if built_in.get(name) is type(asked):
        changed = {key: value for key, value in vars(asked).items() if value != getattr(type(asked)(), key, None)}
        return _choice({"name": name, **changed})
    if name in built_in:
        name = getattr(asked, "__name__", type(asked).__name__)
    return Choice(f"own {name}" if name in built_in else name, own=Own(asked))


def _built_in() -> dict[str, Any]:
    from ivope.regression.regress import METHODS as REGRESSIONS

    return {**REGRESSIONS, **METHODS}
