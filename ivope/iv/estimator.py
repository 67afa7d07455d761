"""What all IV estimators share: settings in, fits out."""

import math
import numbers
import zlib
from collections.abc import Sequence
from dataclasses import Field, dataclass, fields
from types import NoneType
from typing import Any, ClassVar, Literal, get_args, get_origin

import torch

from ivope.errors import InputError
from ivope.iv.fit import Fit
from ivope.iv.problem import Problem
from ivope.iv.scaled import Scaled
from ivope.iv.solvers.counts import Table
from ivope.iv.solvers.density_ratio import prepared
from ivope.numerics.devices import checked_seed, device_named
from ivope.numerics.sampling import generator_for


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
        return self.fit_all([problem], seed=seed, device=device)[0]

    def fit_all(self, problems: Sequence[Problem], *, seed: int = 0, device: str | torch.device = "auto") -> list[Fit]:
        """Fits problems that have one instrument and one weight. What they share is computed once."""
        seed, device = checked_seed(seed), device_named(device)
        fits: dict[int, Fit] = {}
        alike: dict[int, list[int]] = {}
        with torch.inference_mode(False), torch.enable_grad():
            for index, problem in enumerate(problems):
                if table := Table.of(problem):
                    fits[index] = self._fit_table(table, self.generator(seed, device))
                else:
                    # A plain problem stops when its own held-out rows say so, and so is fitted alone.
                    alike.setdefault(len(problem.stencil) if problem.anchored else -1 - index, []).append(index)
            for group in alike.values():
                scaled = [prepared(problems[index], device) for index in group]
                fits.update(zip(group, self._fit_scaled(scaled, self.generator(seed, device), seed), strict=True))
        return [fits[index] for index in range(len(problems))]

    def _fit_table(self, table: Table, generator: torch.Generator) -> Fit:
        """With a feature and an instrument for each cell, every moment can be zeroed: that minimises any IV loss."""
        return table.fit(table.solve())

    def _fit_scaled(self, problems: Sequence[Scaled], generator: torch.Generator, seed: int) -> list[Fit]:
        raise NotImplementedError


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
