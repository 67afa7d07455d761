"""Reasons not to trust an estimate, each in plain words and with a remedy."""

from dataclasses import replace

import numpy as np

from ivope.ope.data.log import Log
from ivope.ope.study import Finding
from ivope.ope.trust.support import Coverage
from ivope.ope.uncertainty import FEW_STARTS, Z

# Chances and shares of visits.
MOST_NEVER = 0.001
MOST_UNSEEN = 0.05
MOST_UNLOGGED = 0.15
MOST_NOVEL = 0.15
MOST_REMOTE = 0.02
MOST_UNFINISHED = 0.01
# Shares of the range that the rewards allow.
OVERSHOOT = 0.01
WIDEST = 0.25
NEGLIGIBLE = 0.02

LEAST_ROWS = 30
ROWS_PER_STEP = 10  # where no model can be trusted to bridge them
HIDDEN_SHIFT = 3  # how far a policy may move what is hidden, in standard deviations of the part that shows

ENDLESS = (
    "Endless episodes: under this policy some go on far longer than any in the log, so at gamma 1 the return may have "
    "no limit. Give a horizon, or a gamma below 1."
)
FITTED = (
    "the policy follows this log's noise, as one fitted on it does, so its actions get credit only for the gains that "
    "are likely to be real. Rows that it has not seen would tell more."
)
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


def with_coverage(finding: Finding, coverage: Coverage, log: Log, q_range: float | None = None) -> Finding:
    """Widens the interval for what the log does not show. A smooth fit may bridge small gaps; a table cannot.

    While an unlogged action is rare, it is taken to be worth no more or less than `q_range` away from a logged one.
    """
    measured = {
        "unlogged_action_chance": coverage.unlogged,
        "novel_share": coverage.novel,
        "remote_share": coverage.remote,
    }
    finding = replace(finding, diagnostics=finding.diagnostics | measured)
    strays, leaves = _takes_unlogged_actions(coverage), _visits_new_states(coverage)
    if finding.uncertainty:
        # A rollout that leaves the support once may stay wrong, so the share of visits understates the harm.
        spread = finding.uncertainty.widened(finding.value, log.likely_bounds, 2 * coverage.novel * leaves)
        usual = 2 * coverage.remote * coverage.steps * float(log.reward.std())
        spread = replace(spread, down=max(spread.down, usual), up=max(spread.up, usual))
        # The value is part known and part unknown, and the unknown part may lie anywhere in the range.
        width = float(np.ptp(log.bounds if coverage.never else log.likely_bounds))
        width = width if strays or coverage.never or q_range is None else q_range
        share = coverage.unlogged if coverage.exact or strays else coverage.never
        spread = spread.widened(finding.value, (finding.value - width, finding.value + width), share)
        finding = replace(finding, uncertainty=replace(spread, open_ended=coverage.never > 0 and not is_chance(log)))
    if strays:
        finding = with_flag(finding, _unlogged(coverage, log), log)
    if leaves:
        what = "states" if log.n_actions else "states or actions"
        flag = (
            f"The policy leaves the log's support: {coverage.novel:.0%} of its visits are to {what} unlike any in the "
            "log. Log some episodes of this policy, or of one near it."
        )
        finding = with_flag(finding, flag, log)
    return finding


def _unlogged(coverage: Coverage, log: Log) -> str:
    labels = [log.labels.names[action] if log.labels else action for action in coverage.actions]
    named = ", ".join(map(str, labels[:8])) + ", .." * (len(coverage.actions) > 8)
    actions = f"action{'s' * (len(coverage.actions) > 1)} {named}" if coverage.actions else "an action"
    where = (
        "the log never holds" if coverage.never > 0.9 * coverage.unlogged else "the log does not hold in such states"
    )
    return (
        f"The policy leaves the log's support: with a chance of up to {coverage.unlogged:.1%} it takes {actions}, "
        f"which {where}. Log some episodes of this policy, or with more exploration."
    )


def with_strength(finding: Finding, rows: float, log: Log, steps: float = 0.0) -> Finding:
    """Flags an estimate that rests on few effective `rows`, unless they are much of the log.

    If they alone must carry a policy for so many `steps`, more are needed: a wall or a trap can hide between them.
    """
    finding = replace(finding, diagnostics=finding.diagnostics | {"effective_rows": rows})
    least = min(max(LEAST_ROWS, ROWS_PER_STEP * steps), len(log) / 20)
    if rows >= least:
        return finding
    flag = (
        f"Weak instruments: the estimate rests on the equivalent of {rows:,.0f} of the {len(log):,} rows. "
        "Log more episodes from a policy near this one."
    )
    return with_flag(finding, flag, log, 1 - rows / least)


def with_memory(finding: Finding, shift: float, log: Log) -> Finding:
    """Allows for a `shift` of the value by what the step before predicts, and flags one that outweighs the rest."""
    spread = finding.uncertainty
    if spread is None or not shift > 0:
        return finding
    shift *= HIDDEN_SHIFT
    widened = replace(spread, down=spread.down + shift, up=spread.up + shift)
    finding = replace(finding, uncertainty=widened, diagnostics=finding.diagnostics | {"history_shift": shift})
    if shift <= max(Z * spread.deviation, NEGLIGIBLE / 4 * log.span):
        return finding
    flag = (
        f"The state is not Markov: the step before predicts what happens next, enough to move the value by "
        f"{shift:.2g}. Add what is missing to the observation, such as speeds or the previous observation."
    )
    return with_flag(finding, flag, log)


def disagreement(evidence: dict[str, float]) -> str:
    listed = " and ".join(
        f"{name.replace('_', '-')} {evidence[name]:.4g}" for name in ("model", "model_free") if name in evidence
    )
    return f"Estimators disagree: {listed}, and held-out rows do not settle it. Log more episodes near this policy."


def failed_check(low: float, high: float) -> str:
    return (
        f"Fails the held-out check: the logged rows put the value between {low:.4g} and {high:.4g}. "
        "Use the auto estimator."
    )


def is_chance(log: Log) -> bool:
    """Whether the reward is 0 or 1, and 1 only on an episode's last row."""
    return log.likely_bounds == (0, 1) and bool(np.isin(log.reward, (0, 1)).all())


def overshoots(value: float, margin: float, log: Log) -> bool:
    low, high = log.likely_bounds
    return max(low - value, value - high) - margin > OVERSHOOT * (high - low) + 1e-9 * (high == low)


def with_final_checks(finding: Finding, log: Log) -> Finding:
    """What applies to every estimator."""
    low, high = log.likely_bounds
    if overshoots(finding.value, finding.uncertainty.sampling if finding.uncertainty else 0.0, log):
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
    varied = not (log.start_obs == log.start_obs[0]).all() or (count == 1 and (log.obs != log.obs.round()).any())
    if log.start_episode is not None and count < FEW_STARTS and varied:
        flag = (
            f"Too few start states: the value is the mean over only {count}. "
            "Log more episodes, or give the states to start from as initial_obs."
        )
        finding = with_flag(finding, flag, log, 0.5 / count)
    if not finding.flags and finding.uncertainty:
        bottom, top = np.clip(finding.uncertainty.around(finding.value), *log.likely_bounds)
        if top - bottom > WIDEST * log.span:
            flag = (
                f"Too uncertain: the interval covers {(top - bottom) / log.span:.0%} of the rewards' range. "
                "Log more episodes from a policy near this one."
            )
            finding = with_flag(finding, flag, log)
    return finding
