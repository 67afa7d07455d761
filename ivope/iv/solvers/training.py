"""How a network estimator starts and stops.

On a Bellman problem it starts by temporal differences, and then takes a set number of its own steps. On a plain one it
starts by regression with control functions, and stops when moments on held-out rows no longer improve.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import ClassVar

import torch
from torch import Tensor

from ivope import progress
from ivope.errors import InputError
from ivope.iv.estimator import Estimator
from ivope.iv.fit import Fit
from ivope.iv.scaled import Scaled
from ivope.iv.solvers.evidence import likeliest_ridge, stage2_ridge
from ivope.iv.solvers.first_stage import FirstStage
from ivope.iv.solvers.temporal import new_networks, temporal_networks
from ivope.iv.solvers.two_stage import Moments
from ivope.nn.networks import Networks
from ivope.nn.optimizers import Soap
from ivope.numerics.chunks import Function, in_chunks
from ivope.numerics.sampling import row_sampler

HELD_OUT_SHARE = 0.2
MOST_HELD_OUT = 10_000
CHECK_STEPS = 20
PATIENCE = 6
# What a change must gain over a start or a simpler model, in units of one moment's noise.
MARGIN = 4.0
REGRESSION_STEPS = 1500


@dataclass(frozen=True, eq=False)
class HeldOut:
    """Rows that training does not see, and `rest`, the problem without them."""

    rest: Scaled
    rows: Tensor
    weight: Tensor

    @classmethod
    def of(cls, scaled: Scaled, generator: torch.Generator) -> "HeldOut":
        count = min(MOST_HELD_OUT, int(HELD_OUT_SHARE * len(scaled)))
        rows = torch.randperm(len(scaled), generator=generator, device=scaled.device)[:count]
        rest = replace(scaled, weight=scaled.weight.index_fill(0, rows, 0))
        return cls(rest, rows, scaled.weight[rows] / scaled.weight[rows].mean())

    def residual(self, function: Function) -> Tensor:
        return self.rest.residual(function, self.rows)


def violation(tests: Tensor, weight: Tensor, residual: Tensor) -> tuple[float, float]:
    """The sum of the squared moments with `FirstStage.tests` and with 1, and what noise adds to it for each."""
    weighted = (weight.sqrt() * residual).double()
    squares = (weighted @ tests).square().sum() + (weight * residual).sum().square() / weight.sum()
    return float(squares), float(weighted.square().mean())


def keeping_best(
    networks: Networks, score: Callable[[], float], label: str, steps: int, margin: float, patience: float
) -> Iterator[int]:
    """Step numbers. When they end, `networks` is put back to where `score` last fell by `margin`."""
    least, best, waited = score() - margin, networks.copy(), 0
    for step in progress.steps(label, steps):
        yield step
        if (steps - 1 - step) % CHECK_STEPS == 0:
            waited += 1
            if (value := score()) < least:
                least, best, waited = value - margin, networks.copy(), 0
            if waited >= patience:
                break
    for layer, kept in zip(networks.layers, best.layers, strict=True):
        layer.data.copy_(kept.data)


@dataclass(frozen=True, kw_only=True)
class NetworkEstimator(Estimator):
    """The settings that every estimator with a network for h has.

    Attributes:
        steps: updates of h.
        warm_share: the share of them that start it, where the problem allows that.
        batch, rate: for those steps.
        width: of the hidden layers.
        treatment_network: in a regression, a torch module that turns x into features. A copy is trained.
    """

    steps: int = 2500
    warm_share: float = 0.99
    batch: int = 256
    rate: float = 0.01
    width: int = 64
    treatment_network: torch.nn.Module | None = None

    def started(self, problems: Sequence[Scaled], generator: torch.Generator) -> "Start":
        warm, first = round(self.steps * self.warm_share), problems[0]
        if first.problem.anchored:
            if any(isinstance(value, torch.nn.Module) for value in self.get_params().values()):
                raise InputError(f"{type(self).__name__}'s own networks are for ivope.regress; leave them out here")
            networks, _ = temporal_networks(problems, self.width, warm, self.batch, self.rate, generator)
            return Start(networks, problems, warm > 0, self.steps - warm, None)
        held_out, networks = HeldOut.of(first, generator), self._new(first, generator)
        if warm and first.problem.controlled:
            self._regress(networks, held_out, FirstStage.of(first).controls, min(warm, REGRESSION_STEPS), generator)
        elif warm:
            _solve_last_layer(networks, held_out.rest, FirstStage.of(first))
        return Start(networks, [held_out.rest], bool(warm and first.problem.controlled), self.steps, (held_out, first))

    def _new(self, scaled: Scaled, generator: torch.Generator) -> Networks:
        shape = scaled.problem.stencil[0].points.shape
        return new_networks([scaled.stencil[0]], self.width, generator, self.treatment_network, shape)

    def _regress(
        self, networks: Networks, held_out: HeldOut, controls: Tensor, steps: int, generator: torch.Generator
    ) -> list[float]:
        """Least squares of y on h(x) and the `controls`, whose coefficients are solved for in each batch."""
        scaled, losses = held_out.rest, []
        ridge = 1e-2 * torch.eye(controls.shape[1], device=scaled.device)

        def loss(rows: Tensor, root: Tensor | float = 1.0) -> Tensor:
            residual = root * (scaled.y[rows] - networks(scaled.stencil[0].points[None, rows])[0, :, 0])
            own = (controls[rows].T * root).T
            explained = own @ torch.linalg.solve(own.T @ own + ridge, residual.detach() @ own)
            return (residual - explained).square().mean()

        @torch.no_grad()
        def score() -> float:
            losses.append(float(loss(held_out.rows[:2000], held_out.weight[:2000].sqrt())))
            return losses[-1]

        optimizer = Soap(networks.layers, self.rate, steps)
        drawn = row_sampler(scaled.weight, generator)(steps * self.batch).view(steps, -1)
        for step in keeping_best(networks, score, "regression steps", steps, 0.0, math.inf):
            optimizer.descend(loss(drawn[step]))
        return losses


@torch.no_grad()
def _solve_last_layer(networks: Networks, scaled: Scaled, first: FirstStage) -> None:
    """A start that uses only the moments: two-stage ridge on the untrained features."""
    rows = first.order[scaled.weight[first.order] > 0][: 2 * MOST_HELD_OUT]
    weight = scaled.weight[rows].double() / scaled.weight[rows].mean()
    hidden = in_chunks(networks.member(0).hidden, scaled.stencil[0].points[rows])
    columns = torch.cat([hidden, scaled.y[rows, None]], 1).double()
    moments, mean = first.tests(rows).T @ (weight[:, None].sqrt() * columns), weight @ columns / len(rows)
    design, outcome = moments[:, :-1], moments[:, -1]
    ridge = likeliest_ridge(design, outcome, float(columns[:, -1].var())) * torch.eye(
        design.shape[1], device=design.device
    )
    theta = torch.linalg.solve(design.T @ design + ridge, design.T @ outcome)
    networks.layers[-1][0, :, 0] = torch.cat([theta, mean[-1:] - mean[:-1] @ theta])


@dataclass(frozen=True, eq=False)
class Start:
    """Networks for h, the problems to train them on, and the most steps that are left."""

    networks: Networks
    problems: Sequence[Scaled]
    warm: bool
    rounds: int
    plain: tuple[HeldOut, Scaled] | None

    def second(self, width: int, generator: torch.Generator, module: torch.nn.Module | None) -> Networks:
        """Networks on z."""
        if self.warm and not self.plain:
            return self.networks.copy()
        shape = self.problems[0].problem.instrument.points.shape
        return new_networks([scaled.instrument for scaled in self.problems], width, generator, module, shape)

    def judge(self) -> Callable[[Function], tuple[float, float]]:
        assert self.plain is not None
        held_out, scaled = self.plain
        tests = FirstStage.of(scaled).tests(held_out.rows)
        return lambda function: violation(tests, held_out.weight, held_out.residual(function))

    def steps(self, label: str) -> Iterator[int]:
        if not self.plain:
            return progress.steps(label, self.rounds)
        judge, function = self.judge(), self.networks.member(0)
        margin = MARGIN * judge(function)[1]
        patience = PATIENCE if self.warm else 2 * PATIENCE
        return keeping_best(self.networks, lambda: judge(function)[0], label, self.rounds, margin, patience)

    def ridges(
        self, sums: Moments, residual: Tensor, ridge1: float | None, ridge2: float | None
    ) -> tuple[float, float]:
        """For a closing solve. Those not given are fixed on a Bellman problem, and chosen on a plain one."""
        if not self.plain:
            return ridge1 or 0.01, ridge2 or 2e-5
        ridge1 = ridge1 or 0.01 / len(self.problems[0])
        return ridge1, ridge2 or stage2_ridge(sums, ridge1, float(residual.var()) / len(residual), doubt=MARGIN / 2)


@dataclass(frozen=True, kw_only=True)
class LeastSquares(NetworkEstimator):
    """Plain regression by a network. It ignores the instruments, and so shows what confounding does."""

    name: ClassVar[str] = "least_squares"

    def _fit_scaled(self, problems: Sequence[Scaled], generator: torch.Generator, seed: int) -> list[Fit]:
        (scaled,) = problems
        networks, none = self._new(scaled, generator), scaled.y.new_zeros(len(scaled), 0)
        steps = min(self.steps, REGRESSION_STEPS)
        losses = self._regress(networks, HeldOut.of(scaled, generator), none, steps, generator)
        return [Fit(scaled.in_caller_units(networks.member(0)), tuple(losses))]
