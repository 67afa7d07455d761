"""A linear regression by one of the iterative solvers, stopped by a bound on its distance from the minimiser."""

import itertools
import math
from collections.abc import Iterator
from dataclasses import replace

import numpy as np
import scipy.sparse
import torch

from ivope import progress
from ivope.errors import InputError
from ivope.iv import Epoch, Iterative, PairLoss, Rows, Rowwise, Shards, Sketch, Sparse, dot, sketch_rows
from ivope.regression.answer import Answer, Linear, counting_faults
from ivope.regression.data.encoding import joined
from ivope.regression.linear.totals import Totals

EPOCHS = 1000
SINGLE_PAIR_EPOCHS = 30
SKETCH_ENTRIES = 4 * 10**7
# A problem with fewer non-zeros is solved more closely in proportion, as that costs next to nothing.
CHEAP_ENTRIES = 10**7
# The flattest directions are the last that moves find, so the least curvature seen is cut to this share.
UNSEEN_FLATNESS = 1 / 10


def ridge_of(method: Iterative, totals: Totals) -> float:
    """By default none, or what chance alone adds to the curvature if there are too few instruments."""
    needed = totals.instruments < totals.treatments
    return method.ridge or needed * int(totals.x.live.sum()) / totals.effective_rows


def path(
    method: Iterative, totals: Totals, shards: Shards, seed: int, device: torch.device
) -> Iterator[tuple[Epoch, Linear]]:
    """Endless epochs, each with its coefficients."""
    if single_pairs(method):
        yield from _single_pair_path(method, totals, shards, seed)
        return
    if isinstance(method, Rowwise) or not in_memory(shards):  # their steps follow one another, or wait for the disk
        device = torch.device("cpu")
    if device.type != "cpu":
        shards = Shards([_moved(rows, device) for rows in shards.pieces if isinstance(rows, Rows)])
    loss = PairLoss(shards, totals.x.to(device), totals.z.to(device), totals.weight, ridge_of(method, totals))
    generator = method.generator(seed, device)
    for epoch in method.descent(loss, lambda: _sketch(loss, totals, generator), generator):
        yield epoch, Linear.of(totals, epoch.theta.cpu().numpy())


def solve(method: Iterative, totals: Totals, shards: Shards, seed: int, device: torch.device) -> Answer:
    most = method.epochs or (SINGLE_PAIR_EPOCHS if single_pairs(method) else EPOCHS)
    ridge, curve = 0.0 if single_pairs(method) else ridge_of(method, totals), []
    goal, variance = method.tolerance * min(1, totals.entries / CHEAP_ENTRIES), math.inf
    with progress.stage(f"{method.name} steps") as advance:
        for epoch, linear in itertools.islice(path(method, totals, shards, seed, device), most + 1):  # noqa: B007
            curve.append(epoch.loss)
            advance(1)
            distance = _distance(epoch, totals, ridge, variance)
            stalled = len(curve) > 10 and curve[-1] >= curve[-11] and not single_pairs(method)
            if distance <= goal or stalled or len(curve) > most:
                variance = epoch.variance()
                distance = _distance(epoch, totals, ridge, variance)
            if distance <= goal or stalled:
                break
    converged, flags = distance <= method.tolerance, counting_faults(totals)
    identified = False if flags else None
    if not converged:
        flags.append(
            f"did not converge in {len(curve) - 1} epochs. Raise {type(method).__name__}'s epochs, give it a ridge, "
            "or use 2sls; slow progress can mean that the instruments are weak."
        )
    diagnostics = {"epochs": len(curve) - 1, "distance": distance, "ridge": ridge}
    return Answer(linear, flags, [], diagnostics, curve, converged, identified)


def _distance(epoch: Epoch, totals: Totals, ridge: float, variance: float) -> float:
    """The greater of the distance to the minimiser over its norm, and a fifth of that distance in standard errors."""
    # A direction flatter than this is one that chance could have made, and so is not identified anyway.
    least_curvature = ridge + max(totals.instruments - totals.treatments, 1) / totals.effective_rows
    excess = min(epoch.loss, dot(epoch.gradient, epoch.gradient) / min(least_curvature, epoch.flattest or math.inf))
    if not (size := dot(epoch.theta, epoch.theta)):
        return math.inf if excess else 0.0
    flattest = epoch.flattest * UNSEEN_FLATNESS if 0 < epoch.flattest < math.inf else least_curvature
    relative = excess / max(ridge, flattest) / size
    # Data with no noise at all count as having a little.
    sampling = max(variance, 1e-12 * size) * min(totals.treatments, totals.instruments) / totals.effective_rows
    return math.sqrt(max(relative, excess / (25 * sampling)))


def single_pairs(method: Iterative) -> bool:
    return getattr(method, "sampler", "batches") != "batches"


def in_memory(shards: Shards) -> bool:
    return all(isinstance(piece, Rows) for piece in shards.pieces)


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


def _single_pair_path(method: Iterative, totals: Totals, shards: Shards, seed: int) -> Iterator[tuple[Epoch, Linear]]:
    """As in the paper, columns are not centred, and the intercept is a column of ones in both x and z."""
    rows, layout = shards.pieces[0], totals.layout
    if not isinstance(rows, Rows) or method.ridge:
        raise InputError("the instrument and uniform samplers need rows in memory and take no ridge; use the default")
    ones = np.full((len(rows.y), 1), layout.intercept, np.float32)
    x, z = (Sparse.of(joined([side.to_scipy(), ones])) for side in (rows.x, rows.z))
    shards = Shards([rows._replace(x=x, z=z)])
    own, generator = Totals.of(replace(layout, intercept=False), shards), method.generator(seed, torch.device("cpu"))
    loss = PairLoss(shards, own.x, own.z, own.weight)
    for epoch in method.descent(loss, lambda: _sketch(loss, own, generator), generator):
        coef = (epoch.theta * own.x.scale).numpy()
        yield epoch, Linear(coef[:-1], float(coef[-1] + layout.y_shift - layout.shift @ coef[:-1]))
