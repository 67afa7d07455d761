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
from ivope.iv.features.learned import Structural, gated, with_gates
from ivope.iv.fit import Fit
from ivope.iv.scaled import batches
from ivope.iv.setups.setup import Setup
from ivope.iv.solvers.temporal import loss_curves
from ivope.nn.networks import Networks
from ivope.nn.optimizers import OptimisticAdam, Soap
from ivope.numerics.threads import threads_for

RATE = 0.03
CRITIC_FEATURES = 64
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
        h, steps = self.started(setups, generator)
        size = CRITIC_FEATURES // (1 + setups[0].problem.exogenous)
        critic = with_gates(self.networks(setups, generator, of_z=True, features=size), generator)
        curves, fits = loss_curves(self._play(setups, h, critic, steps, generator), len(setups)), []
        for index, setup in enumerate(setups):
            function, ridges = h.member(index), (self.ridge1, self.ridge2)
            last = setup.last_layer(function, function.raw)
            instruments = setup.instruments(last, critic.member(index).hidden, self.novelty)
            fits.append(closing_solve(setup, last, instruments, ridges, curves[index], self._variance(last.residual)))
        return fits

    def _play(
        self, setups: Sequence[Setup], h: Structural, critic: Networks, steps: int, generator: torch.Generator
    ) -> list[Tensor]:
        """Returns each step's payoffs."""
        setup, layers, payoffs = setups[0], [*h.layers, h.u], []
        minimiser = Soap(layers, self.own_rate(h, self.game_rate, RATE), steps)
        maximiser = OptimisticAdam(critic.layers, -self.critic_rate, steps)
        stream = batches([own.training for own in setups], self.game_batch, generator)
        with threads_for(self.game_batch * h.psi.size):
            for _ in setup.steps("game steps", steps, h.first, layers + critic.layers):
                batch = next(stream)
                residual = batch.residual(h)
                with torch.no_grad():  # h's features of z itself are test functions too
                    known = list(map(h.treatment_features, batch.stencil[: setup.problem.exogenous]))
                    variance = self._variance(residual)
                features = torch.cat([gated(critic, batch.instrument), *known], 2)
                g = 2 * (features @ ridge_regression(features, CRITIC_RIDGE, variance)(residual[..., None]))[..., 0]
                payoff = (g * residual - g.square() * variance / 4).mean(1)
                # In units of the residuals' spread, so that the gradients keep their size as those shrink.
                spread = residual.detach().square().mean(1).clamp(min=1e-16).sqrt()
                gradients = torch.autograd.grad((payoff / spread).sum(), layers + critic.layers)
                minimiser.step(gradients[: len(layers)])
                maximiser.step(gradients[len(layers) :])
                payoffs.append(payoff.detach())
        return payoffs


@dataclass(frozen=True, kw_only=True)
class AGMM(DeepGMM):
    """DeepGMM's game and settings, with the penalty E[g(z)^2]."""

    name: ClassVar[str] = "agmm"

    def _variance(self, residual: Tensor) -> Tensor:
        return torch.ones_like(residual)
