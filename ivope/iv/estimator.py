"""What all IV estimators share: settings in, fits out."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import ClassVar, Protocol, runtime_checkable

import torch

from ivope.iv.fit import Fit
from ivope.iv.problem import Problem
from ivope.iv.settings import Settings
from ivope.iv.setups.finite import Finite, fixed_point
from ivope.iv.setups.held_out import HeldOut
from ivope.iv.setups.setup import Setup
from ivope.iv.solvers.counts import Table
from ivope.numerics.devices import checked_seed, device_named
from ivope.numerics.isolation import default_modes
from ivope.numerics.threads import polite_threads

CPU = torch.device("cpu")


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
