"""Two-stage ridge regression on fixed features, from moments that one pass over the rows accumulates."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from ivope.iv.features.dense import Features
from ivope.iv.fit import Fit
from ivope.iv.scaled import Scaled
from ivope.numerics.chunks import Function, in_chunks

LEVEL_WEIGHT = 100.0
# Differences between outputs bear this many times the ridge, so that a rare output leans on the others.
CONTRAST = 10.0


@dataclass(frozen=True, eq=False)
class Moments:
    """Weighted means over rows, in float64. Z has F columns for each class, and X has G for each output.

    Attributes:
        gram: Z'Z, which is block diagonal, `[classes, F, F]`.
        cross: Z'X `[classes, F, outputs * G]`.
        response: Z'y `[classes, F]`.
        target: the target's mean features `[outputs * G]`.
    """

    gram: Tensor
    cross: Tensor
    response: Tensor
    target: Tensor


def class_chunks(scaled: Scaled, size: int = 2048) -> list[tuple[int, Tensor]]:
    """Row numbers in chunks, each of one instrument class."""
    classes = scaled.problem.classes
    by_class = np.split(np.argsort(classes, kind="stable"), np.cumsum(np.bincount(classes))[:-1])
    return [
        (label, part)
        for label, rows in enumerate(by_class)
        if len(rows)
        for part in torch.from_numpy(rows).to(scaled.device).split(size)
    ]


@torch.no_grad()
def moments(
    scaled: Scaled,
    features: Function,
    instruments: Function,
    y: Tensor | None = None,
    gram_weight: Tensor | None = None,
) -> Moments:
    """`y` replaces the problem's outcome, and `gram_weight` `[n]` multiplies the rows of Z'Z alone."""
    y = scaled.y if y is None else y
    classes, outputs = scaled.instrument.coefficients.shape[1], scaled.problem.outputs
    height, width = instruments(scaled.instrument.points[:1]).shape[1], features(scaled.target.points[:1]).shape[1]
    gram = torch.zeros(classes, height, height, dtype=torch.float64, device=scaled.device)
    response, cross = gram.new_zeros(classes, height), gram.new_zeros(classes, height, outputs, width)
    # Then the first term's block of Z'X is the block of Z'Z.
    reuse_gram = scaled.instrument is scaled.stencil[0] and features is instruments and gram_weight is None
    for label, rows in class_chunks(scaled):
        z = instruments(scaled.instrument.points[rows])
        weighted = z * (scaled.weight[rows, None] / len(scaled))
        block = (weighted if gram_weight is None else weighted * gram_weight[rows, None]).T @ z
        gram[label] += block
        response[label] += y[rows] @ weighted
        if reuse_gram:
            cross[label, :, label] += block
        for points, coefficients in scaled.stencil[reuse_gram:]:
            _add_products(cross[label], weighted, features(points[rows]), coefficients[rows])
    return Moments(gram, cross.flatten(2), response, mean_features(scaled, features))


def _add_products(total: Tensor, weighted: Tensor, features: Tensor, coefficients: Tensor) -> None:
    """total[:, a] += weighted' @ (coefficients[:, a] * features), for each output a."""
    if features.shape[1] < 128:
        total += (weighted.T @ (coefficients[:, :, None] * features[:, None]).flatten(1)).view_as(total)
        return
    # Most rows put one shared coefficient on all outputs but one, so wide products are cheaper in two parts.
    common = coefficients.gather(1, coefficients.abs().argmin(1, keepdim=True))

    def product(column: Tensor) -> Tensor:
        rows = column.nonzero()[:, 0]
        return weighted[rows].T @ (column[rows, None] * features[rows])

    total += product(common[:, 0])[:, None]
    for output, column in enumerate((coefficients - common).T):
        total[:, output] += product(column)


def mean_features(scaled: Scaled, features: Function) -> Tensor:
    parts = zip(scaled.target.points.split(4096), scaled.target.coefficients.split(4096), strict=True)
    total = torch.stack([(coefficients.T @ features(points)).double() for points, coefficients in parts]).sum(0)
    return total.flatten() / len(scaled.target.points)


@dataclass(frozen=True, eq=False)
class Solution:
    """Coefficients `[G, outputs]`, the loss before and after, and the adjoint's coefficients `[classes, F]`."""

    coefficients: Tensor
    losses: tuple[float, ...]
    dual: Tensor | None

    def adjoint(self, scaled: Scaled, instruments: Features) -> np.ndarray | None:
        """See `Fit.adjoint`."""
        if self.dual is None:
            return None
        by_class = in_chunks(instruments.times(self.dual.T), scaled.instrument.points)
        return ((by_class * scaled.instrument.coefficients).sum(1) * scaled.importance).double().cpu().numpy()


def solve(sums: Moments, outputs: int, ridge1: float, ridge2: float) -> Solution:
    """Minimises the stage-2 loss, m'(Z'Z + ridge1)^-1 m + ridge2 |theta|^2, where m = Z'(y - X theta).

    Column 0 of both feature maps is the constant. Its common level is not penalised, and the squared mean residual
    joins the loss with a heavy weight: the constant's stencil can be tiny, so a fit that trades the mean residual for
    local ones shifts h by far more.
    """
    classes, height, columns = sums.cross.shape
    width = columns // outputs

    def identity(size: int) -> Tensor:
        return torch.eye(size, dtype=torch.float64, device=sums.gram.device)

    total = sums.gram[:, 0, 0].sum()
    stage1 = sums.gram + ridge1 * total / classes * identity(height)
    variance, axes = torch.linalg.eigh(stage1)
    root = axes.mT * variance.clamp(min=1e-9 * float(variance.max())).rsqrt()[..., None]
    level = (LEVEL_WEIGHT / total).sqrt()
    design = torch.cat([(root @ sums.cross).flatten(0, 1), level * sums.cross[:, 0].sum(0, keepdim=True)])
    outcome = torch.cat([(root @ sums.response[..., None]).flatten(), level * sums.response[:, 0].sum(0, keepdim=True)])

    differences = CONTRAST * (identity(outputs) - 1 / outputs)
    ridge = torch.kron(differences + 1 / outputs, identity(width))
    ridge[::width, ::width] = differences
    hessian = design.T @ design + ridge2 / (outputs * total) * ridge
    hessian.diagonal().add_(1e-14 * hessian.diagonal().max())
    factor = torch.linalg.cholesky(hessian)
    theta, direction = torch.cholesky_solve(torch.stack([design.T @ outcome, sums.target], 1), factor).T

    pull = design @ direction
    dual = (root.mT @ pull[:-1].view(classes, height, 1))[..., 0]
    dual[:, 0] += level * pull[-1]
    losses = float(outcome.square().sum()), float((outcome - design @ theta).square().sum())
    return Solution(theta.view(outputs, width).T.float(), losses, dual.float())


def linear_fit(scaled: Scaled, solution: Solution, features: Features, instruments: Features) -> Fit:
    function = scaled.in_caller_units(features.times(solution.coefficients))
    return Fit(function, solution.losses, solution.adjoint(scaled, instruments))
