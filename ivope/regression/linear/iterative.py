"""A linear regression by one of the iterative solvers, stopped by a bound on its distance from the minimiser."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import scipy.sparse
import torch

from ivope.errors import InputError
from ivope.iv import Rowwise
from ivope.iv.sparse import Epoch, Iterative, PairLoss, Rows, Shards, Sketch, Sparse, Standard, dot, sketch_rows
from ivope.regression.answer import Answer, Linear
from ivope.regression.data.encoding import joined
from ivope.regression.linear.totals import Totals

EPOCHS = 1000
SINGLE_PAIR_EPOCHS = 30
SKETCH_ENTRIES = 4 * 10**7
# A problem with fewer non-zeros is solved more closely in proportion, as that costs next to nothing.
CHEAP_ENTRIES = 10**7
# The flattest directions are the last that moves find, so the least curvature seen is cut to this share.
UNSEEN_FLATNESS = 1 / 10
NO_MINIMUM = (
    "weak instruments: the jackknife loss has no minimum, so the plain one was used, which leans towards plain "
    "regression. Use stronger or fewer instruments, or more rows."
)


def ridge_of(method: Iterative, totals: Totals) -> float:
    """By default none, or what chance alone adds to the curvature if there are too few instruments."""
    needed = totals.instruments < totals.treatments
    return method.ridge or needed * int(totals.x.live.sum()) / totals.effective_rows


def jackknife_share(method: Iterative, totals: Totals) -> float:
    """By default what removes the bias of the spare instruments, to second order (Nagar 1959)."""
    if single_pairs(method):
        return 0.0
    spare = max(totals.instruments - totals.treatments - 1, 0)
    return spare / int(totals.z.live.sum()) if method.jackknife_share is None else method.jackknife_share


def loss_of(method: Iterative, totals: Totals, shards: Shards, device: torch.device) -> PairLoss:
    if device.type != "cpu":
        shards = Shards([_moved(rows, device) for rows in shards.pieces if isinstance(rows, Rows)])
    loss = PairLoss(shards, totals.x.to(device), totals.z.to(device), totals.weight, ridge_of(method, totals))
    share = jackknife_share(method, totals)
    return loss.without_own_pairs(share, totals.y_mean) if share else loss


@dataclass(frozen=True, eq=False)
class Solved:
    """`method` has the settings that were used in the end, and `epoch` is its last."""

    method: Iterative
    epoch: Epoch
    answer: Answer


def solve(
    method: Iterative,
    totals: Totals,
    shards: Shards,
    seed: int,
    device: torch.device,
    watch: Callable[[Linear], bool] | None = None,
) -> Solved:
    """`watch` is shown each epoch's line, and then it alone says when to stop."""
    single = single_pairs(method)
    if single or isinstance(method, Rowwise) or not shards.in_memory:  # steps follow one another, or wait for the disk
        device = torch.device("cpu")
    own, line = totals, totals.line
    if single:
        own, shards, line = _uncentred(method, totals, shards)
    loss, generator = loss_of(method, own, shards, device), method.generator(seed, device)
    loss = replace(loss, ridge=0.0) if single else loss
    most = method.epochs or (SINGLE_PAIR_EPOCHS if single else EPOCHS)
    goal, variance, distance = method.tolerance * min(1, totals.entries / CHEAP_ENTRIES), math.inf, math.inf

    def stop(epoch: Epoch, curve: list[float]) -> bool:
        nonlocal variance, distance
        if watch:
            return watch(line(epoch.theta.cpu().numpy()))
        if loss.jackknife and epoch.flattest < 0:
            return True
        distance = _distance(epoch, totals, loss, variance)
        stalled = len(curve) > 10 and curve[-1] >= curve[-11] and not single
        if distance <= goal or stalled or len(curve) > most:
            variance = epoch.variance()
            distance = _distance(epoch, totals, loss, variance)
        return distance <= goal or stalled

    epoch, curve = method.minimise(loss, partial(_sketch, loss, own, generator), generator, most, stop)
    if loss.jackknife and epoch.flattest < 0:
        plain = solve(replace(method, jackknife_share=0.0), totals, shards, seed, device, watch)
        return replace(plain, answer=replace(plain.answer, flags=[*plain.answer.flags, NO_MINIMUM]))
    converged, flags = distance <= method.tolerance, totals.counting_faults()
    identified = False if flags else None
    if not converged:
        flags.append(
            f"did not converge in {len(curve) - 1} epochs. Raise {type(method).__name__}'s epochs, give it a ridge, "
            "or use 2sls; slow progress can mean that the instruments are weak."
        )
    diagnostics = {"epochs": len(curve) - 1, "distance": distance, "ridge": loss.ridge}
    diagnostics["jackknife_share"] = jackknife_share(method, totals)
    function = line(epoch.theta.cpu().numpy())
    return Solved(method, epoch, Answer(function, flags, [], diagnostics, curve, converged, identified))


