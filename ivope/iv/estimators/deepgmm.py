"""Two adversarial methods of moments: min over h, max over g of E[g(z) d] - E[g(z)^2 v] / 4, with d the residual.

DeepGMM (Bennett, Kallus and Schnabel 2019) takes v to be the squared residual of an earlier h. AGMM (Dikkala et al.
2020) takes a constant.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor

from ivope.iv.features.last_layer import LastLayer
from ivope.iv.fit import Fit
from ivope.iv.scaled import Scaled, batches
from ivope.iv.solvers.temporal import loss_curves
from ivope.iv.solvers.training import NetworkEstimator
from ivope.iv.solvers.two_stage import solve
from ivope.nn.optimizers import OptimisticAdam


@dataclass(frozen=True, kw_only=True)
class DeepGMM(NetworkEstimator):
    """The game is played by optimistic Adam, and then solved exactly over both networks' last layers.

    Attributes:
        game_batch, game_rate: for h's steps in the game.
        critic_rate: for g.
        ridge1, ridge2: the penalties on g's and h's last layers in the closing solve, on standardised features.
        novelty: the size of g's further features there, beside h's own.
        instrument_network: as `treatment_network`, for z.
    """

    name: ClassVar[str] = "deepgmm"

    warm_share: float = 0.92
    game_batch: int = 1024
    game_rate: float = 2e-5
    critic_rate: float = 2e-3
    ridge1: float | None = None
    ridge2: float | None = None
    novelty: float = 0.01
    instrument_network: torch.nn.Module | None = None

    def _penalty(self, residual: Tensor) -> Tensor:
        """v for each row, with mean 1. The floor keeps it from vanishing where transitions are deterministic."""
        squares = residual.square()
        return 0.5 * squares / squares.mean(-1, keepdim=True).clamp(min=1e-30) + 0.5

    def _fit_scaled(self, problems: Sequence[Scaled], generator: torch.Generator, seed: int) -> list[Fit]:
        start, losses = self.started(problems, generator), []
        function, critic = start.networks, start.second(self.width, generator, self.instrument_network)
        critic.layers[-1].data.zero_()
        minimiser = OptimisticAdam(
            function.layers, self.game_rate if start.warm else self.critic_rate / 5, start.rounds
        )
        maximiser = OptimisticAdam(critic.layers, -self.critic_rate, start.rounds)
        stream = batches(start.problems, self.game_batch, generator)
        for _ in start.steps("game steps"):
            batch = next(stream)
            residual, instrument = batch.residual(function), batch.instrument
            test = (critic(instrument.points) * instrument.coefficients).sum(2)
            # g works in units of the residuals' spread, so that one rate suits every problem.
            spread = residual.detach().square().mean(1, keepdim=True).sqrt().clamp(min=1e-8)
            payoff = (test * residual / spread - test.square() * self._penalty(residual.detach()) / 4).mean(1)
            gradients = torch.autograd.grad(payoff.sum(), function.layers + critic.layers)
            minimiser.step(gradients[: len(function.layers)])
            maximiser.step(gradients[len(function.layers) :])
            losses.append(payoff.detach() * spread[:, 0].square())

        fits = []
        for index, (scaled, curve) in enumerate(zip(problems, loss_curves(losses, len(problems)), strict=True)):
            last = LastLayer.of(scaled, function.member(index))
            tests = last.instruments(critic.member(index), self.novelty)
            sums = last.moments(tests, self._penalty(last.residual))
            solution = solve(sums, scaled.problem.outputs, *start.ridges(sums, last.residual, self.ridge1, self.ridge2))
            fits.append(last.fit(solution, tests, [*curve, solution.losses[-1]]))
        return fits


@dataclass(frozen=True, kw_only=True)
class AGMM(DeepGMM):
    """DeepGMM's game and settings, with the penalty E[g(z)^2]."""

    name: ClassVar[str] = "agmm"

    def _penalty(self, residual: Tensor) -> Tensor:
        return torch.ones_like(residual)
