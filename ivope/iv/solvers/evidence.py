"""Ridges and kernel lengths chosen from the data.

Whitened moments b are taken to be M theta plus even noise, with theta drawn from the ridge's prior. Their marginal
likelihood is the sum of each moment's score when it is held out and predicted from those before it. It is steadier than
any one split.
"""

import torch
from torch import Tensor

from ivope.iv.features.dense import Kernel
from ivope.iv.solvers.two_stage import Moments
from ivope.numerics.kmeans import k_means

SEARCH_CENTRES = 120
# The spread of the prior on the logarithms of the lengths.
LENGTH_SPREAD = 1.5
# A moment counts as evidence if stage 1's ridge leaves it this share of its weight.
KEPT_SHARE = 0.2
LEAST_MOMENTS = 12


def kernel_lengths(
    points: Tensor, targets: Tensor, test_functions: Tensor | None, weight: Tensor
) -> tuple[Tensor, float]:
    """A length for each column of `points`, and the ridge on one row, for rows in random order.

    With orthonormal `test_functions`, only the moments of the targets `[n, k]` with them are predicted.
    """
    points, centres = points.double(), k_means(points, min(SEARCH_CENTRES, len(points) // 4)).double()
    weight = weight.double()[:, None] / weight.double().mean()
    identity = torch.eye(len(centres), dtype=torch.float64, device=points.device)

    def seen(columns: Tensor) -> Tensor:
        centred = (columns - (weight * columns).mean(0)) * weight.sqrt()
        return centred if test_functions is None else test_functions.T @ centred

    observed = seen(targets.double())
    logs = points.new_zeros(points.shape[1] + 1).requires_grad_()

    def settings() -> tuple[Tensor, Tensor]:
        return logs[1:].clamp(-4, 5).exp() * points.shape[1] ** 0.5, (3 * logs[0].clamp(max=5)).exp() + 1e-7

    def negative_log_likelihood() -> Tensor:
        optimizer.zero_grad()
        lengths, ridge = settings()
        kernel = Kernel(centres, lengths, smooth=True)
        root = torch.linalg.cholesky(kernel(centres) + 1e-7 * identity)
        design = torch.linalg.solve_triangular(root, seen(kernel(points)).T, upper=False)
        factor = torch.linalg.cholesky(design @ design.T / ridge + identity)
        theta = torch.cholesky_solve(design @ observed, factor) / ridge
        misfit = (observed - design.T @ theta).square().sum(0) + ridge * theta.square().sum(0) + 1e-12
        each = len(observed) / 2 * misfit.log() + factor.diagonal().log().sum()
        value = each.sum() + (logs[1:] / LENGTH_SPREAD).square().sum() / 2 + logs[0].square() / 50
        value.backward()
        return value.detach()

    optimizer = torch.optim.LBFGS(
        [logs], max_iter=15, max_eval=20, tolerance_change=0.02, line_search_fn="strong_wolfe"
    )
    optimizer.step(negative_log_likelihood)
    lengths, ridge = settings()
    return lengths.detach().float(), float(ridge.detach())


def stage2_ridge(sums: Moments, ridge1: float, noise: float, doubt: float = 0.0) -> float:
    """`likeliest_ridge` for `two_stage.solve`, with one class and one output."""
    gram, columns = sums.gram[0], torch.cat([sums.cross[0, :, 1:], sums.response.T], 1)
    mean = gram[1:, :1] / gram[0, 0]
    variance, axes = torch.linalg.eigh(gram[1:, 1:] - mean * gram[:1, 1:])
    kept = variance / (variance + ridge1) > KEPT_SHARE
    whitened = (axes[:, kept] / variance[kept].sqrt()).T @ (columns[1:] - mean * columns[:1])
    return likeliest_ridge(whitened[:, :-1], whitened[:, -1], noise, doubt)


def likeliest_ridge(design: Tensor, outcome: Tensor, noise: float, doubt: float = 0.0) -> float:
    """A finite ridge must beat theta = 0 by `doubt` nats. Few moments lean on `noise`, a rough variance."""
    if not design.numel():
        return 1e6
    strengths, turn = torch.linalg.eigh(design @ design.T)
    squares = (turn.T @ outcome).square()
    ridges = torch.logspace(4, -10, 57, dtype=torch.float64, device=design.device) * strengths[-1].clamp(min=1e-12)
    spreads = 1 + strengths.clamp(min=0) / ridges[:, None]
    imagined = max(0, LEAST_MOMENTS - len(squares))
    misfit = (squares / spreads).sum(1) + imagined * noise + 1e-300
    losses = ((len(squares) + imagined) * misfit.log() + spreads.log().sum(1)) / 2
    losses[0] -= doubt
    return float(ridges[losses.argmin()])
