"""Where an action leaves the state as it was, a policy tries it again, and may be stuck for long.

Fits smooth over the few states where it nearly always fails, such as beside a door. Only the log's own second tries
show how often that is, and a logger that seldom takes the action makes few.
"""

import numpy as np

from ivope.ope.study import Study
from ivope.ope.uncertainty import Z


def longer_stays(study: Study, rows: np.ndarray, ratio: np.ndarray, influence: np.ndarray) -> float:
    """How the value would move if second tries failed as often as the log leaves room for.

    `influence` is that of these `rows` on the value. `ratio` `[n]` is the policy's chance of each logged action over
    the logger's.
    """
    log = study.log
    if log.n_actions is None:
        return 0.0
    stays = study.whole.once(longer_stays, lambda: (log.obs == log.next_obs).all(1) & ~log.terminated & ~log.borrowed)
    rows, influence = rows[stays[rows]], influence[stays[rows]]
    logged, after = study.whole.behaviour.logged[rows], log.successor[rows]
    chance = np.minimum(ratio[rows] * logged, 1)
    if not (size := np.abs(influence) * chance).any():
        return 0.0
    retried = size / logged * ((after >= 0) & (log.action[after] == log.action[rows]))
    failing, tries = retried @ stays[after] / max(retried.sum(), 1e-300), size.sum() ** 2 / (size**2 / logged).sum()
    slack = Z**2 / tries
    # The upper end of Wilson's interval.
    most = (failing + slack / 2 + np.sqrt(slack * max(failing * (1 - failing), 0) + slack**2 / 4)) / (1 + slack)
    again = min(log.gamma, 1 - 1 / log.returns.steps) * chance
    return float(influence @ ((1 - again * failing) / (1 - again * most) - 1))
