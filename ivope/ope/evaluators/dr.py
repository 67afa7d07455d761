"""`dr`: a cross-fitted Q-function's value, plus its importance-weighted TD errors.

Dudik, Langford and Li 2011. Over several steps the weights are normalised, as in Thomas and Brunskill's WDR (2016).
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import ClassVar

import numpy as np

from ivope.iv import Fit
from ivope.ope.importance.flow import Flow, PolicyFeatures, in_parts
from ivope.ope.importance.modelled import Pairs, reward_model
from ivope.ope.importance.rewards import MeanReward
from ivope.ope.importance.weighting import Weighting
from ivope.ope.study import Finding, Study
from ivope.ope.supervised.folds import Folds

FOLDS = 2
MOST_ROWS = 200_000


@dataclass(frozen=True)
class DR:
    """The doubly robust estimator: mean V(s_0) + the sum over t of gamma^t mean(rho_t (r + gamma V(s') - Q(s, a)))."""

    name: ClassVar[str] = "dr"

    def find(self, studies: Sequence[Study]) -> list[Finding]:
        return [(_one_step if study.log.terminated.all() else _several_steps)(study) for study in studies]


@dataclass(frozen=True)
class WDR(DR):
    """`dr`, under the name that it has over several steps."""

    name: ClassVar[str] = "wdr"


def _one_step(study: Study) -> Finding:
    weighting, model = Weighting.of(study), reward_model(study)
    found, rows = study.once((DR, study.question.signal), lambda: Pairs.of(study).plain()), weighting.first
    finding = weighting.finding(found.residual[rows], False, found.values[rows])
    return replace(finding, fit=Fit(MeanReward.of(model), model.losses))


def _several_steps(study: Study) -> Finding:
    log, weighting, psi = study.log, Weighting.of(study), PolicyFeatures.of(study)
    rows, step, folds = weighting.steps.rows, weighting.steps.step, Folds.of(log.episode, FOLDS, MOST_ROWS, study.seed)
    flows = study.once(
        (DR, study.question.signal), lambda: [Flow.fit(psi, folds.sample[fitted]) for fitted, _ in folds.splits()]
    )
    errors, starts = np.zeros(len(rows)), np.zeros(len(weighting.first))
    fold = folds.fold[weighting.first]
    for number, flow in enumerate(flows):
        for part in in_parts(np.flatnonzero(fold[weighting.steps.episode] == number)):
            later = flow.at(psi.onward(rows[part]), step[part] + 1)
            errors[part] = log.reward[rows[part]] + log.gamma * later - flow.at(psi.logged(rows[part]), step[part])
        for part in in_parts(np.flatnonzero(fold == number)):
            starts[part] = flow.at(psi.chosen(log.obs[rows[part]]), step[part])
    return weighting.finding(errors, True, starts)
