"""Regression by a network, with control functions (Newey, Powell and Vella 1999) and without."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar

import torch

from ivope.errors import InputError
from ivope.iv.estimators.network import NetworkEstimator
from ivope.iv.fit import Fit
from ivope.iv.setups.held_out import MARGIN, HeldOut
from ivope.iv.setups.setup import Setup
from ivope.iv.solvers.two_stage import solve


@dataclass(frozen=True, kw_only=True)
class LeastSquares(NetworkEstimator):
    """Plain regression. It ignores the instruments, and so shows what confounding does."""

    name: ClassVar[str] = "least_squares"
    usual_steps: ClassVar[int] = 750

    treatment_network: torch.nn.Module | None = None

    def _fit(self, setups: Sequence[Setup], generator: torch.Generator) -> list[Fit]:
        setup, networks = _regression(self, setups), self.networks(setups, generator)
        no_controls = setup.scaled.y.new_zeros(len(setup.scaled), 0)
        losses = setup.regress(networks, no_controls, self.schedule(setup), generator)
        return [Fit(setup.scaled.in_caller_units(networks.member(0)), tuple(losses))]


@dataclass(frozen=True, kw_only=True)
class ControlFunction(NetworkEstimator):
    """Least squares of y on h(x) and on powers of the first stage's residuals, which stand in for the confounder.

    That assumes more than IV does, so h's last layer is then corrected wherever the moments clearly fail.
    """

    name: ClassVar[str] = "control_function"
    usual_steps: ClassVar[int] = 750

    treatment_network: torch.nn.Module | None = None

    def _fit(self, setups: Sequence[Setup], generator: torch.Generator) -> list[Fit]:
        setup, networks = _regression(self, setups), self.networks(setups, generator)
        if not setup.treatments:
            raise InputError("control_function takes up to 16 treatments, and needs an instrument for each; use dfiv")
        first = setup.first_stage
        losses = setup.regress(networks, first.controls, self.schedule(setup), generator)
        last = setup.last_layer(networks.member(0), networks.member(0).hidden)
        moments = last.moments(first.instruments)
        ridges = setup.ridges(moments, last.residual, (first.ridge / len(setup.scaled), None), doubt=MARGIN / 2)
        return [last.fit(solve(moments, 1, *ridges), first.instruments, losses)]


def _regression(estimator: NetworkEstimator, setups: Sequence[Setup]) -> HeldOut:
    if not isinstance(setups[0], HeldOut):
        raise InputError(f"{estimator.name} is for ivope.regress; use lstd for a policy's value")
    return setups[0]
