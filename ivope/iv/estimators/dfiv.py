"""Deep feature IV (Xu et al. 2021): two-stage ridge regression on learned features.

    stage 1:  V = argmin E |psi - V phi(z)|^2 + ridge |V|^2
    stage 2:  u = argmin E (y - u' (V phi(z) (x) xi(o)))^2 + ridge |u|^2

psi is the stencil of the treatment's features, and xi the features of the covariates o, or 1 if there are none. Both
weights have closed forms. Each is at its own stage's minimum, so only V needs differentiating, and only in stage 2.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor

from ivope.iv.estimators.network import ObjectiveEstimator, closing_solve, ridge_regression
from ivope.iv.features.dense import Features
from ivope.iv.features.learned import Structural, gated, with_gates
from ivope.iv.fit import Fit
from ivope.iv.scaled import Scaled, batches
from ivope.iv.setups.setup import Setup
from ivope.iv.solvers.temporal import loss_curves
from ivope.nn.networks import Networks, OuterProduct, outer, with_constant
from ivope.nn.optimizers import Soap
from ivope.numerics.chunks import Function, in_chunks
from ivope.numerics.sampling import generator_for, row_sampler
from ivope.numerics.threads import threads_for

INSTRUMENT_FEATURES = 32
RATE = 0.01
STAGE1_RIDGE = 1e-4  # in a step


@dataclass(frozen=True, kw_only=True)
class DFIV(ObjectiveEstimator):
    """Two-stage steps on the networks, then both stages solved on all rows.

    Attributes:
        stage_batch, stage_rate: for two-stage steps.
        stage1_updates: updates of the instrument network for each update of the treatment network.
        ridge1, ridge2: each stage's penalty in the closing solve, on standardised features.
        novelty: the size of the instrument network's features there, beside features that are their own instruments.
        instrument_network: as `treatment_network`, for z.
    """

    name: ClassVar[str] = "dfiv"
    usual_steps: ClassVar[int] = 300

    stage_batch: int = 512
    stage_rate: float | None = None
    stage1_updates: int = 2
    ridge1: float | None = None
    ridge2: float | None = None
    novelty: float = 0.01
    instrument_network: torch.nn.Module | None = None

    def _fit(self, setups: Sequence[Setup], generator: torch.Generator) -> list[Fit]:
        h, steps = self.started(setups, generator)
        phi = with_gates(self.networks(setups, generator, of_z=True, features=INSTRUMENT_FEATURES), generator)
        curves, fits = loss_curves(self._train(setups, h, phi, steps, generator), len(setups)), []
        for index, setup in enumerate(setups):
            function = h.member(index)
            last = setup.last_layer(function, function.raw)
            instruments = setup.instruments(last, _instruments(setup.scaled, h, phi.member(index).hidden), self.novelty)
            fits.append(closing_solve(setup, last, instruments, (self.ridge1, self.ridge2), curves[index]))
        return fits

    def _train(
        self, setups: Sequence[Setup], h: Structural, phi: Networks, steps: int, generator: torch.Generator
    ) -> list[Tensor]:
        """Returns each step's stage-2 losses."""
        setup, size, losses = setups[0], self.stage_batch, []
        stage1 = Soap(phi.layers, RATE, steps * self.stage1_updates)
        stage2 = Soap(h.layers, self.own_rate(h, self.stage_rate, RATE), steps)
        stream, exogenous = batches([own.training for own in setups], size, generator), setup.problem.exogenous
        prior, noise = h.u.detach().flatten(1)[..., None].clone(), None
        with threads_for(size * h.psi.size):
            for _ in setup.steps("two-stage steps", steps, h.first, [*h.layers, h.u, *phi.layers]):
                stencil, instrument, y = next(stream)
                terms, xi = list(map(h.treatment_features, stencil)), h.covariate_features(instrument.points)
                psi = sum(terms[1:], terms[0]).detach()
                for _ in range(self.stage1_updates):
                    # Features of z itself are their own instruments.
                    z = torch.cat([gated(phi, instrument), *(term.detach() for term in terms[:exogenous])], 2)
                    regress = ridge_regression(z, STAGE1_RIDGE)
                    predicted = z @ regress(psi)
                    stage1.descend((psi - predicted).square().sum() / size)
                x, y = outer(predicted.detach(), xi), y[..., None]
                noise = y.square().mean(1) if noise is None else noise
                u = prior + ridge_regression(x, setup.step_ridge * noise + 1e-6)(y - x @ prior)
                fitted = x @ u
                error = (y - fitted).detach()
                noise = error.square().mean(1)
                # The loss's slope in the predicted features. Through V, its slope in psi is that projected on z.
                slope = error * (xi.detach() @ u.view_as(h.u).mT)
                slopes = [slope] * exogenous + [z.detach() @ regress(slope)] * (len(terms) - exogenous)
                gain = (fitted * error).sum() + sum((own * term).sum() for own, term in zip(slopes, terms, strict=True))
                stage2.descend(-gain / size)
                h.shrink(setup.weight_decay * stage2.last_rate)
                h.u.data.lerp_(u.view_as(h.u), 0.2)
                losses.append(noise[:, 0])
        return losses


def _instruments(scaled: Scaled, h: Structural, phi: Function) -> Function:
    """Features of z for the closing solve. With covariates they are stage 1's predictions, times xi."""
    if h.xi is None:
        return phi
    rows = row_sampler(scaled.weight, generator_for(0, scaled.device))(min(4 * len(scaled), 50_000))
    z = with_constant(in_chunks(phi, scaled.instrument.points[rows]))
    psi = in_chunks(h.psi.member(0).hidden, h.treatments(scaled.stencil[0].points[rows]))
    weights = ridge_regression(z[None], 1e-6)(psi[None])[0]
    return OuterProduct(Features(phi, weights[1:], weights[0]), h.xi.member(0).hidden, h.covariates, apart=False)
