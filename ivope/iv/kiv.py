"""Kernel IV (Singh, Sahani and Gretton 2019): two-stage kernel ridge regression, on Nystrom features."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar

import torch

from ivope.iv.estimator import Estimator
from ivope.iv.features import Features, nystrom
from ivope.iv.fit import Fit
from ivope.iv.scaled import Part, Scaled
from ivope.iv.two_stage import MAX_COLUMNS, linear_fit, moments, solve


@dataclass(frozen=True, kw_only=True)
class KIV(Estimator):
    """A Laplace kernel on whitened points, with one function for each output.

    Attributes:
        centres: the most Nystrom centres. Few rows or many outputs get fewer.
        bandwidth: the kernel's length, over the typical distance between points.
        ridge1, ridge2: each stage's penalty on the kernel norm, for one row. They fall in proportion to the rows.
    """

    name: ClassVar[str] = "kiv"
    fixed_features: ClassVar[bool] = True

    centres: int = 400
    bandwidth: float = 1.0
    ridge1: float = 0.2
    ridge2: float = 2e-5

    def _fit_scaled(self, problems: Sequence[Scaled], generator: torch.Generator, seed: int) -> list[Fit]:
        return [self.fit_one(scaled, generator) for scaled in problems]

    def fit_one(self, scaled: Scaled, generator: torch.Generator) -> Fit:
        def kernel_features(part: Part) -> Features:
            count = max(1, min(self.centres, min(MAX_COLUMNS, len(scaled) // 10) // part.coefficients.shape[1]))
            return nystrom(scaled.sample(part, 40 * count, generator), count, self.bandwidth)

        features = kernel_features(scaled.stencil[0])
        instruments = features if scaled.problem.anchored else kernel_features(scaled.instrument)
        ridges = self.ridge1 / len(scaled), self.ridge2 / len(scaled)
        solution = solve(moments(scaled, features, instruments), scaled.problem.outputs, *ridges)
        return linear_fit(scaled, solution, features, instruments)
