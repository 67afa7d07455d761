"""Kernel IV (Singh, Sahani and Gretton 2019): two-stage kernel ridge regression, on Nystrom features."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar

import torch

from ivope.iv.estimator import Estimator
from ivope.iv.fit import Fit
from ivope.iv.setups.setup import Setup
from ivope.iv.solvers.counts import Table
from ivope.iv.solvers.two_stage import linear_fit, moments, solve


@dataclass(frozen=True, kw_only=True)
class KIV(Estimator):
    """One function for each output.

    Attributes:
        centres: the most Nystrom centres. A regression of up to 1,000 rows is solved exactly, with a centre on each.
        bandwidth: the length of a Laplace kernel, over the typical distance between points.
        ridge1, ridge2: each stage's penalty on the kernel norm, times the number of rows.
    """

    name: ClassVar[str] = "kiv"
    fixed_features: ClassVar[bool] = True

    centres: int | None = None
    bandwidth: float | None = None
    ridge1: float | None = None
    ridge2: float | None = None

    def _fit_table(self, table: Table, generator: torch.Generator) -> Fit:
        """The kernel is 1 between equal points, and 0 between others."""
        return table.fit(table.solve((self.ridge2 or 0.0) / len(table.cells)))

    def _fit(self, setups: Sequence[Setup], generator: torch.Generator) -> list[Fit]:
        fits = []
        for setup in setups:
            features, instruments = setup.kernels(self.centres, self.bandwidth, generator)
            sums = moments(setup.scaled, features, instruments)
            solution = solve(sums, setup.problem.outputs, *setup.kernel_ridges(sums, (self.ridge1, self.ridge2)))
            fits.append(linear_fit(setup.scaled, solution, features, instruments))
        return fits
