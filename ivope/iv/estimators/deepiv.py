"""Deep IV (Hartford et al. 2017): learn the treatment's density given z, then fit h against draws from it.

The loss is E[(E[d | z])^2]. The product of the residuals at two independent draws is unbiased for it.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import ClassVar

import torch
from torch import Tensor

from ivope.errors import InputError
from ivope.iv.features.last_layer import LastLayer
from ivope.iv.fit import Fit
from ivope.iv.scaled import Scaled, gathered
from ivope.iv.solvers.temporal import loss_curves
from ivope.iv.solvers.training import MARGIN, NetworkEstimator, Start
from ivope.iv.solvers.two_stage import LEVEL_WEIGHT, Solution
from ivope.nn.optimizers import Soap
from ivope.numerics.chunks import chunks
from ivope.numerics.sampling import row_sampler


@dataclass(frozen=True, kw_only=True)
class DeepIV(NetworkEstimator):
    """A warm start, steps on the product loss, then its exact minimum over the last layer.

    Attributes:
        draws: rows drawn from the data, each with two treatments drawn from the density.
        product_batch, product_rate: for steps on the product loss.
        ridge: the penalty on the last layer in the closing solve, on standardised features.
    """

    name: ClassVar[str] = "deepiv"

    warm_share: float = 0.98
    draws: int = 131_072
    product_batch: int = 2048
    product_rate: float = 1e-4
    ridge: float | None = None

    def _fit_scaled(self, problems: Sequence[Scaled], generator: torch.Generator, seed: int) -> list[Fit]:
        pairs = [self._drawn(scaled, generator, seed) for scaled in problems]
        first, second = zip(*pairs, strict=True)
        start = self.started(first if problems[0].problem.anchored else problems, generator)
        networks, losses = start.networks, []
        optimizer = Soap(networks.layers, self.product_rate if start.warm else self.rate / 3, start.rounds)
        for _ in start.steps("steps against draws"):
            rows = [torch.randint(len(first[0]), (self.product_batch,), generator=generator, device=generator.device)]
            one, other = (next(gathered(side, rows * len(side), self.product_batch)) for side in (first, second))
            loss = (one.residual(networks) * other.residual(networks)).mean(1)
            optimizer.descend(loss.sum())
            losses.append(loss.detach())
        curves = loss_curves(losses, len(problems))
        lasts = [LastLayer.of(scaled, networks.member(index)) for index, scaled in enumerate(first)]
        return [self._finish(start, *own) for own in zip(lasts, second, curves, strict=True)]

    def _drawn(self, scaled: Scaled, generator: torch.Generator, seed: int) -> list[Scaled]:
        redraw = scaled.problem.redraw
        if redraw is None:
            raise InputError("deepiv needs a problem that can draw new treatments, such as one from ivope.to_iv")
        count = min(self.draws, 16 * len(scaled), 2**25 // scaled.problem.stencil[0].points.values.shape[1])
        rows = row_sampler(scaled.weight, generator)(count).cpu().numpy()
        return [Scaled.of(redraw(rows, seed, generator), scaled.device, units=scaled) for _ in range(2)]

    @torch.no_grad()
    def _finish(self, start: Start, last: LastLayer, second: Scaled, losses: list[float]) -> Fit:
        """Minimises the same loss exactly over the last layer, with the mean residual weighted as in two stages."""
        sides = last, replace(last, scaled=second, residual=second.residual(last.network))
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

        if self.ridge or not start.plain:
            return last.fit(solution(self.ridge or 0.01), last.features, losses)
        judge, solutions = start.judge(), [solution(10.0**power) for power in range(3, -6, -1)]
        scores = [judge(last.changed(own)) for own in solutions]
        least, noise = min(scores)
        chosen = next(own for own, score in zip(solutions, scores, strict=True) if score[0] <= least + MARGIN * noise)
        return last.fit(chosen, last.features, losses)


def _augmented(side: LastLayer, part: slice) -> Tensor:
    """The residual, then the stencil of the last layer's features, for some rows."""
    terms = [weights[part, :, None] * side.features(points[part])[:, None] for points, weights in side.scaled.stencil]
    return torch.cat([side.residual[part, None], torch.stack(terms).sum(0).flatten(1)], 1)
