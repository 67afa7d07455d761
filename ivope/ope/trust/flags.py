"""Reasons not to trust an estimate, each in plain words and with a remedy."""

from dataclasses import replace

import numpy as np

from ivope.ope.data.log import Log
from ivope.ope.study import Finding, Study
from ivope.ope.trust.intervals import FEW_STARTS
from ivope.ope.trust.support import Coverage

# Chances and shares of visits.
MOST_NEVER = 0.001
MOST_UNSEEN = 0.05
MOST_UNLOGGED = 0.15
MOST_NOVEL = 0.15
MOST_REMOTE = 0.02
# Shares of the range that the rewards allow.
OVERSHOOT = 0.01
WIDEST = 0.25
DISAGREEMENT = 0.1

LEAST_ROWS = 30
NOVEL_WIDENING = 1.3

NO_CONVERGENCE = (
    "No convergence: the fit was still moving, or running out of bounds, when it stopped. "
    "Give it more steps, or use the auto estimator."
)


def with_flag(finding: Finding, flag: str, log: Log, widening: float = 0.0) -> Finding:
    """Adds a flag, and moves the interval's ends at least `widening` of the way to the rewards' bounds."""
    spread = finding.uncertainty and finding.uncertainty.widened(finding.value, log.likely_bounds, widening)
    return replace(finding, flags=[*finding.flags, flag], uncertainty=spread)


def _takes_unlogged_actions(coverage: Coverage) -> bool:
    return coverage.never > MOST_NEVER or coverage.unlogged > (MOST_UNSEEN if coverage.exact else MOST_UNLOGGED)


def _visits_new_states(coverage: Coverage) -> bool:
    return coverage.novel > MOST_NOVEL or coverage.remote > MOST_REMOTE


def leaves_support(coverage: Coverage) -> bool:
    return _takes_unlogged_actions(coverage) or _visits_new_states(coverage)


def with_coverage(finding: Finding, coverage: Coverage, log: Log) -> Finding:
    """Widens the interval for what the log does not show. A smooth fit may bridge small gaps; a table cannot."""
    measured = {
        "unlogged_action_chance": coverage.unlogged,
        "novel_share": coverage.novel,
        "remote_share": coverage.remote,
    }
    finding = replace(finding, diagnostics=finding.diagnostics | measured)
    strays = _takes_unlogged_actions(coverage)
    if finding.uncertainty:
        # A rollout that leaves the support once may stay wrong, so the share of visits understates the harm.
        novelty = NOVEL_WIDENING * (coverage.novel if _visits_new_states(coverage) else coverage.remote)
        spread = finding.uncertainty.widened(finding.value, log.likely_bounds, novelty)
        # The value is part known and part unknown, and the unknown part may lie anywhere in the range.
        width = float(np.ptp(log.bounds if coverage.never else log.likely_bounds))
        share = coverage.unlogged if coverage.exact or strays else coverage.never
        spread = spread.widened(finding.value, (finding.value - width, finding.value + width), share)
        finding = replace(finding, uncertainty=replace(spread, open_ended=coverage.never > 0))
    if strays:
        finding = with_flag(finding, _unlogged(coverage), log)
    if _visits_new_states(coverage):
        what = "states" if log.n_actions else "states or actions"
        flag = (
            f"The policy leaves the log's support: {coverage.novel:.0%} of its visits are to {what} unlike any in the "
            "log. Log some episodes of this policy, or of one near it."
        )
        finding = with_flag(finding, flag, log)
    return finding


def _unlogged(coverage: Coverage) -> str:
    named = ", ".join(map(str, coverage.actions[:8])) + ", .." * (len(coverage.actions) > 8)
    actions = f"action{'s' * (len(coverage.actions) > 1)} {named}" if coverage.actions else "an action"
    where = (
        "the log never holds" if coverage.never > 0.9 * coverage.unlogged else "the log does not hold in such states"
    )
    return (
        f"The policy leaves the log's support: with a chance of up to {coverage.unlogged:.1%} it takes {actions}, "
        f"which {where}. Log some episodes of this policy, or with more exploration."
    )


def effective_rows(ratio: np.ndarray, log: Log) -> float:
    """How many evenly weighted rows would say as much as the rows do under these weights."""
    weights = ratio * log.weight
    return float(weights.sum() ** 2 / max(weights @ weights, 1e-300))


def with_strength(finding: Finding, ratio: np.ndarray, log: Log, least: float = 0.0) -> Finding:
    """Flags an estimate that rests on fewer than `least` effective rows, unless that is much of the log."""
    rows = effective_rows(ratio, log)
    finding = replace(finding, diagnostics=finding.diagnostics | {"effective_rows": rows})
    least = min(max(least, LEAST_ROWS), len(log) / 20)
    if rows >= least:
        return finding
    flag = (
        f"Weak instruments: the estimate rests on the equivalent of {rows:,.0f} of the {len(log):,} rows. "
        "Log more episodes from a policy near this one."
    )
    return with_flag(finding, flag, log, 1 - rows / least)


def disagreement(values: dict[str, float]) -> str:
    listed = ", ".join(f"{name} {value:.4g}" for name, value in values.items())
    return f"Estimators disagree: {listed}. Log more episodes near this policy, and check that the state is Markov."


def overshoots(value: float, log: Log) -> bool:
    low, high = log.bounds
    return max(low - value, value - high) > OVERSHOOT * (high - low) + 1e-9 * (high == low)


def with_final_checks(finding: Finding, study: Study) -> Finding:
    """What applies to every estimator."""
    log = study.log
    low, high = log.bounds
    if overshoots(finding.value, log):
        flag = (
            f"Out of bounds: the fit gave {finding.value:.4g}, but the rewards allow only {low:.4g} to {high:.4g}. "
            "It diverged; use the auto estimator, or log more episodes near this policy."
        )
        finding = with_flag(finding, flag, log, 1.0)
    if low == high:
        finding = with_flag(
            finding,
            "Every logged reward is 0, so no policy can be judged. Check the reward column, or log more episodes.",
            log,
        )
    if log.data.start_doubt:
        finding = with_flag(finding, f"Doubtful start states: {log.data.start_doubt}", log, 1.0)
    count = len(log.start_obs)
    varied = not (log.start_obs == log.start_obs[0]).all() or (count == 1 and study.table is None)
    if log.start_episode is not None and count < FEW_STARTS and varied:
        flag = (
            f"Too few start states: the value is the mean over only {count}. "
            "Log more episodes, or give the states to start from as initial_obs."
        )
        finding = with_flag(finding, flag, log, 0.5 / count)
    if not finding.flags and finding.uncertainty and study.table is None:
        bottom, top = np.clip(finding.uncertainty.around(finding.value), *log.likely_bounds)
        if top - bottom > WIDEST * log.span:
            flag = (
                f"Too uncertain: the interval covers {(top - bottom) / log.span:.0%} of the rewards' range. "
                "Log more episodes from a policy near this one."
            )
            finding = with_flag(finding, flag, log)
    return finding
