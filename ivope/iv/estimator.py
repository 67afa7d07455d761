"""What all IV estimators share: settings in, fits out."""

import math
import numbers
import zlib
from collections.abc import Hashable, Sequence
from dataclasses import Field, dataclass, fields
from types import NoneType
from typing import Any, ClassVar, Literal, Protocol, get_args, get_origin, runtime_checkable

import torch

from ivope.errors import InputError
from ivope.iv.fit import Fit
from ivope.iv.problem import Problem
from ivope.iv.setups.finite import Finite, fixed_point
from ivope.iv.setups.held_out import HeldOut
from ivope.iv.setups.setup import Setup
from ivope.iv.solvers.counts import Table
from ivope.numerics.devices import checked_seed, device_named
from ivope.numerics.isolation import default_modes
from ivope.numerics.sampling import generator_for
from ivope.numerics.threads import polite_threads

CPU = torch.device("cpu")


@dataclass(frozen=True, kw_only=True)
class Settings:
    """A method's name and its settings. Numbers are positive, except for shares, which run from 0 to 1.

    A setting that is None is chosen from the data.
    """

    name: ClassVar[str]

    def __post_init__(self) -> None:
        for setting in fields(self):
            if wanted := _fault(getattr(self, setting.name), setting):
                value = getattr(self, setting.name)
                raise InputError(f"{type(self).__name__}'s {setting.name} is {value!r:.80}; give {wanted}")

    def get_params(self, deep: bool = True) -> dict[str, Any]:
        """The settings by name, as scikit-learn's `clone` asks for them."""
        return {setting.name: getattr(self, setting.name) for setting in fields(self)}

    def generator(self, seed: int, device: torch.device) -> torch.Generator:
        """Each method draws its own numbers, so that two methods do not share their luck."""
        return generator_for(zlib.crc32(self.name.encode(), seed), device)


@dataclass(frozen=True, kw_only=True)
class Estimator(Settings):
    """A way to solve a `Problem`."""

    # Whether features are fixed before y is seen, so that a sampling interval from the adjoint is sound.
    fixed_features: ClassVar[bool] = False

    def fit(self, problem: Problem, *, seed: int = 0, device: str | torch.device = "auto") -> Fit:
        with polite_threads():
            return self._fit_setups([problem], seed, device)[0]

    def fit_all(
        self, problems: Sequence[Problem | Setup], *, seed: int = 0, device: str | torch.device = "auto"
    ) -> list[Fit]:
        """Fits several problems, side by side where their shapes allow. A `Setup` brings its own device."""
        if type(self).fit is not Estimator.fit:  # a subclass with a method of its own
            return [self.fit(own.problem if isinstance(own, Setup) else own, seed=seed) for own in problems]
        return self._fit_setups(problems, seed, device)

    def _fit_setups(self, problems: Sequence[Problem | Setup], seed: int, device: str | torch.device) -> list[Fit]:
        seed, device = checked_seed(seed), device_named(device)
        fits: dict[Setup, Fit] = {}
        groups: dict[Hashable, list[Setup]] = {}
        with default_modes():
            setups = [own if isinstance(own, Setup) else _setup_for(own, seed, device) for own in problems]
            for setup in setups:
                if isinstance(setup, Finite) and (fit := self._fit_table(setup.table, self.generator(seed, CPU))):
                    fits[setup] = fit
                else:
                    groups.setdefault(setup.group, []).append(setup)
            for group in groups.values():
                found = self._fit(group, self.generator(seed, group[0].device))
                fits.update((setup, setup.restored(fit)) for setup, fit in zip(group, found, strict=True))
        return [fits[setup] for setup in setups]

    def _fit_table(self, table: Table, generator: torch.Generator) -> Fit | None:
        """The method on a finite problem's indicator features. None leaves the problem to `_fit`."""
        return None

    def _fit(self, setups: Sequence[Setup], generator: torch.Generator) -> list[Fit]:
        """The method itself, on the `scaled` problems of one group."""
        raise NotImplementedError


@runtime_checkable
class SuppliesSetup(Protocol):
    """A problem whose maker knows more of it than the moment condition."""

    def setup(self, seed: int, device: torch.device) -> Setup: ...


def _setup_for(problem: Problem, seed: int, device: torch.device) -> Setup:
    if isinstance(problem, SuppliesSetup):
        return problem.setup(seed, device)
    return fixed_point(problem, device) if problem.exogenous else HeldOut(problem, device)


def _fault(value: Any, setting: Field[Any]) -> str | None:
    """What a setting should have been, if it is wrong."""
    kinds = get_args(setting.type) or (setting.type,)
    if get_origin(setting.type) is Literal:
        return None if value in kinds else f"one of {', '.join(kinds)}"
    if value is None and NoneType in kinds:
        return None
    whole, share = int in kinds, setting.name.endswith("_share")
    if not (whole or float in kinds):
        return None if isinstance(value, kinds) else f"a {kinds[0].__name__}"
    right_kind = isinstance(value, numbers.Integral if whole else numbers.Real)
    if right_kind and (0 <= value <= 1 if share else 0 < value < math.inf):
        return None
    return "a number from 0 to 1" if share else f"a positive {'whole ' * whole}number"
