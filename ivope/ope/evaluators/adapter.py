"""An IV estimator as an evaluator: it solves each policy's Bellman equation, and the value is read from its Q."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

from ivope.iv import Estimator, Fit, Setup
from ivope.ope.bellman import Steps, bellman_problem, start_term
from ivope.ope.study import Finding, Question, Study
from ivope.ope.trust.check import check_early
from ivope.ope.trust.flags import NO_CONVERGENCE


@dataclass(frozen=True)
class Solving:
    estimator: Estimator

    @property
    def name(self) -> str:
        return self.estimator.name

    def find(self, studies: Sequence[Study]) -> list[Finding]:
        """A segment's value is read from the fit for all the start states."""
        check_early(studies)
        first = studies[0]
        key = id(self), first.question.signal
        if waiting := [study.about(Question(first.question.signal)) for study in studies if key not in study.kept]:
            fits = self.estimator.fit_all([_setup(study) for study in waiting], seed=first.seed, device=first.device)
            for study, fit in zip(waiting, fits, strict=True):
                study.kept[key] = fit
        return [_finding(study, study.kept[key]) for study in studies]


def _setup(study: Study) -> Setup:
    return study.once((Setup, study.question), lambda: bellman_problem(study).setup(study.seed, study.device))


def _finding(study: Study, fit: Fit) -> Finding:
    value = float(fit.apply((start_term(study),)).mean())
    q = partial(Steps.of(study.whole).arguments.on_flat, fit.function, study.log.obs.shape[1])
    return Finding(value, Fit(q, fit.losses), flags=[] if fit.converged else [NO_CONVERGENCE])
