"""Row weights that concentrate a fit where its target looks.

Any weight that is a function of z leaves the moment condition true, so it changes where a fit spends its capacity and
not what it estimates. The best weight is the adjoint; in policy evaluation, the policy's visits over the log's.
"""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from ivope.iv.features.dense import Features, nystrom, orthonormal
from ivope.iv.scaled import Part, Scaled
from ivope.numerics.chunks import chunks, in_chunks
from ivope.numerics.sampling import spread_rows

PILOT_ROWS = 60_000
PILOT_CENTRES = 160
PILOT_RIDGE = 2e-3
ROUNDS = 5
RATIO_SHARE = 0.9
MOST_RATIO = 30.0
LEAST_EFFECTIVE_ROWS = 3000


def importance_weights(scaled: Scaled, ratio: Tensor, preference: Tensor | float = 1.0) -> Tensor:
    """`ratio` `[n]` mixed with even weights: a little so that every row counts, and more until enough rows count."""
    ratio, weight = RATIO_SHARE * ratio + (1 - RATIO_SHARE) * preference, scaled.weight
    ratio = ratio / (ratio * weight).mean().clamp(min=1e-12)
    wanted = min(LEAST_EFFECTIVE_ROWS, len(ratio) / 2)
    variance = float((weight * (ratio - 1).square()).mean())
    kept = min(0.98, ((len(ratio) / wanted - 1) / max(variance, 1e-12)) ** 0.5)
    mixed = kept * ratio + 1 - kept
    return mixed / (mixed * weight).mean()


@torch.no_grad()
def visit_ratio(scaled: Scaled, others: Sequence[Part], target_points: Tensor, preference: Tensor) -> Tensor:
    """Non-negative weights `[n]`: a `preference` among classes, times a pilot estimate of the adjoint over points.

    The adjoint is for the stencil of the instrument and `others`. Each round solves for it under the weights so far, on
    kernel features, and multiplies it in.
    """
    points = scaled.instrument.points
    rows = torch.from_numpy(spread_rows(len(scaled), PILOT_ROWS)).to(scaled.device)
    features, base = _pilot_features(points), (scaled.weight * preference)[rows]
    z = in_chunks(features, points[rows])
    x = z.clone()
    for other, coefficients in others:
        for part in chunks(len(rows), 256):
            x[part].addcmul_(features(other[rows[part]]), coefficients[rows[part]].sum(1, keepdim=True))
    target = in_chunks(features, target_points[spread_rows(len(target_points), 5000)]).mean(0).double()
    ridge = PILOT_RIDGE * torch.eye(len(target), dtype=torch.float64, device=scaled.device)
    ridge[0, 0] = 0
    ratio, duals = torch.ones_like(base), []
    for _ in range(ROUNDS if base.any() else 0):
        weight = base * _floored(ratio)
        weight /= weight.sum()
        cross = sum(((x[part] * weight[part, None]).T @ z[part]).double() for part in chunks(len(rows), 512))
        dual = (torch.linalg.pinv(cross + ridge) @ target).float()
        mean = (weight * (z @ dual).clamp(min=0)).sum() * (base * _floored(ratio)).sum() / base.sum()
        if not mean > 0:
            break
        duals.append(dual / mean)
        ratio = _refined(ratio, z @ duals[-1])

    ratio = torch.ones_like(preference)
    if duals:
        for step in in_chunks(features.times(torch.stack(duals, 1)), points).T:
            ratio = _refined(ratio, step)
    return ratio * preference


def _pilot_features(points: Tensor) -> Features:
    sample = points[np.random.default_rng(0).integers(len(points), size=40 * PILOT_CENTRES)]
    count = max(2, min(PILOT_CENTRES, len(points) // 100))
    return orthonormal(nystrom(sample, count).raw, points, count + 1)


def _floored(ratio: Tensor) -> Tensor:
    return RATIO_SHARE * ratio + 1 - RATIO_SHARE


def _refined(ratio: Tensor, step: Tensor) -> Tensor:
    return (_floored(ratio) * step).clamp(0, MOST_RATIO)
