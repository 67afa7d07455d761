"""If the observation is a Markov state, the step before cannot predict a row's residual."""

import numpy as np
import scipy.special

from ivope.ope.data.log import Log
from ivope.ope.model_free.counts import Counts
from ivope.ope.model_free.smooth import weighted_products
from ivope.ope.model_free.solve import ModelFree

LEVEL = 1e-4
LEAST_PAIRS, MOST_PAIRS = 200, 30_000


def memory(log: Log, free: ModelFree, places: np.ndarray, residual: np.ndarray) -> float:
    """The size of the part of `residual` `[places, stages]` that the step before predicts, and the present does not.

    A fit's own errors also show in the step before. They show far more in the present state, and then do not count.
    """
    solve, before = free.final, _predecessors(log)[free.final.rows[places]]
    kept = np.flatnonzero(before >= 0)[:MOST_PAIRS]
    present, before, residual = solve.smooth.own[places[kept]], before[kept], residual[kept].mean(1)
    if len(kept) < 5 * present.shape[1] or residual.std() <= 1e-9 * log.span:
        return 0.0
    # The value of the state before is the likeliest single sign. Other actions' rows lack it, so it is found anew.
    earlier = solve.value.view.columns(log.obs[before])[:, solve.value.view.relevant]
    known = np.c_[free.inputs.state[places[kept]], np.ones(len(kept))]
    slopes = np.linalg.lstsq(known, present @ solve.value.index, rcond=1e-4)[0][:-1]
    scalars = np.c_[residual, earlier @ slopes, log.reward[before], log.action[before], free.ratio[before].clip(max=3)]
    scalars = (scalars - scalars.mean(0)) / (scalars.std(0) + 1e-300)
    columns = np.column_stack([scalars, earlier]).astype(np.float32).clip(-6, 6)
    gram, cross = (weighted_products(present, np.ones(len(kept)), right) for right in (present, columns))
    fitted = present @ np.linalg.solve(gram + 0.1 * np.eye(len(gram)), cross).astype(np.float32)
    by_present, left = max(float(fitted[:, 0].var()) - present.shape[1] / len(kept), 0.0), columns - fitted
    explained = max(_explained(left[:, 0], left[:, 1:stop]) for stop in (scalars.shape[1], None))
    return float(residual.std() * np.sqrt(max(explained - by_present / 4, 0.0)))


def finite_memory(counts: Counts, residual: np.ndarray, values: np.ndarray) -> float:
    """The same on a finite problem, from each row's residual and the value of its state."""
    log, before = counts.log, _predecessors(counts.log)
    rows = np.flatnonzero(before >= 0)
    if len(rows) < LEAST_PAIRS or residual.std() <= 1e-9 * log.span:
        return 0.0
    columns = np.column_stack([residual[rows], *(own[before[rows]] for own in (values, log.reward, log.action))])
    cell = np.unique(counts.cell[rows], return_inverse=True)[1]
    left = np.column_stack([own - (np.bincount(cell, own) / np.bincount(cell))[cell] for own in columns.T])
    return _explained(left[:, 0], left[:, 1:] / (columns[:, 1:].std(0) + 1e-300)) ** 0.5


def _predecessors(log: Log) -> np.ndarray:
    """The row before each row, or -1."""
    before, known = np.full(len(log), -1), np.flatnonzero(log.successor >= 0)
    before[log.successor[known]] = known
    return before


def _explained(residual: np.ndarray, history: np.ndarray) -> float:
    """The mean square of `residual` `[n]` that the columns of `history` explain, less what chance would. It is 0 unless
    a score test that allows for uneven variance finds any. Both must already be free of the present state."""
    if len(residual) < LEAST_PAIRS or not residual.any():
        return 0.0
    variance, axes = np.linalg.eigh(history.T.astype(np.float64) @ history)
    kept = variance > 1e-6 * max(variance[-1], len(residual))
    white = history @ (axes[:, kept] / np.sqrt(variance[kept]))
    terms = white * residual[:, None]
    moments, noise = terms.sum(0), terms.T @ terms
    statistic = moments @ np.linalg.pinv(noise, hermitian=True) @ moments
    if not kept.any() or scipy.special.chdtrc(kept.sum(), statistic) > LEVEL:
        return 0.0
    return max(float(moments @ moments - noise.trace()), 0.0) / len(residual)