def _distance(epoch: Epoch, totals: Totals, loss: PairLoss, variance: float) -> float:
    """The greater of the distance to the minimiser over its norm, and a fifth of that distance in standard errors."""
    ridge = loss.ridge
    # A direction flatter than this is one that chance could have made, and so is not identified anyway.
    least_curvature = ridge + max(totals.instruments - totals.treatments, 1) / totals.effective_rows
    excess = dot(epoch.gradient, epoch.gradient) / min(least_curvature, epoch.flattest or math.inf)
    excess = excess if loss.jackknife else min(excess, epoch.loss)  # only the plain loss is never negative
    if not (size := dot(epoch.theta, epoch.theta)):
        return math.inf if excess else 0.0
    flattest = epoch.flattest * UNSEEN_FLATNESS if 0 < epoch.flattest < math.inf else least_curvature
    relative = excess / max(ridge, flattest) / size
    # Data with no noise at all count as having a little.
    sampling = max(variance, 1e-12 * size) * min(totals.treatments, totals.instruments) / totals.effective_rows
    return math.sqrt(max(relative, excess / (25 * sampling)))


def single_pairs(method: Iterative) -> bool:
    return getattr(method, "sampler", "batches") != "batches"


def _moved(rows: Rows, device: torch.device) -> Rows:
    return Rows(*(part.to(device) for part in rows[:4]))


def _sketch(loss: PairLoss, totals: Totals, generator: torch.Generator) -> Sketch:
    rows = sum(totals.shard_rows)
    wanted = min(sketch_rows(rows), SKETCH_ENTRIES * rows // max(totals.entries, 1))
    samples, sizes = zip(*loss.samples([-(-wanted * own // rows) for own in totals.shard_rows], generator), strict=True)
    sample = samples[0]
    if len(samples) > 1:
        x, z = (Sparse.of(scipy.sparse.vstack([own[k].to_scipy() for own in samples], "csr")) for k in (0, 1))
        sample = Rows(x, z, torch.cat([own.y for own in samples]), torch.cat([own.weight for own in samples]))
        del samples, x, z
        order = torch.randperm(len(sample.y), generator=generator)
        sample = sample.take(order, sample.weight[order])
    return Sketch.of(loss, sample, sum(sizes), generator)


def _uncentred(method: Iterative, totals: Totals, shards: Shards) -> tuple[Totals, Shards, Callable[..., Linear]]:
    """For single pairs, as in the paper: columns are not centred, and the intercept is a column of ones in x and z."""
    rows, layout = shards.pieces[0], totals.layout
    if not isinstance(rows, Rows) or method.ridge:
        raise InputError("the instrument and uniform samplers need rows in memory and take no ridge; use the default")
    ones = np.full((len(rows.y), 1), layout.intercept, np.float32)
    x, z = (Sparse.of(joined([side.to_scipy(), ones])) for side in (rows.x, rows.z))
    shards = Shards([rows._replace(x=x, z=z)])
    own = Totals.of(replace(layout, intercept=False), shards)
    as_given = Standard(totals.x.zeros(), totals.x.zeros() + 1)

    def line(theta: np.ndarray) -> Linear:
        coef = theta * own.x.scale.numpy()
        return replace(totals, x=as_given, y_mean=float(coef[-1])).line(coef[:-1])

    return own, shards, line
