"""Deep IV (Hartford et al. 2017): learn the treatment's density given z, then fit h against draws from it.

The loss is E[(E[d | z])^2]. The product of the residuals at two independent draws is unbiased for it.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import ClassVar

import torch
from torch import Tensor

from ivope import progress
from ivope.errors import InputError
from ivope.iv.estimator import Estimator
from ivope.iv.fit import Fit
from ivope.iv.last_layer import LastLayer
from ivope.iv.optimizers import Soap
from ivope.iv.scaled import Scaled, gathered, row_sampler
from ivope.iv.temporal import loss_curves, temporal_networks
from ivope.iv.two_stage import LEVEL_WEIGHT, Solution
from ivope.iv.whitening import chunks


@dataclass(frozen=True, kw_only=True)
class DeepIV(Estimator):
    """Temporal-difference steps on the draws, steps on the product loss, then its exact minimum over the last layer.

    Attributes:
        draws: rows drawn from the log, each with two treatments drawn from the density.
        steps: updates of h.
        warm_share: the share of them that are temporal-difference steps on the draws, where the problem allows those.
        batch, rate: for those steps. The rest use `product_batch` and `product_rate`.
        width: of the hidden layers.
        ridge: the penalty on the last layer in the closing solve, on standardised features.
    """

    name: ClassVar[str] = "deepiv"

    draws: int = 131_072
    steps: int = 2500
    warm_share: float = 0.98
    batch: int = 256
    rate: float = 0.01
    product_batch: int = 2048
    product_rate: float = 1e-4
    width: int = 64
    ridge: float = 1e-2

    def _fit_scaled(self, problems: Sequence[Scaled], generator: torch.Generator, seed: int) -> list[Fit]:
        pairs = [self._drawn(scaled, generator, seed) for scaled in problems]
        first, second = zip(*pairs, strict=True)
        warm = round(self.steps * self.warm_share) if problems[0].problem.anchored else 0
        networks, _ = temporal_networks(first, self.width, warm, self.batch, self.rate, generator)
        optimizer, losses = Soap(networks.layers, self.product_rate if warm else self.rate, self.steps - warm), []
        for _ in progress.steps("steps against draws", self.steps - warm):
            rows = [torch.randint(len(first[0]), (self.product_batch,), generator=generator, device=generator.device)]
            one, other = (next(gathered(side, rows * len(side), self.product_batch)) for side in (first, second))
            loss = (one.residual(networks) * other.residual(networks)).mean(1)
            optimizer.descend(loss.sum())
            losses.append(loss.detach())
        curves = loss_curves(losses, len(problems))
        return [
            self._finish(LastLayer.of(first[i], networks.member(i)), second[i], curves[i]) for i in range(len(pairs))
        ]

    def _drawn(self, scaled: Scaled, generator: torch.Generator, seed: int) -> list[Scaled]:
        redraw = scaled.problem.redraw
        if redraw is None:
            raise InputError("deepiv needs a problem that can draw new treatments, such as one from ivope.to_iv")
        count = min(self.draws, 16 * len(scaled), 2**25 // scaled.problem.instrument.points.values.shape[1])
        rows = row_sampler(scaled.weight, generator)(count).cpu().numpy()
        return [Scaled.of(redraw(rows, seed, generator), scaled.device, units=scaled) for _ in range(2)]

    @torch.no_grad()
    def _finish(self, last: LastLayer, second: Scaled, losses: list[float]) -> Fit:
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
        factor = torch.linalg.cholesky(form[1:, 1:] + self.ridge / outputs * penalty)
        change = torch.cholesky_solve(form[1:, :1], factor).view(outputs, width)
        return last.fit(Solution(change.T.float(), (), None), last.features, losses)


def _augmented(side: LastLayer, part: slice) -> Tensor:
    """The residual, then the stencil of the last layer's features, for some rows."""
    terms = [weights[part, :, None] * side.features(points[part])[:, None] for points, weights in side.scaled.stencil]
    return torch.cat([side.residual[part, None], torch.stack(terms).sum(0).flatten(1)], 1)
