"""The mean return of rollouts in the learned model."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar

from ivope.iv import Settings
from ivope.ope.evaluators.adapter import table_finding
from ivope.ope.model.dynamics import Dynamics
from ivope.ope.model.rollouts import Rollouts, roll_out
from ivope.ope.study import Finding, Study
from ivope.ope.trust import flags as diagnostics
from ivope.ope.trust.support import coverage

# The share of the rewards' range by which the model's members may differ.
MOST_SPREAD = 0.15


@dataclass(frozen=True, kw_only=True)
class Model(Settings):
    """The median over an ensemble of learned models.

    Attributes:
        steps: the most training steps for the model. Short logs get fewer.
        episodes: the most rollouts for each policy. Short logs and wide observations get fewer.
    """

    name: ClassVar[str] = "model"

    steps: int | None = None
    episodes: int = 5400

    def dynamics(self, study: Study) -> Dynamics:
        settings = study.seed, study.device, self.steps
        return study.log.derived(("dynamics", *settings), lambda: Dynamics.fit(study.log, *settings))

    def rollouts(self, study: Study) -> Rollouts:
        episodes = min(self.episodes, max(1800, min(3600, len(study.log)), len(study.log) // 3))
        return study.derived(
            self, lambda: roll_out(study.log, self.dynamics(study), study.policy, episodes, study.seed)
        )

    def find(self, studies: Sequence[Study]) -> list[Finding]:
        """On a finite problem the learned model is the table of counts, whose mean return is solved exactly."""
        return [table_finding(study) if study.table else self._find_one(study) for study in studies]

    def _find_one(self, study: Study) -> Finding:
        rollouts = self.rollouts(study)
        finding = Finding(rollouts.value, diagnostics={"members": rollouts.values[:, 0].tolist()})
        if rollouts.values[:, 0].max() - rollouts.values[:, 0].min() > MOST_SPREAD * study.log.span:
            members = {f"model {index + 1}": value for index, value in enumerate(rollouts.values[:, 0])}
            finding = diagnostics.with_flag(finding, diagnostics.disagreement(members), study.log)
        return diagnostics.with_coverage(finding, coverage(study, rollouts.visits), study.log)
