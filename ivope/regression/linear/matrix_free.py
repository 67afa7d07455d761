"""An iterative fit's tests and its single treatment's interval, with no matrix of columns by columns unless cheap."""

from dataclasses import replace
from functools import partial

import numpy as np
import scipy.sparse.linalg
import torch
from torch import Tensor

from ivope.iv import TwoSLS
from ivope.iv.sparse import PairLoss, Rows, Shards, Sparse, Standard, dot
from ivope.regression.answer import WEAK_F, Answer
from ivope.regression.data.encoding import Encoding, as_csr
from ivope.regression.linear import inference, iterative
from ivope.regression.linear.exact import TwoStage
from ivope.regression.linear.scores import Residual
from ivope.regression.linear.strength import Strength
from ivope.regression.linear.totals import Totals


def tested(solved: iterative.Solved, totals: Totals, shards: Shards, correction: str, cheap: bool) -> Answer:
    """`cheap` says that the exact solve is, and so can lend its tests."""
    answer, pooled = solved.answer, iterative.jackknife_share(solved.method, totals) > 0
    single = _single_treatment(solved, totals, shards, correction) if totals.layout.x.width == 1 else None
    if single:
        effect = replace(single.function.effect, value=float(answer.function.coef[0]))
        answer = replace(answer, effect=effect, notes=[*answer.notes, *single.notes])
    if cheap and (stage := TwoStage(totals, shards)).narrow:
        tests = inference.answer(inference.unbiased_method(stage) if pooled else TwoSLS(), stage, correction)
    elif cheap:
        tests = _judged(stage.strength, pooled)
    elif totals.instruments < totals.treatments:
        return answer
    elif single:
        tests = replace(single, diagnostics={"pooled_f": single.diagnostics["first_stage_f"]})
    elif solved.epoch.flattest_move is not None:
        tests = _judged(_flattest_strength(solved, totals, shards), pooled)
        # A move that is only near the weakest mix cannot tell a weak first stage from none.
        tests = replace(tests, identified=None) if tests.flags and tests.identified else tests
    else:
        return replace(answer, notes=[*answer.notes, "The instruments' strength is not tested."])
    flags, diagnostics = list(dict.fromkeys(tests.flags + answer.flags)), answer.diagnostics | tests.diagnostics
    return replace(answer, identified=tests.identified, flags=flags, diagnostics=diagnostics)


def _judged(strength: Strength, pooled: bool) -> Answer:
    faults = strength.faults()
    return Answer(None, faults or strength.weakness(pooled), [], strength.diagnostics(), identified=not faults)


def _flattest_strength(solved: iterative.Solved, totals: Totals, shards: Shards) -> Strength:
    """The loss's curvature along the flattest move that the solver made, over what chance alone adds to it.

    A descent settles only once it has explored the flattest directions, so this move is near the weakest mix.
    """
    assert solved.epoch.flattest_move is not None
    move, width = solved.epoch.flattest_move.cpu(), totals.layout.x.width
    # Covariates that nearly repeat each other are flat too, but that says nothing of the instruments.
    moves = [move, move * (torch.arange(len(move)) < width)][: 1 + (len(move) > width)]
    work = partial(_own_pairs, totals.z, [totals.x.lift(own) for own in moves])
    chance = [size / totals.weight**2 for size in shards.sum(work)]
    curvature = (solved.epoch.flattest - solved.answer.diagnostics["ridge"]) * dot(move, move)
    curvature += solved.answer.diagnostics["jackknife_share"] * chance[0]
    statistic = int(totals.z.live.sum()) * max(curvature, 0) / max(min(chance), 1e-300)
    if statistic < WEAK_F * totals.instruments:
        # Instruments that nearly repeat each other make the loss flat too, but chance moves them as little.
        moments = PairLoss(shards, totals.x, totals.z, totals.weight).moments(move, with_y=False)
        (spread,) = shards.sum(partial(_squares, totals.z.lift(moments)))
        statistic *= max(1.0, dot(moments, moments) * totals.weight / max(spread, 1e-300))
    return Strength(totals, totals.instruments, statistic / totals.instruments, statistic)


def _squares(on_z: Tensor, rows: Rows) -> list[float]:
    return [float(rows.weight @ rows.z.times(on_z).square_())]


def _own_pairs(z_axes: Standard, moves: list[Tensor], rows: Rows) -> list[float]:
    sizes = z_axes.row_squares(rows.z).mul_(rows.weight.square())
    return [float(sizes @ rows.x.times(move).square_()) for move in moves]


def _single_treatment(solved: iterative.Solved, totals: Totals, shards: Shards, correction: str) -> Answer | None:
    """The fit as an exact one with a single instrument: each row's influence on the treatment's coefficient."""
    loss = iterative.loss_of(solved.method, totals, shards, torch.device("cpu"))

    def curved(vector: np.ndarray) -> np.ndarray:
        move = torch.from_numpy(vector)
        moments, pull = loss.moments_and_pull(move, with_y=False)
        return (loss.gradient(move, moments) - (pull if loss.jackknife else 0)).numpy()

    size = len(totals.x.scale)
    curvature = scipy.sparse.linalg.LinearOperator((size, size), curved, dtype=float)
    direction, failed = scipy.sparse.linalg.cg(curvature, np.eye(1, size)[0], rtol=1e-5, maxiter=iterative.EPOCHS)
    if failed or not direction[0] > 0:
        return None
    net = direction / direction[0]  # the treatment, less what the covariates explain
    on_z = totals.z.lift(loss.moments(torch.from_numpy(net), with_y=False))
    # Single pairs work in other coordinates. The covariates' part then stays in y, which only widens the interval.
    theta = np.zeros(size) if iterative.single_pairs(solved.method) else solved.epoch.theta.cpu().numpy()
    unit = float(totals.x.scale[0])
    parts = on_z, Residual.of(totals, net), Residual.of(totals, theta - theta[0] * net, 1.0)
    single = loss.shards.changed(partial(_as_single, replace(loss, shards=Shards([])), unit, *parts))
    absorbed = totals.layout.absorbed + int(totals.x.live.sum()) - 1
    one = {name: Encoding(name, (1,)) for name in ("x", "z", "y")}
    layout = replace(totals.layout, **one, covariates=None, z_basis=None, covariate_basis=None, absorbed=absorbed)  # type: ignore[arg-type]
    return inference.answer(TwoSLS(), TwoStage(Totals.of(layout, single), single), correction)


def _as_single(loss: PairLoss, unit: float, on_z: Tensor, net: Residual, minus_y: Residual, rows: Rows) -> Rows:
    x, z = net(rows), rows.z.times(on_z)
    if rows.diagonal is not None:
        z -= rows.diagonal * loss.total / rows.weight.clamp(min=1e-300) * x
    left, right = (Sparse.of(as_csr(column.numpy()[:, None])) for column in (x / unit, z))
    return Rows(left, right, -minus_y(rows), rows.weight, rows.cluster)
