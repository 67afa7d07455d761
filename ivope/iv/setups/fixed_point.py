"""The setup for a problem whose first term is the instrument itself, as in a Bellman equation.

Held-out moments say little there of the error in the target, so steps and ridges follow from the problem's size.
"""

import math
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from ivope import progress
from ivope.errors import InputError
from ivope.iv.features.dense import MAX_COLUMNS, Features, nystrom
from ivope.iv.scaled import Scaled
from ivope.iv.setups.setup import ROWS_PER_FEATURE, Ridges, Schedule, Setup
from ivope.iv.setups.visit_ratio import importance_weights, visit_ratio
from ivope.iv.solvers.last_layer import LastLayer
from ivope.iv.solvers.temporal import temporal_differences
from ivope.iv.solvers.two_stage import Moments
from ivope.nn.networks import Networks
from ivope.numerics.chunks import Function, floats

# Fewer rows than this get fewer steps, and more columns than this get more, and wider networks.
FULL_ROWS = 100_000
NARROW_COLUMNS = 8
ROWS_PER_CENTRE = 50
# In a closing solve, on whitened features.
RIDGES = 0.01, 1e-6
SINGLE_RIDGE = 1e-4


@dataclass(frozen=True, eq=False, kw_only=True)
class FixedPoint(Setup):
    """Rows are weighted towards where the target looks, and a warm start is by temporal differences.

    Attributes:
        bounds: what is known of the range of h.
        preference: how much each row's class matters to the target, over how often it occurs `[n]`.
    """

    bounds: tuple[float, float] = (-math.inf, math.inf)
    preference: np.ndarray | None = None

    @cached_property
    def scaled(self) -> Scaled:
        scaled = Scaled.of(self.problem, self.device)
        preference = torch.ones_like(scaled.y) if self.preference is None else floats(self.preference, self.device)
        ratio = visit_ratio(scaled, scaled.stencil[1:], scaled.target.points, preference)
        return scaled.reweighted(importance_weights(scaled, ratio, preference))

    @property
    def group(self) -> Hashable:
        shapes = [part.points.shape[1] for part in self.scaled.stencil]
        return type(self), self.device, self.problem.outputs, len(self.problem.y), *shapes

    @property
    def effort(self) -> float:
        return min(1.0, max(len(self.problem.y), 2000) / FULL_ROWS) ** 0.4 * self._growth

    @property
    def width(self) -> int:
        return 64 if self._growth < 1.5 else 128

    @property
    def _growth(self) -> float:
        """From 1 to 2, with the columns, as far as the rows can support it."""
        columns = self.scaled.instrument.points.shape[1] / NARROW_COLUMNS
        return max(1.0, min(columns, 2.0, len(self.problem.y) / 25_000))

    @property
    def scaled_bounds(self) -> np.ndarray:
        return (np.array(self.bounds) - self.scaled.level) / self.scaled.scale

    def input_shapes(self) -> None:
        return None

    def warm_start(
        self, group: Sequence[Setup], networks: Networks, schedule: Schedule, generator: torch.Generator
    ) -> None:
        train_by_temporal_differences(group, networks, schedule, generator)

    def steps(self, label: str, most: int, function: Function, state: Sequence[Tensor]) -> Iterator[int]:
        return progress.steps(label, most)

    def last_layer(self, function: Function, hidden: Function) -> LastLayer:
        return LastLayer.of(self.scaled, function, hidden, self.most_features, whiten=True)

    def instruments(self, last: LastLayer, learned: Function, novelty: float) -> Features:
        return last.extended(learned, self.most_features, novelty)

    def ridges(self, moments: Moments, residual: Tensor, given: Ridges) -> tuple[float, float]:
        return given[0] or RIDGES[0], given[1] or RIDGES[1]

    def best_ridge(self, solved: Callable[[float], Function]) -> float:
        return SINGLE_RIDGE

    def kernels(
        self, centres: int | None, bandwidth: float | None, generator: torch.Generator
    ) -> tuple[Features, Features]:
        scaled = self.scaled
        supported = min(MAX_COLUMNS, len(scaled) // ROWS_PER_FEATURE) // self.problem.outputs
        usual = min(round(240 * self._growth), max(50, len(scaled) // ROWS_PER_CENTRE))
        count = max(1, min(centres or usual, supported))
        features = nystrom(scaled.sample(scaled.instrument, 40 * count, generator), count, bandwidth or 1.0)
        return features, features

    def kernel_ridges(self, moments: Moments, given: Ridges) -> tuple[float, float]:
        return (given[0] or 0.2) / len(self.scaled), (given[1] or 2e-5) / len(self.scaled)


def train_by_temporal_differences(
    group: Sequence[Setup], networks: Networks, schedule: Schedule, generator: torch.Generator
) -> list[list[float]]:
    """Trains a member of `networks` for each setup, and returns each one's losses."""
    if not (own := [setup for setup in group if isinstance(setup, FixedPoint)]):
        raise InputError("temporal differences need a Bellman problem, such as one from ivope.to_iv")
    bounds = np.array([setup.scaled_bounds for setup in own])
    problems = [setup.scaled for setup in own]
    return temporal_differences(problems, networks, floats(bounds, generator.device), *schedule, generator)
