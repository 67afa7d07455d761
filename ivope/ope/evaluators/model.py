"""`model`: the mean return of rollouts in the learned model."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import ClassVar

import numpy as np

from ivope.iv import Settings
from ivope.ope.study import Finding, Study
from ivope.ope.trust.check import check_early
from ivope.ope.trust.finite import counts_of, finite_finding
from ivope.ope.trust.model_check import EPISODES, member_values, rollouts_of

ON_COUNTS = "the likeliest model of a finite log is its table of frequencies, whose mean return is exact."
LOGGED_ONLY = "model must ask the policy about simulated states, which a column cannot answer. Use the auto estimator."


@dataclass(frozen=True, kw_only=True)
class Model(Settings):
    """The median over an ensemble of learned models.

    Attributes:
        steps: the most training steps for the model. By default they grow for as long as held-out error pays.
        episodes: about how many rollouts each policy gets. Short episodes get more, and long or wide ones fewer.
    """

    name: ClassVar[str] = "model"

    steps: int | None = None
    episodes: int = EPISODES

    def find(self, studies: Sequence[Study]) -> list[Finding]:
        return [self._find_one(study) for study in studies]

    def _find_one(self, study: Study) -> Finding:
        if counts := counts_of(study):
            exact = finite_finding(study, counts, allow_for_fit=False)
            return replace(exact, fit=None, chosen="counts", why=ON_COUNTS)
        if study.policy.logged_only:
            return Finding(math.nan, flags=[LOGGED_ONLY])
        check_early([study])
        members = member_values(rollouts_of(study, self.steps, self.episodes), study.question)
        return Finding(float(np.median(members)), diagnostics={"members": members.tolist()})
