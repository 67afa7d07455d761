"""`auto` on dense input: the simplest model whose moments hold as well as any other's."""

from dataclasses import replace

import numpy as np
import scipy.special
import torch
from torch import Tensor

from ivope.iv import (
    DFIV,
    HELD_OUT_SHARE,
    KIV,
    MARGIN,
    MOST_HELD_OUT,
    ControlFunction,
    Estimator,
    HeldOut,
    Scaled,
    Settings,
    Shards,
    TwoSLS,
    nystrom,
    violation,
)
from ivope.numerics.chunks import floats, in_chunks
from ivope.regression.answer import Answer
from ivope.regression.data.inputs import Inputs
from ivope.regression.linear import solvers as linear
from ivope.regression.linear.totals import Totals
from ivope.regression.nonlinear.points import FEW_COLUMNS
from ivope.regression.nonlinear.problem import MAX_NUMBERS, Prepared, checked

MOST_COLUMNS = 64
LEAST_ROWS = 200
TEST_ROWS = 30_000
# The line is given up if its moments fail a test at this level.
LEVEL = 0.002
# Or at this level, if a regression with control functions, which assumes more and sees more, is sure of a bend.
DOUBT_LEVEL = 0.1
SURE_LEVEL = 1e-6


def is_open(inputs: Inputs) -> bool:
    """Whether the model need not be linear."""
    layout, rows = inputs.layout, int(np.count_nonzero(inputs.weight))
    encodings = layout.z, *layout.regressors
    width = sum(encoding.width for encoding in encodings)
    images = any(len(encoding.shape) > 1 for encoding in encodings)
    fits = rows >= LEAST_ROWS and rows * width <= MAX_NUMBERS
    linear_only = any(e.sparse for e in encodings) or layout.x.categorical or inputs.cluster is not None
    return fits and layout.intercept and not linear_only and (width <= MOST_COLUMNS or images or _is_wide(inputs))


def _is_wide(inputs: Inputs) -> bool:
    return inputs.layout.x.width > max(FEW_COLUMNS, inputs.layout.z.width)


def best(inputs: Inputs, seed: int, device: torch.device) -> tuple[Settings, Answer]:
    inputs = checked(inputs)
    whole = Prepared.of(inputs)
    setup = whole.setup(seed, device)
    scaled, candidates = setup.scaled, list[Estimator]([ControlFunction() if setup.treatments else DFIV(), KIV()])
    if len(inputs.layout.shift) + inputs.layout.z.width <= MOST_COLUMNS and not _is_wide(inputs):
        line = _line(inputs, seed)
        if whole.first_stage.flags:
            return TwoSLS(), _because(line, "The instruments are too weak to show a curve, so a line was fitted.")
        # A line that z itself cannot identify may yet be identified by functions of z.
        if not line.flags and _is_straight(setup, chance := _line_holds(setup)):
            return TwoSLS(), _because(line, f"The moments do not rule out a line (p = {chance:.2g}).")

    order = np.random.default_rng(seed).permutation(len(inputs.y))
    held, rest = np.split(order, [min(MOST_HELD_OUT, int(HELD_OUT_SHARE * len(order)))])
    training, test = inputs.where(np.sort(rest)), inputs.where(held)
    part, rows = Prepared.of(training), torch.from_numpy(held).to(device)
    tests, weight = setup.first_stage.test_functions(rows), scaled.weight[rows] / scaled.weight[rows].mean()
    scores, shared = {}, part.setup(seed, device)
    for method in candidates:
        answer = part.solve(method, seed, device, shared)
        residual = (test.y - answer.function(test.beside_covariates(test.x))) / whole.problem.scale
        scores[method] = violation(tests, weight, floats(np.nan_to_num(residual, nan=1e9), device))
    least, noise = min(scores.values())
    method = next(own for own in candidates if scores[own][0] <= least + MARGIN * noise)
    shown = ", ".join(f"{m.name} {score / (noise or 1) / (tests.shape[1] + 1):.3g}" for m, (score, _) in scores.items())
    answer = whole.solve(method, seed, device, setup)
    return method, _because(answer, f"Moment violations on held-out rows, where noise alone gives 1: {shown}.")


def _line(inputs: Inputs, seed: int) -> Answer:
    shards = Shards([inputs.rows()])
    return linear.solve(TwoSLS(), Totals.of(inputs.layout, shards), shards, seed, torch.device("cpu"))[1]


def _is_straight(setup: HeldOut, chance: float) -> bool:
    if not (LEVEL < chance < DOUBT_LEVEL and setup.treatments):
        return chance > LEVEL
    scaled, first = setup.scaled, setup.first_stage
    rows = first.order[:TEST_ROWS]
    points = scaled.stencil[0].points[rows]
    columns = _centred(scaled, rows, points, first.controls[rows], scaled.y[rows, None])
    bends = _centred(scaled, rows, in_chunks(nystrom(points, 12), points)[:, 1:])

    def misfit(regressors: Tensor) -> float:
        fitted = regressors @ (torch.linalg.pinv(regressors, rtol=1e-5) @ columns[:, -1])
        return float((columns[:, -1] - fitted).square().sum())

    # Against all the noise, and not just what the controls leave, since they carry the first stage's own errors.
    noise = misfit(columns[:, : points.shape[1]]) / len(rows) + 1e-10
    gain = misfit(columns[:, :-1]) - misfit(torch.cat([columns[:, :-1], bends], 1))
    return bool(scipy.special.chdtrc(bends.shape[1], max(gain, 0) / noise) > SURE_LEVEL)


def _centred(scaled: Scaled, rows: Tensor, *blocks: Tensor) -> Tensor:
    """Side by side, and times the root of the weights."""
    columns, weight = torch.cat(blocks, 1).double(), scaled.weight[rows].double()
    return weight[:, None].sqrt() * (columns - weight @ columns / weight.sum())


def _line_holds(setup: HeldOut) -> float:
    """The p-value of Hansen's J test of a linear model, with smooth functions of z as its instruments."""
    scaled, first = setup.scaled, setup.first_stage
    rows = first.order[:TEST_ROWS]
    tests, columns = (
        first.test_functions(rows),
        _centred(scaled, rows, scaled.stencil[0].points[rows], scaled.y[rows, None]),
    )
    # The smoothest few tests have the most power against a gentle bend, and all of them against the rest.
    sizes = {min(columns.shape[1] - 1 + spare, tests.shape[1]) for spare in (3, 10, tests.shape[1])}
    return min(1.0, len(sizes) * min(_hansen(tests[:, -size:], columns) for size in sizes)) if tests.shape[1] else 1.0


def _hansen(tests: Tensor, columns: Tensor) -> float:
    """The last of the `columns` is y."""
    if (freedom := tests.shape[1] - columns.shape[1] + 1) < 1:
        return 1.0

    def solved(tests: Tensor) -> Tensor:
        moments = tests.T @ columns
        return columns[:, -1] - columns[:, :-1] @ (torch.linalg.pinv(moments[:, :-1], rtol=1e-6) @ moments[:, -1])

    # The floor is float32's rounding, so that an exact line passes.
    scores = tests * (solved(tests).square() + 1e-10).sqrt()[:, None]
    white = torch.linalg.solve_triangular(torch.linalg.cholesky(scores.T @ scores), tests.T, upper=False).T
    return float(scipy.special.chdtrc(freedom, float((solved(white) @ white).square().sum())))


def _because(answer: Answer, why: str) -> Answer:
    return replace(answer, notes=[why, *answer.notes])
