"""`auto` on a log in which each row is an episode: a reward model, corrected by importance weights.

The interval holds the whole doubly robust interval. The value takes only as much of the correction as the residuals
give evidence for, and none that comes from the policy's having been fitted on these rows.
"""

from dataclasses import dataclass, replace

import numpy as np

from ivope.iv import Fit
from ivope.ope.data.log import Log
from ivope.ope.importance import weights
from ivope.ope.importance.correction import Correction
from ivope.ope.importance.modelled import Modelled, Pairs, choices_of, ratios_of, reward_model
from ivope.ope.importance.optimism import Optimism, optimism
from ivope.ope.importance.rewards import MeanReward
from ivope.ope.importance.weighting import starts_differ
from ivope.ope.study import Finding, Study
from ivope.ope.uncertainty import Uncertainty, Z, student

LEAST_ROWS = 20
MODEL_ERROR = 0.8  # that of the shared model's value, over that of the correction, for a policy fitted on the log
MOST_LEFT = 0.5  # the share of the policy's actions that may rest on the model alone


def applies(log: Log) -> bool:
    """Whether every row is an episode, and the rows' states are the start states."""
    return bool(log.terminated.all()) and (log.start_episode is not None or not starts_differ(log, np.arange(len(log))))


@dataclass(frozen=True, eq=False)
class _Evidence:
    """What the whole log says of one policy and one reward. Its segments share this.

    Attributes:
        plain, informed: the shared model, and that refitted with what the policy knows.
        ratio, blind: the importance ratios of the policy, and of one that takes its actions with no regard to the state.
        scale: how far out the model may be where rows are few.
        sign: the direction in which fitting the policy would have moved the estimate.
    """

    plain: Modelled
    informed: Modelled
    ratio: np.ndarray
    blind: np.ndarray
    scale: float
    sign: float
    optimism: Optimism

    @classmethod
    def of(cls, study: Study) -> "_Evidence":
        log, choices, pairs = study.log, choices_of(study), Pairs.of(study)
        ratio = ratios_of(study, choices.chance if log.n_actions else choices.action)
        blind = ratios_of(study, choices.totals[log.action]) if log.n_actions else 1 / study.shared.behaviour.logged
        plain = pairs.plain()
        scale = max(float(np.std(log.reward - plain.residual)), float(np.abs(plain.residual).mean()) / 3)
        found = Correction.of(ratio, log.weight / len(log), plain, scale)
        sign = -1.0 if study.question.signal and found.whole < 0 else 1.0  # an outcome may be a cost
        doubt = optimism(study, plain, ratio, found, sign)
        informed = plain if doubt.memorised else pairs.informed(study)
        return cls(plain, informed, ratio, blind / blind.mean(), scale, sign, doubt)


def find(study: Study) -> Finding:
    log, model = study.log, reward_model(study)
    known = study.once((_Evidence, study.question.signal), lambda: _Evidence.of(study))
    counted = np.ones(len(log), bool) if log.start_episode is None else np.isin(log.episode, log.start_episode)
    shares = log.weight * counted / (log.weight @ counted)
    informed, sign = known.informed, known.sign

    found = Correction.of(known.ratio, shares, informed, known.scale)
    direct = float(shares @ informed.values)
    value, robust = direct + found.shrunk, direct + found.whole
    spread = _spread(log, shares, informed, found)
    low, high = spread.around(robust)

    # The shared model, corrected for what the logger knew but not for what the policy knows.
    unaware = Correction.of(known.blind, shares, known.plain, known.scale)
    guard = float(shares @ known.plain.values) + unaware.shrunk
    lucky = float(np.clip(sign * (value - guard), 0, known.optimism.most))
    noise = min(float(np.sqrt(found.weights**2 @ known.plain.variance)), spread.deviation)
    guard, margin = (
        value - sign * lucky,
        Z * np.hypot(MODEL_ERROR * noise, np.linalg.norm(shares * (informed.values - direct))),
    )
    if known.optimism.cause:
        value = guard
        if not known.optimism.memorised:
            low, high = low - sign * lucky, high - sign * lucky
    low, high = min(low + min(informed.doubt, 0), guard - margin), max(high + max(informed.doubt, 0), guard + margin)

    lacking, flags = weights.unsupported(
        log, known.ratio * counted / np.mean(log.weight * counted), _totals(study, shares)
    )
    below, above = lacking * max(value - log.reward.min(), 0), lacking * max(log.reward.max() - value, 0)
    spread = replace(spread, down=0.0, up=0.0).reaching(value, low - below, high + above)
    estimated, rows = study.shared.behaviour.estimated, weights.effective_rows(found.weights)
    diagnostics = {
        "effective_rows": rows,
        "mean_weight": float(shares @ known.ratio),
        "estimated_propensities": estimated,
        "reward_model": float(shares @ known.plain.values),
        "doubly_robust": robust,
        "left_to_model": found.left,
    }
    flags = flags or _weight_flags(found, shares, estimated, bool(known.optimism.cause))
    fit = Fit(MeanReward.of(model), model.losses)
    if known.optimism.cause:
        why = f"the policy seems to have been fitted on this log, as {known.optimism.cause}; that gain was taken off"
    else:
        why = f"each row is an episode, so a reward model ({', '.join(model.members)}) was corrected by importance weights"
    chosen = "reward model" if known.optimism.cause else "dr"
    return Finding(value, fit, spread, flags, diagnostics, chosen, f"{why}. The {weights.source(estimated)}.")


def _totals(study: Study, shares: np.ndarray) -> np.ndarray:
    """The policy's mean chance of each discrete action, in the rows that count."""
    choices, count = choices_of(study), study.log.n_actions
    if count is None or study.question.segment is None:
        return choices.totals
    return np.bincount(choices.action, choices.mass * shares[choices.rows], count)


def _spread(log: Log, shares: np.ndarray, model: Modelled, found: Correction) -> Uncertainty:
    """The sampling error of the doubly robust estimate. Copies of one episode are one draw."""
    copies = np.bincount(log.episode)[log.episode]
    factor = np.sqrt(copies) * student(int(min(max(weights.effective_rows(found.weights), 5), 1e6)))
    rows = factor * found.weights * (model.residual - found.whole)
    spread = Uncertainty(rows, np.zeros(0), found.bias)
    spread = weights.guarded(spread, found.weights * np.sqrt(copies), model.variance, log.reward)
    return replace(spread, rows=rows + factor * shares * (model.values - shares @ model.values))


def _weight_flags(found: Correction, shares: np.ndarray, estimated: bool, fitted: bool) -> list[str]:
    terms, count, rows = shares * found.capped, np.count_nonzero(shares), weights.effective_rows(found.weights)
    if terms.sum() > 1 + max(weights.WEIGHT_TOLERANCE, 4 * float(np.linalg.norm(terms - shares))) and not fitted:
        return [weights.mean_weight_flag(float(terms.sum()), estimated)]
    advice = "Log more rows, or log a policy nearer this one."
    if rows < min(LEAST_ROWS, count / 4):
        return [f"Heavy weights: the estimate rests on the equivalent of {rows:.0f} of the {count:,} rows. {advice}"]
    if found.left > MOST_LEFT:
        return [f"Heavy weights: {found.left:.0%} of the policy's actions are too rare in the log to check. {advice}"]
    return []
