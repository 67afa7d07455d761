"""Two adversarial methods of moments: min over h, max over g of E[g(z) d] - E[g(z)^2 v] / 4, with d the residual.

DeepGMM (Bennett, Kallus and Schnabel 2019) takes v to be the squared residual of an earlier h. AGMM (Dikkala et al.
2020) takes a constant.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor

from ivope.iv.estimators.network import ObjectiveEstimator, closing_solve, ridge_regression
from ivope.iv.features.learned import gated, with_gates
from ivope.iv.fit import Fit
from ivope.iv.scaled import batches
from ivope.iv.setups.setup import Setup
from ivope.iv.solvers.temporal import loss_curves
from ivope.nn.optimizers import OptimisticAdam, Soap
from ivope.numerics.threads import threads_for

RATE = 0.03
CRITIC_RIDGE = 1e-4


@dataclass(frozen=True, kw_only=True)
class DeepGMM(ObjectiveEstimator):
    """In each step the critic's last layer is its best response. The game ends with both last layers solved exactly.

    Attributes:
        game_batch, game_rate: for h's steps in the game.
        critic_rate: for g's hidden layers.
        ridge1, ridge2: the penalties on g's and h's last layers in the closing solve, on standardised features.
        novelty: the size of g's features there, beside features of h that are their own instruments.
        instrument_network: as `treatment_network`, for z.
    """

    name: ClassVar[str] = "deepgmm"
    usual_steps: ClassVar[int] = 400

    game_batch: int = 512
    game_rate: float | None = None
    critic_rate: float = 2e-3
    ridge1: float | None = None
    ridge2: float | None = None
    novelty: float = 0.01
    instrument_network: torch.nn.Module | None = None

    def _variance(self, residual: Tensor) -> Tensor:
        """v for each row, with mean 1. The floor keeps it from vanishing where transitions are deterministic."""
        squares = residual.square()
        return 0.5 * squares / squares.mean(-1, keepdim=True).clamp(min=1e-30) + 0.5

    def _fit(self, setups: Sequence[Setup], generator: torch.Generator) -> list[Fit]:
        setup, (h, steps), losses = setups[0], self.started(setups, generator), []
        layers, critic = (
            [*h.layers, h.u],
            with_gates(self.networks(setups, generator, of_z=True), generator),
        )
        minimiser = Soap(layers, self.own_rate(setup, self.game_rate, RATE), steps)
        maximiser = OptimisticAdam(critic.layers, -self.critic_rate, steps)
        stream = batches([own.training for own in setups], self.game_batch, generator)
        with threads_for(self.game_batch * h.psi.size):
            for _ in setup.steps("game steps", steps, h.first, layers + critic.layers):
                batch = next(stream)
                residual, features = batch.residual(h), gated(critic, batch.instrument)
                variance = self._variance(residual.detach())
                test = 2 * (features @ ridge_regression(features, CRITIC_RIDGE, variance)(residual[..., None]))[..., 0]
                payoff = (test * residual - test.square() * variance / 4).mean(1)
                # In units of the residuals' spread, so that the gradients keep their size as those shrink.
                spread = residual.detach().square().mean(1).clamp(min=1e-16).sqrt()
                gradients = torch.autograd.grad((payoff / spread).sum(), layers + critic.layers)
                minimiser.step(gradients[: len(layers)])
                maximiser.step(gradients[len(layers) :])
                losses.append(payoff.detach())

        fits = []
        for index, (own, curve) in enumerate(zip(setups, loss_curves(losses, len(setups)), strict=True)):
            function = h.member(index)
            last = own.last_layer(function, function.raw)
            instruments = own.instruments(last, critic.member(index).hidden, self.novelty)
            ridges = self.ridge1, self.ridge2
            fits.append(closing_solve(own, last, instruments, ridges, curve, self._variance(last.residual)))
        return fits


@dataclass(frozen=True, kw_only=True)
class AGMM(DeepGMM):
    """DeepGMM's game and settings, with the penalty E[g(z)^2]."""

    name: ClassVar[str] = "agmm"

    def _variance(self, residual: Tensor) -> Tensor:
        return torch.ones_like(residual)
