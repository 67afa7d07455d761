"""Least-squares temporal differences (Bradtke and Barto 1996), on features that temporal differences learned.

It is IV regression with the features of the first term as their own instruments.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar

import torch

from ivope.iv.estimators.network import NetworkEstimator, closing_solve
from ivope.iv.fit import Fit
from ivope.iv.setups.fixed_point import train_by_temporal_differences
from ivope.iv.setups.setup import Setup


@dataclass(frozen=True, kw_only=True)
class LSTD(NetworkEstimator):
    """Temporal-difference steps on a network, then one solve for its last layer.

    Attributes:
        ridge1, ridge2: each stage's penalty in that solve, on standardised features.
    """

    name: ClassVar[str] = "lstd"
    usual_steps: ClassVar[int] = 2000

    ridge1: float | None = None
    ridge2: float | None = None

    def _fit(self, setups: Sequence[Setup], generator: torch.Generator) -> list[Fit]:
        networks, fits = self.networks(setups, generator), []
        curves = train_by_temporal_differences(setups, networks, self.schedule(setups[0]), generator)
        for index, setup in enumerate(setups):
            network = networks.member(index)
            last = setup.last_layer(network, network.hidden)
            fits.append(closing_solve(setup, last, last.features, (self.ridge1, self.ridge2), curves[index]))
        return fits
