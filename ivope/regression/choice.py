"""`auto` on dense input: the simplest model that the evidence allows.

In order: a line; a line in the treatment with bends in the covariates; a spline; a network or a kernel.
"""

from dataclasses import replace

import numpy as np
import torch

from ivope.iv import DFIV, HELD_OUT_SHARE, KIV, MARGIN, MOST_HELD_OUT, ControlFunction, Estimator, Settings, violation
from ivope.numerics.chunks import floats
from ivope.numerics.sampling import spread_rows
from ivope.regression.answer import WEAK_F, Answer, weakness
from ivope.regression.data.inputs import Inputs
from ivope.regression.linear.solvers import Line
from ivope.regression.nonlinear.bends import Bends
from ivope.regression.nonlinear.effects import with_effect
from ivope.regression.nonlinear.partially_linear import MOST_COLUMNS, Controls, PartiallyLinear, narrow, width
from ivope.regression.nonlinear.points import FEW_COLUMNS
from ivope.regression.nonlinear.problem import MAX_NUMBERS, Prepared, checked
from ivope.regression.nonlinear.problem import WEAK_F as CURVE_F
from ivope.regression.nonlinear.sieve import FirstStage
from ivope.regression.nonlinear.spline import Spline, two_valued
from ivope.regression.nonlinear.terms import Expansion, singles

LEAST_ROWS = 200
# The effect is bent, and then a spline is given up, if its moments fail a test at this level.
LEVEL = 0.005
TEST_ROWS = 100_000


def is_open(inputs: Inputs) -> bool:
    """Whether the model need not be linear."""
    layout, rows = inputs.layout, int(np.count_nonzero(inputs.weight))
    encodings = layout.z, *layout.regressors
    if rows < LEAST_ROWS or rows * width(inputs) > MAX_NUMBERS or not layout.intercept:
        return False
    wide = _is_wide(inputs) or any(len(encoding.shape) > 1 for encoding in encodings)
    if width(inputs) > MOST_COLUMNS or _is_wide(inputs):
        return wide and _may_bend(inputs) and not any(encoding.sparse for encoding in encodings)
    return not any(encoding.sparse for encoding in encodings)


def _is_wide(inputs: Inputs) -> bool:
    return inputs.layout.x.width > max(FEW_COLUMNS, inputs.layout.z.width)


def _may_bend(inputs: Inputs) -> bool:
    return inputs.cluster is None and (inputs.layout.x.width == 1 or not inputs.layout.x.categorical)


def best(inputs: Inputs, seed: int, device: torch.device, correction: str) -> tuple[Settings, Answer]:
    given = inputs = checked(inputs).conditioned()
    if width(inputs) > MOST_COLUMNS or _is_wide(inputs):
        return _contest(inputs, seed, device, correction)
    found: tuple[Settings, Answer]
    method: Settings
    method, line = Line.of(inputs, correction).solve()
    if _strength(line) < WEAK_F and inputs.cluster is None:
        richer = inputs.having(z=FirstStage.of(inputs).instruments)
        if width(richer) > width(inputs) and _strength((found := Line.of(richer, correction).solve())[1]) >= CURVE_F:
            inputs, method = richer, found[0]
            line = _because(found[1], "z is weak as a line, so functions of it were added as instruments.")
    answer, controls = line, singles([])
    if inputs.covariates is not None and line.function.errors is not None:
        fitted = Controls.of(inputs, line, seed)
        answer, controls = fitted.preferred(line, correction), fitted.selection.terms
        method = PartiallyLinear() if answer.function.bend else method
    if not _may_bend(inputs) or line.function.errors is None:
        return method, answer
    if _strength(answer) < CURVE_F:
        return method, _because(answer, "The instruments are too weak to show a curve.")
    tested = inputs.where(spread_rows(len(inputs.y), TEST_ROWS))
    bends = Bends.of(tested, tested.y, controls)
    if bends.p > LEVEL:
        return method, _because(answer, f"There is no clear evidence that the effect varies (p = {bends.p:.2g}).")

    why, first = f"The effect varies (p = {bends.p:.2g}).", FirstStage.of(given)
    varying = bends.varying if two_valued(inputs) else []
    curve = Spline().fit(given, first, varying)
    residual = tested.y - curve(tested.beside_covariates(tested.x))
    if two_valued(inputs) and not curve.terms[:, 1, 1].any():
        return method, _because(answer, f"{why} The instruments cannot show how, so this is its mean where they act.")
    if two_valued(inputs) or Bends.of(tested, residual, controls).p > LEVEL:
        found = Spline(), with_effect(given, _curve(curve, answer), correction, first, varying)
    else:
        found = _contest(given, seed, device, correction)
    return found[0], _because(found[1], why)


def named(method: PartiallyLinear | Spline, inputs: Inputs, seed: int, correction: str) -> Answer:
    """One of the two models that have no training loop, whatever the evidence."""
    inputs = narrow(checked(inputs), method.name).conditioned()
    if isinstance(method, PartiallyLinear):
        return method.solve(inputs, seed, correction)
    first = FirstStage.of(inputs)
    line = Line.of(inputs.having(z=first.instruments), correction).solve()[1]
    varying = Bends.of(inputs, inputs.y, singles([])).varying if two_valued(inputs) else []
    return with_effect(inputs, _curve(method.fit(inputs, first, varying), line), correction, first, varying)


def _strength(line: Answer) -> float:
    return float(min(line.diagnostics["first_stage_f"], line.diagnostics.get("effective_f", np.inf)))


def _curve(function: Expansion, line: Answer) -> Answer:
    """With what a line shows of the first stage. Its other tests assume that the line is right."""
    flags = [flag for flag in line.flags if flag.startswith(("not identified", "the instruments hold"))]
    diagnostics = {name: value for name, value in line.diagnostics.items() if name.endswith("_f")}
    return Answer(function, flags + weakness(_strength(line), CURVE_F), [], diagnostics, identified=line.identified)


def _contest(inputs: Inputs, seed: int, device: torch.device, correction: str) -> tuple[Settings, Answer]:
    """A network, unless a kernel's moments are clearly better on held-out rows."""
    whole = Prepared.of(inputs)
    setup = whole.setup(seed, device)
    scaled, candidates = setup.scaled, list[Estimator]([ControlFunction() if setup.treatments else DFIV(), KIV()])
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
    answer = with_effect(inputs, whole.solve(method, seed, device, setup), correction)
    return method, _because(answer, f"Moment violations on held-out rows, where noise alone gives 1: {shown}.")


def _because(answer: Answer, why: str) -> Answer:
    return replace(answer, notes=[why, *answer.notes])
