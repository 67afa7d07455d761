"""Deep IV (Hartford et al. 2017): learn the treatment's density given z, then fit h against draws from it.

The loss is E[(E[d | z])^2]. The product of the residuals at two independent draws is unbiased for it.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import ClassVar

import torch
from torch import Tensor

from ivope.iv.estimators.network import ObjectiveEstimator
from ivope.iv.fit import Fit
from ivope.iv.scaled import Scaled, gathered
from ivope.iv.setups.setup import Setup
from ivope.iv.solvers.last_layer import LastLayer
from ivope.iv.solvers.temporal import loss_curves
from ivope.iv.solvers.two_stage import Solution
from ivope.nn.optimizers import Soap
from ivope.numerics.chunks import chunks
from ivope.numerics.sampling import row_sampler
from ivope.numerics.threads import threads_for

RATE = 0.02
# On the squared mean residual. This loss has no instruments to keep it from trading that for local residuals.
LEVEL_WEIGHT = 1e5


@dataclass(frozen=True, kw_only=True)
class DeepIV(ObjectiveEstimator):
    """Steps on the product loss, then its exact minimum over the last layer.

    Attributes:
        draws: rows drawn from the data, each with two treatments drawn from the density.
        product_batch, product_rate: for steps on the product loss.
        ridge: the penalty on the last layer in the closing solve, on standardised features.
    """

    name: ClassVar[str] = "deepiv"
    usual_steps: ClassVar[int] = 500

    draws: int = 131_072
    product_batch: int = 1024
    product_rate: float | None = None
    ridge: float | None = None

    def _fit(self, setups: Sequence[Setup], generator: torch.Generator) -> list[Fit]:
        sides = list(zip(*(self._drawn(setup, generator) for setup in setups), strict=True))
        (h, steps), losses, size = self.started(setups, generator), [], self.product_batch
        layers = [*h.layers, h.u]
        optimizer = Soap(layers, self.own_rate(h, self.product_rate, RATE), steps)
        with threads_for(size * h.psi.size):
            for _ in setups[0].steps("steps against draws", steps, h.first, layers):
                rows = [torch.randint(len(sides[0][0]), (size,), generator=generator, device=generator.device)]
                one, other = (next(gathered(side, rows * len(side), size)) for side in sides)
                loss = (one.residual(h) * other.residual(h)).mean(1)
                optimizer.descend(loss.sum())
                h.shrink(setups[0].weight_decay * optimizer.last_rate / 2)
                losses.append(loss.detach())
        fits = []
        for index, (setup, curve) in enumerate(zip(setups, loss_curves(losses, len(setups)), strict=True)):
            function = h.member(index)
            last = setup.last_layer(function, function.raw)
            lasts = [replace(last, scaled=side[index], residual=side[index].residual(function)) for side in sides]
            fits.append(self._closing_solve(setup, lasts[0], lasts[1], curve))
        return fits

    def _drawn(self, setup: Setup, generator: torch.Generator) -> list[Scaled]:
        """The same rows twice, with independent treatments."""
        count = min(self.draws, 16 * max(len(setup.problem.y), 1000), 2**25 // setup.scaled.stencil[0].points.shape[1])
        rows = row_sampler(setup.scaled.weight, generator)(count)
        return [setup.redrawn(rows, generator) for _ in range(2)]

    @torch.no_grad()
    def _closing_solve(self, setup: Setup, last: LastLayer, twin: LastLayer, losses: list[float]) -> Fit:
        """Minimises the same loss exactly over the last layer, with the mean residual all but held at 0."""
        sides, second = (last, twin), twin.scaled
        sums = mean = second.y.new_zeros((), dtype=torch.float64)
        for part in chunks(len(second), 256):
            one, other = (_augmented(side, part) for side in sides)
            sums, mean = sums + (one.T @ other).double(), mean + (one + other).sum(0).double() / (2 * len(second))
        # Noise can make the product's curvature negative, and the loss would then have no minimum.
        curvature, axes = torch.linalg.eigh((sums + sums.T) / (2 * len(second)))
        form = (axes * curvature.abs()) @ axes.T + LEVEL_WEIGHT * torch.outer(mean, mean)
        outputs = second.problem.outputs
        width = (len(form) - 1) // outputs
        penalty = torch.eye(len(form) - 1, dtype=form.dtype, device=form.device)
        penalty[::width, ::width] -= 1 / outputs  # the common level is free

        def solution(ridge: float) -> Solution:
            factor = torch.linalg.cholesky(form[1:, 1:] + ridge / outputs * penalty)
            return Solution(torch.cholesky_solve(form[1:, :1], factor).view(outputs, width).T.float(), (), None)

        ridge = self.ridge or setup.best_ridge(lambda ridge: last.changed(solution(ridge)))
        return last.fit(solution(ridge), last.features, losses)


def _augmented(side: LastLayer, part: slice) -> Tensor:
    """The residual, then the stencil of the last layer's features, for some rows."""
    terms = [weights[part, :, None] * side.features(points[part])[:, None] for points, weights in side.scaled.stencil]
    return torch.cat([side.residual[part, None], torch.stack(terms).sum(0).flatten(1)], 1)
