"""Row weights that concentrate a fit where its target looks.

Any weight that is a function of z leaves the moment condition true, so it changes where a fit spends its capacity and
not what it estimates. The best weight is the adjoint; in policy evaluation, the policy's visits over the log's.
"""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from ivope.iv.features.dense import Features, nystrom, orthonormal
from ivope.iv.problem import Problem
from ivope.iv.scaled import Part, Scaled
from ivope.numerics.chunks import chunks, floats, in_chunks
from ivope.numerics.sampling import spread_rows

PILOT_ROWS = 60_000
PILOT_CENTRES = 160
PILOT_RIDGE = 2e-3
ROUNDS = 5
FOCUSED_SHARE = 0.9
MOST_RATIO = 30.0
LEAST_EFFECTIVE_ROWS = 3000


def prepared(problem: Problem, device: torch.device) -> Scaled:
    """The problem in standard units, focused if it is anchored. All estimators share it."""

    def prepare() -> Scaled:
        scaled = Scaled.of(problem, device)
        if not problem.anchored:
            return scaled
        ratio = visit_ratio(scaled, scaled.stencil[1:], scaled.target.points)
        floor = (1 - FOCUSED_SHARE) * _preference(scaled)
        return scaled.emphasised(_tempered(FOCUSED_SHARE * ratio + floor, scaled.weight))

    return problem.derived(device, prepare)


@torch.no_grad()
def visit_ratio(scaled: Scaled, others: Sequence[Part], target_points: Tensor) -> Tensor:
    """Non-negative weights `[n]`: the problem's `preference` among classes, times a pilot adjoint over points.

    The adjoint is for the stencil of the instrument and `others`. With no others it is the density of `target_points`
    over the instrument's. Each round solves for it under the weights so far, on kernel features, and multiplies it in.
    """
    problem, points = scaled.problem, scaled.instrument.points
    rows = torch.from_numpy(spread_rows(len(scaled), PILOT_ROWS)).to(scaled.device)
    features = problem.instrument.points.derived(("pilot", scaled.device), lambda: _pilot_features(points))
    preference = _preference(scaled)
    base = (scaled.weight * preference)[rows]

    z = problem.instrument.points.derived(("pilot rows", scaled.device), lambda: in_chunks(features, points[rows]))
    x = z.clone() if others else z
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


def _preference(scaled: Scaled) -> Tensor:
    given = scaled.problem.preference
    return torch.ones_like(scaled.weight) if given is None else floats(given, scaled.device)


def _pilot_features(points: Tensor) -> Features:
    sample = points[np.random.default_rng(0).integers(len(points), size=40 * PILOT_CENTRES)]
    count = max(2, min(PILOT_CENTRES, len(points) // 100))
    return orthonormal(nystrom(sample, count).raw, points, count + 1)


def _floored(ratio: Tensor) -> Tensor:
    return FOCUSED_SHARE * ratio + 1 - FOCUSED_SHARE


def _refined(ratio: Tensor, step: Tensor) -> Tensor:
    return (_floored(ratio) * step).clamp(0, MOST_RATIO)


def _tempered(ratio: Tensor, weight: Tensor) -> Tensor:
    """Mixes in even weights: a little so that every row counts, and more until enough rows count."""
    ratio = ratio / (ratio * weight).mean().clamp(min=1e-12)
    wanted = min(LEAST_EFFECTIVE_ROWS, len(ratio) / 2)
    variance = float((weight * (ratio - 1).square()).mean())
    kept = min(0.98, ((len(ratio) / wanted - 1) / max(variance, 1e-12)) ** 0.5)
    mixed = kept * ratio + 1 - kept
    return mixed / (mixed * weight).mean()
