"""Kernel IV (Singh, Sahani and Gretton 2019): two-stage kernel ridge regression, on Nystrom features."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar

import torch

from ivope.iv.estimator import Estimator
from ivope.iv.features.dense import nystrom
from ivope.iv.fit import Fit
from ivope.iv.scaled import Scaled
from ivope.iv.solvers.evidence import kernel_lengths, stage2_ridge
from ivope.iv.solvers.first_stage import FirstStage
from ivope.iv.solvers.two_stage import MAX_COLUMNS, linear_fit, moments, solve

EXACT_ROWS = 1000
SEARCH_ROWS = 6000


@dataclass(frozen=True, kw_only=True)
class KIV(Estimator):
    """One function for each output. Settings left as None are fixed on a Bellman problem, and chosen on a plain one.

    Attributes:
        centres: the most Nystrom centres. A plain problem of up to 1,000 rows is solved exactly, with a centre on each.
        bandwidth: the length of a Laplace kernel, over the typical distance between points.
        ridge1, ridge2: each stage's penalty on the kernel norm, for one row. They fall in proportion to the rows.
    """

    name: ClassVar[str] = "kiv"
    fixed_features: ClassVar[bool] = True

    centres: int = 400
    bandwidth: float | None = None
    ridge1: float | None = None
    ridge2: float | None = None

    def _fit_scaled(self, problems: Sequence[Scaled], generator: torch.Generator, seed: int) -> list[Fit]:
        return [
            self.fit_one(scaled, generator) if scaled.problem.anchored else self._fit_plain(scaled)
            for scaled in problems
        ]

    def fit_one(self, scaled: Scaled, generator: torch.Generator) -> Fit:
        """An anchored problem, whose features are its instruments too."""
        count = max(1, min(self.centres, min(MAX_COLUMNS, len(scaled) // 10) // scaled.problem.outputs))
        features = nystrom(scaled.sample(scaled.stencil[0], 40 * count, generator), count, self.bandwidth or 1.0)
        ridges = (self.ridge1 or 0.2) / len(scaled), (self.ridge2 or 2e-5) / len(scaled)
        solution = solve(moments(scaled, features, features), scaled.problem.outputs, *ridges)
        return linear_fit(scaled, solution, features, features)

    def _fit_plain(self, scaled: Scaled) -> Fit:
        first, points, rows = FirstStage.of(scaled), scaled.stencil[0].points, len(scaled)
        count, some = rows if rows <= EXACT_ROWS else self.centres, first.order[:SEARCH_ROWS]
        lengths = (
            self.bandwidth
            or kernel_lengths(points[some], scaled.y[some, None], first.tests(some), scaled.weight[some])[0]
        )
        features, instruments = nystrom(points[first.order[: 40 * count]], count, lengths), first.features(count)
        sums, ridge1 = moments(scaled, features, instruments), (self.ridge1 or first.ridge) / rows
        ridge2 = self.ridge2 / rows if self.ridge2 else stage2_ridge(sums, ridge1, 1 / rows)
        return linear_fit(scaled, solve(sums, 1, ridge1, ridge2), features, instruments)
