"""If the observation is a Markov state, the step before cannot predict a row's residual."""

import numpy as np
import scipy.special

from ivope.ope.data.log import Log

LEVEL = 1e-4
LEAST_PAIRS = 200


def predecessors(log: Log) -> np.ndarray:
    """The row before each row, or -1."""
    before, known = np.full(len(log), -1), np.flatnonzero(log.successor >= 0)
    before[log.successor[known]] = known
    return before


def explained(residual: np.ndarray, history: np.ndarray) -> float:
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
