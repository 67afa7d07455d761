"""`dice`: the logged rewards, weighted by a learned ratio u(s, a) of the policy's discounted visits to the log's.

u solves mean[u (f(s, a) - gamma f(s', a'))] = mean f(s_0, a_0) for every f in its own linear span. That is the
optimum of DualDICE (Nachum et al. 2019) and of minimax weight learning (Uehara, Huang and Jiang 2020) in that span.
It needs no propensities, and no rows in order.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from ivope.iv import Fit
from ivope.ope.importance.flow import Flow, PolicyFeatures, in_parts
from ivope.ope.study import Finding, Study
from ivope.ope.uncertainty import effective_rows


@dataclass(frozen=True)
class DICE:
    """Distribution correction, on linear features of the state and action."""

    name: ClassVar[str] = "dice"

    def find(self, studies: Sequence[Study]) -> list[Finding]:
        return [_finding(study) for study in studies]


def _finding(study: Study) -> Finding:
    log, psi = study.log, PolicyFeatures.of(study)
    every, count = np.arange(len(log)), len(log.start_obs)
    flow = study.once((DICE, study.question.signal), lambda: Flow.fit(psi, every))
    start = np.sum([psi.chosen(log.start_obs[part]).sum(0) for part in in_parts(np.arange(count))], axis=0) / count
    visits = flow.visits(start)
    ratio = len(log) * np.concatenate([psi.logged(part) @ visits for part in in_parts(every)])
    value = float(np.mean(log.weight * ratio * log.reward))
    fit = Fit(flow.function(psi.features), adjoint=ratio)
    return Finding(value, fit, diagnostics={"effective_rows": effective_rows(log.weight * ratio)})
