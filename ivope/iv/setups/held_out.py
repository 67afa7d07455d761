"""The setup for a regression: training stops on held-out rows, and ridges and kernels are chosen from the data."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import torch
from torch import Tensor

from ivope import progress
from ivope.iv.features.dense import Features, nystrom, orthonormal
from ivope.iv.scaled import Scaled
from ivope.iv.setups.first_stage import FirstStage, violation
from ivope.iv.setups.setup import Ridges, Schedule, Setup
from ivope.iv.solvers.evidence import kernel_lengths, stage2_ridge
from ivope.iv.solvers.last_layer import LastLayer, typical_points
from ivope.iv.solvers.two_stage import Moments
from ivope.nn.networks import Networks
from ivope.nn.optimizers import Soap
from ivope.numerics.chunks import Function
from ivope.numerics.sampling import generator_for, row_sampler

HELD_OUT_SHARE = 0.2
MOST_HELD_OUT = 10_000
CHECK_STEPS = 20
# What a change must gain over a simpler model, in units of one moment's noise.
MARGIN = 4.0
EXACT_KERNEL_ROWS = 1000
KERNEL_SEARCH_ROWS = 6000


@dataclass(frozen=True, eq=False, kw_only=True)
class HeldOut(Setup):
    """A warm start is by regression with control functions.

    Attributes:
        treatments: how many of x's first columns control functions can serve. With none there is no warm start.
        standardised: whether the points are ready as they are.
        x_shape, z_shape: of the input to a caller's own network, which the first columns hold.
    """

    treatments: int = 0
    standardised: bool = False
    x_shape: tuple[int, ...] | None = None
    z_shape: tuple[int, ...] | None = None

    @cached_property
    def scaled(self) -> Scaled:
        return Scaled.of(self.problem, self.device, whiten=not self.standardised)

    @cached_property
    def first_stage(self) -> FirstStage:
        return FirstStage.of(self.scaled, self.treatments, pixels=math.prod(self.z_shape or ()) > 128)

    @cached_property
    def rows(self) -> Tensor:
        """The held-out rows."""
        order = torch.randperm(len(self.scaled), generator=generator_for(1, self.device), device=self.device)
        return order[: min(MOST_HELD_OUT, int(HELD_OUT_SHARE * len(order)))]

    @cached_property
    def training(self) -> Scaled:
        return replace(self.scaled, weight=self.scaled.weight.index_fill(0, self.rows, 0))

    @cached_property
    def _test_functions(self) -> Tensor:
        return self.first_stage.test_functions(self.rows)

    def violation(self, function: Function) -> tuple[float, float]:
        """See `first_stage.violation`. On the held-out rows."""
        weight = self.scaled.weight[self.rows]
        return violation(self._test_functions, weight / weight.mean(), self.scaled.residual(function, self.rows))

    @property
    def effort(self) -> float:
        return 2.0

    @property
    def weight_decay(self) -> float:
        return (2.0 if self._loosely_held else 0.3) * min(1.0, 10_000 / len(self.scaled))

    @property
    def step_ridge(self) -> float:
        return 0.1 if self._loosely_held else 1.0

    @property
    def _loosely_held(self) -> bool:
        """Beside covariates, or with more treatments than instruments, h is kept straight, and else only small."""
        return bool(self.covariates) or not self.treatments

    def input_shapes(self) -> tuple[tuple[int, ...] | None, tuple[int, ...] | None]:
        return self.x_shape, self.z_shape

    def warm_start(
        self, group: Sequence[Setup], networks: Networks, schedule: Schedule, generator: torch.Generator
    ) -> None:
        if self.treatments:
            self.regress(networks, self.first_stage.controls, schedule, generator)

    def regress(
        self, networks: Networks, controls: Tensor, schedule: Schedule, generator: torch.Generator
    ) -> list[float]:
        """Least squares of y on h(x) and `controls` `[n, k]`, whose coefficients are solved for in each batch.

        Returns the held-out losses.
        """
        scaled, losses, (steps, batch, rate) = self.scaled, [], schedule
        ridge = 1e-2 * torch.eye(controls.shape[1], device=self.device)

        def loss(rows: Tensor, root: Tensor | float = 1.0) -> Tensor:
            residual = root * (scaled.y[rows] - networks(scaled.stencil[0].points[None, rows])[0, :, 0])
            own = (controls[rows].T * root).T
            explained = own @ torch.linalg.solve_ex(own.T @ own + ridge, residual.detach() @ own).result
            return (residual - explained).square().mean()

        @torch.no_grad()
        def score() -> float:
            weight = scaled.weight[self.rows[:2000]]
            losses.append(float(loss(self.rows[:2000], (weight / weight.mean()).sqrt())))
            return losses[-1]

        optimizer = Soap(networks.layers, rate, steps)
        drawn = row_sampler(self.training.weight, generator)(steps * batch).view(steps, -1)
        for step in _keeping_best("regression steps", steps, score, networks.layers):
            optimizer.descend(loss(drawn[step]))
        return losses

    def steps(self, label: str, most: int, function: Function, state: Sequence[Tensor]) -> Iterator[int]:
        return _keeping_best(label, most, lambda: self.violation(function)[0], state)

    def last_layer(self, function: Function, hidden: Function) -> LastLayer:
        return LastLayer.of(self.scaled, function, hidden, self.most_features, whiten=False)

    def instruments(self, last: LastLayer, learned: Function, novelty: float) -> Features:
        sample = typical_points(self.scaled, self.scaled.instrument)
        return orthonormal(learned, sample, 2 * self.most_features, whiten=False)

    def ridges(self, moments: Moments, residual: Tensor, given: Ridges, doubt: float = 0.0) -> tuple[float, float]:
        """h stays as it was trained unless a change gains `doubt` nats."""
        ridge1, noise = given[0] or 0.01 / len(residual), float(residual.var()) / len(residual)
        return ridge1, given[1] or stage2_ridge(moments, ridge1, noise, doubt)

    def best_ridge(self, solved: Callable[[float], Function]) -> float:
        """The largest that is not clearly worse than the best."""
        scores = {10.0**power: self.violation(solved(10.0**power)) for power in range(3, -6, -1)}
        least, noise = min(scores.values())
        return next(ridge for ridge, (score, _) in scores.items() if not score > least + MARGIN * noise)

    def kernels(
        self, centres: int | None, bandwidth: float | None, generator: torch.Generator
    ) -> tuple[Features, Features]:
        scaled, first, points = self.scaled, self.first_stage, self.scaled.stencil[0].points
        count = len(scaled) if len(scaled) <= EXACT_KERNEL_ROWS else centres or 400
        some = first.order[:KERNEL_SEARCH_ROWS]
        lengths = (
            bandwidth
            or kernel_lengths(points[some], scaled.y[some, None], first.test_functions(some), scaled.weight[some])[0]
        )
        return nystrom(points[first.order[: 40 * count]], count, lengths), first.features(count)

    def kernel_ridges(self, moments: Moments, given: Ridges) -> tuple[float, float]:
        rows = len(self.scaled)
        ridge1 = (given[0] or self.first_stage.ridge) / rows
        return ridge1, given[1] / rows if given[1] else stage2_ridge(moments, ridge1, 1 / rows)


def _keeping_best(label: str, steps: int, score: Callable[[], float], state: Sequence[Tensor]) -> Iterator[int]:
    """Step numbers. When they end, `state` is put back to where `score` was least."""
    least, best = score(), [part.detach().clone() for part in state]
    for step in progress.steps(label, steps):
        yield step
        if (steps - 1 - step) % CHECK_STEPS == 0 and (value := score()) < least:
            least, best = value, [part.detach().clone() for part in state]
    for part, kept in zip(state, best, strict=True):
        part.data.copy_(kept)
