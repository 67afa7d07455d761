"""Every estimator's answer is held against the same evidence, so that `ok` means one thing."""

import math
import numbers
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np

from ivope.errors import InputError
from ivope.numerics import background
from ivope.ope.importance import one_step
from ivope.ope.model_free.counts import Counts
from ivope.ope.study import Finding, Question, Study
from ivope.ope.trust import flags
from ivope.ope.trust.finite import counts_of, finite_finding
from ivope.ope.trust.reference import begin_reference, is_large, reference
from ivope.ope.uncertainty import Uncertainty

# Past this many steps of an episode in cells that the log lacks, states that are amounts are better interpolated.
MOST_GUESSED = 0.05
MOST_THIN = 0.1  # or past this share of the variance from cells with few rows
DOUBT = 0.04


def best_supported(study: Study, doubt: float = DOUBT) -> Finding:
    """The exact answer on a finite problem, `one_step` where each row is an episode, and otherwise `reference`."""
    if _is_settled_by_counts(study):
        return _exact(study)
    if _is_bandit(study):
        return one_step.find(study)
    _begin(study)
    finding = reference(study, _is_lucky(study))
    if finding.flags or finding.diagnostics["likely_bias"] <= doubt * study.log.span:
        return finding
    return flags.with_flag(finding, flags.disagreement(finding.diagnostics), study.log)


def check_early(studies: Sequence[Study]) -> None:
    """Gathers the evidence beside the caller's own fit, or before it where both at once would take too much memory."""
    if is_large(studies[0].log) and not _is_bandit(studies[0]):
        for study in studies:
            best_supported(study)
    else:
        _begin(studies[0])


def _begin(study: Study) -> None:
    """Starts the slow parts of the evidence on this policy and the next few, to run beside the caller's own work."""
    queue, ahead = [study], background.is_open() * (1 if is_large(study.log) else background.THREADS)
    while len(queue) <= ahead and queue[-1].following:
        queue.append(queue[-1].following)
    for own in queue:
        with suppress(Exception):  # it is raised again when that policy's turn comes
            if not (_is_bandit(own) or _is_settled_by_counts(own)):
                begin_reference(own)


def _is_bandit(study: Study) -> bool:
    return study.whole.once("one step", lambda: one_step.applies(study.whole.log))


def _counts(study: Study) -> Counts | None:
    return None if _is_bandit(study) and study.log.propensity is not None else counts_of(study)


def _exact(study: Study) -> Finding:
    counts = _counts(study)
    assert counts is not None
    return study.once(("exact", study.question), lambda: finite_finding(study, counts))


def _is_lucky(study: Study) -> bool:
    return bool(_counts(study) and _exact(study.about(Question())).diagnostics["luck"] > 1)


def _is_settled_by_counts(study: Study) -> bool:
    if not (counts := _counts(study)):
        return False
    whole = _exact(study.about(Question())).diagnostics
    if whole["extrapolated_steps"] > flags.MOST_UNLOGGED:  # a smooth fit would hide that no row speaks to those
        return True
    sparse = whole["unlogged_steps"] > MOST_GUESSED or whole["thin"] > MOST_THIN
    return not (counts.are_amounts and (sparse or _is_lucky(study)))


def completed(name: str, found: Any, study: Study) -> Finding:
    """What an evaluator returned, with an interval and flags."""
    finding = found if isinstance(found, Finding) else _from_numbers(name, found)
    if not math.isfinite(finding.value):
        return finding
    if finding.uncertainty is None or not isinstance(found, Finding):
        finding = _checked(finding, study)
    return flags.with_final_checks(finding, study.log)


def _checked(finding: Finding, study: Study) -> Finding:
    """An estimate with no interval gets one that holds both it and the best-supported answer's."""
    log, best = study.log, best_supported(study)
    assert best.uncertainty is not None
    low, high = best.uncertainty.around(best.value)
    spread = finding.uncertainty or replace(best.uncertainty, down=0.0, up=0.0).reaching(finding.value, low, high)
    evidence = best.diagnostics | {"check": best.value} | finding.diagnostics
    result = replace(finding, uncertainty=spread, flags=finding.flags + best.flags, diagnostics=evidence)
    allowed = high - low + flags.NEGLIGIBLE * log.span
    if finding.uncertainty:
        bottom, top = finding.uncertainty.around(finding.value)
        fails = bottom > high or top < low
    else:
        fails = abs(finding.value - best.value) > allowed
    return flags.with_flag(result, flags.failed_check(low, high), log) if fails else result


def _from_numbers(name: str, found: Any) -> Finding:
    """From a value, or `(value, low, high)`."""
    parts = list(found) if isinstance(found, tuple | list) or np.ndim(found) == 1 else [found]
    parts = [part.item() if hasattr(part, "item") and np.ndim(part) == 0 else part for part in parts]
    if len(parts) not in (1, 3) or not all(isinstance(part, numbers.Real) for part in parts):
        raise InputError(f"estimator {name!r} returned {found!r:.80}; return a number, or (value, low, high)")
    value, *ends = map(float, parts)
    if not ends or not math.isfinite(value):
        return Finding(value)
    if not ends[0] <= value <= ends[1]:
        raise InputError(f"estimator {name!r} returned {found!r:.80}; in (value, low, high), low <= value <= high")
    own = Uncertainty(np.zeros(0), np.zeros(0), min(value - ends[0], ends[1] - value) / flags.Z)
    return Finding(value, uncertainty=own.reaching(value, *ends))
