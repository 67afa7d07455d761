"""What a benchmark is asked to cover, from keywords or a TOML file."""

import dataclasses
import numbers
import tomllib
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ivope.bench.grid.accuracy import Choice
from ivope.bench.regimes import MAX_ROWS
from ivope.bench.scoring import FIVE
from ivope.errors import InputError, unknown
from ivope.files import PathLike

OTHERS = ["model", "deepiv", "agmm", "2sls"]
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
        axes: dict[str, Any] = {}
        for name, given in asked.items():
            if name == "first_seed":
                axes[name] = _whole("the first seed", given, 0, MAX_SEED - 100)
            elif name == "images":
                axes[name] = str(given)
            elif name in checks:
                several = isinstance(given, Iterable) and not isinstance(given, str | Mapping)
                axes[name] = tuple(dict.fromkeys(map(checks[name], given if several else [given])))
            else:
                raise unknown("grid key", name, [*checks, "first_seed", "images"])
        grid = cls(**axes)
        if grid.seeds and grid.first_seed:
            raise InputError("both seeds and a first seed were given; list the seeds, or give only the first")
        if grid == cls():
            raise InputError("nothing to measure; name a suite such as quick, a TOML file, or an axis such as the task")
        return dataclasses.replace(grid, suites=grid.suites or ("grid",))

    def seeds_or(self, count: int) -> tuple[int, ...]:
        """The seeds that were asked for, or else `count` of them from the first."""
        return self.seeds or tuple(range(self.first_seed, self.first_seed + count))

    def to_dict(self) -> dict[str, Any]:
        """What was asked, in the form that `of` reads."""
        asked = {name: list(axis) if isinstance(axis, tuple) else axis for name, axis in vars(self).items() if axis}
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


def _choice(asked: Any) -> Choice:
    """From a name, a table with a name and settings, or a configured estimator."""
    if dataclasses.is_dataclass(asked) and not isinstance(asked, type):
        defaults = {field.name: field.default for field in dataclasses.fields(asked)}
        changed = {name: value for name, value in dataclasses.asdict(asked).items() if value != defaults[name]}
        asked = {"name": getattr(asked, "name", None), **changed}
    settings = dict(asked) if isinstance(asked, Mapping) else {"name": asked}
    name = settings.pop("name", None)
    if not isinstance(name, str):
        raise InputError(f'an estimator is a name, or a table such as {{name = "dfiv", steps = 4000}}; got {asked!r}')
    choice = Choice(name, tuple(sorted(settings.items())))
    if settings or name not in ("auto", *FIVE, *OTHERS):
        # This refuses what is wrong, but loads torch.
        from ivope.ope.evaluators.names import METHODS
        from ivope.regression import regress as fitting

        choice.method(METHODS | fitting.METHODS)
    return choice
