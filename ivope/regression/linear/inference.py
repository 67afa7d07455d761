"""The exact estimators, each with its standard errors and tests."""

import math
from dataclasses import dataclass, replace
from typing import Any, ClassVar

from ivope.errors import InputError
from ivope.iv import Settings, TwoSLS
from ivope.regression.answer import WEAK_F, Answer, weakness
from ivope.regression.linear import jive, validity
from ivope.regression.linear.exact import FEW_TREATMENTS, TwoStage
from ivope.regression.linear.standard_errors import Units, usual_factor, with_errors

# A sample that passes the test of strength by luck leans towards plain regression, and its usual interval often misses.
# Below each F, a cautious interval takes in the Anderson-Rubin set that errs so many times less often.
# The first F is Stock and Yogo's (2005), from which a 5% test with one instrument errs at most 10% of the time.
CAUTION = {16.38: 5.0, 30.0: 1.0}


@dataclass(frozen=True, kw_only=True)
class LIML(Settings):
    """Limited-information maximum likelihood. Many instruments do not bias it if the variance is even."""

    name: ClassVar[str] = "liml"


@dataclass(frozen=True, kw_only=True)
class JIVE(Settings):
    """Jackknife IV. Many instruments do not bias it, whatever the variance."""

    name: ClassVar[str] = "jive"


Exact = TwoSLS | LIML | JIVE


def unbiased_method(stage: TwoStage) -> Exact:
    return JIVE() if stage.narrow and stage.strength.many else TwoSLS()


def estimated(method: Exact, stage: TwoStage) -> tuple[TwoStage, list[str]]:
    """The method's own solve, and notes. A model with no unique answer keeps that of least squares."""
    if isinstance(method, TwoSLS):
        if method != TwoSLS():
            raise InputError("TwoSLS's settings are for policy evaluation, and a regression is exact; leave them out")
    elif (count := len(stage.treatments)) > FEW_TREATMENTS:
        raise InputError(f"{method.name} takes at most {FEW_TREATMENTS} treatments, not {count:,}; use lbfgs")
    if isinstance(method, TwoSLS) or not stage.unique:
        return stage, []
    if isinstance(method, LIML):
        return stage.limited_information(), []
    final, note = jive.jackknifed(stage)
    return final, [note]


def answer(method: Exact, stage: TwoStage, correction: str, cautious: bool = False) -> Answer:
    (final, notes), strength = estimated(method, stage), stage.strength
    faults, diagnostics = strength.faults(), dict[str, Any](strength.diagnostics())
    f = strength.least_f
    if not isinstance(method, TwoSLS):
        f = diagnostics["pooled_f"] = min(strength.pooled_f, final.strength.least_f if notes else math.inf)
    if stage.redundant:
        notes.append(f"{stage.redundant:,} covariates are constant or repeat others, and get coefficient 0.")
    if not final.unique:
        flags = faults or weakness(0.0)
        return Answer(stage.totals.line(final.theta), flags, notes, diagnostics, identified=not faults)

    scores, units = final.scores(final.theta, 1.0), Units.of(final)
    factor = usual_factor(final, scores, units, correction)
    own = jive.with_pair_noise(stage, final, scores) if isinstance(method, JIVE) else scores
    line, flags, about_errors = with_errors(final, own, units, correction)
    if isinstance(method, TwoSLS) and f >= WEAK_F and stage.narrow and strength.many:
        flags.append(f"many instruments: with {stage.excluded:,}, 2sls leans towards plain regression. Use jive.")
    if stage.narrow:
        scores = stage.scores(final.theta, 1.0) if isinstance(method, JIVE) else scores
        p = diagnostics["overidentification_p"] = validity.overidentification_p(stage, scores, units.clusters, factor)
        flags += validity.faults(stage, p)
    if stage.narrow and stage.totals.layout.x.width == 1:
        test = validity.anderson_rubin(stage, final.theta, scores, factor)
        diagnostics["anderson_rubin"] = test.set() | {"robust": test.robust}
        if f < WEAK_F:
            line = replace(line, anderson_rubin=test)
            empty = math.isnan(test.set()["low"])
            notes.append(f"The Anderson-Rubin set is {'empty' if empty else 'the interval for the treatment'}.")
        elif cautious and (caution := next((own for most, own in CAUTION.items() if f < most), None)):
            line, level = replace(line, anderson_rubin=test, caution=caution), 1 - 0.05 / caution
            notes.append(
                f"The instruments are not strong, so the interval takes in the {level:.0%} Anderson-Rubin set."
            )
            if math.isinf(line.effect.high):
                flags.append("weak instruments: they do not bound the effect. Use stronger ones, or more rows.")
    return Answer(line, faults + weakness(f) + flags, about_errors + notes, diagnostics, identified=not faults)
