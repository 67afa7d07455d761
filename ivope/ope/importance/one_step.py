"""`auto` on a log in which each row is an episode: a reward model, corrected by importance weights.

The interval holds the whole doubly robust interval. The value takes only as much of the correction as the residuals
give evidence for, and none that is shown to come from the policy's having been fitted on these rows.
"""

from dataclasses import dataclass, replace

import numpy as np

from ivope.iv import Fit
from ivope.ope.data.log import Log
from ivope.ope.importance import weights
from ivope.ope.importance.correction import Correction
from ivope.ope.importance.modelled import Modelled, Pairs, choices_of, logger_chances, ratios_of, reward_model
from ivope.ope.importance.optimism import Optimism, optimism
from ivope.ope.importance.rewards import MeanReward
from ivope.ope.importance.weighting import starts_differ
from ivope.ope.study import Finding, Study
from ivope.ope.uncertainty import Uncertainty, Z, effective_rows, student

LEAST_ROWS = 20
MODEL_ERROR = 0.8  # that of the shared model's value, over that of the correction, for a policy fitted on the log
WITHIN_REASON = 10.0  # times the scale of the model's error
MOST_LEFT = 0.5  # the share of the policy's actions that may rest on the model alone

KNOWS_MORE = (
    "The policy does far better on these rows than a model of them explains: it was fitted on them, or it knows more "
    "than they show. The interval holds both cases. If it never saw these rows use the dr estimator; if it did, judge "
    "it on others (ivope split)."
)


def applies(log: Log) -> bool:
    """Whether every row is an episode, and the rows' states are the start states."""
    return bool(log.terminated.all()) and (log.start_episode is not None or not starts_differ(log, np.arange(len(log))))


@dataclass(frozen=True, eq=False)
class _Evidence:
    """What the whole log says of one policy and one reward. Its segments share this.

    Attributes:
        plain, informed: the shared model, and that refitted with what the policy knows.
        ratio, blind: the importance ratios of the policy, and of one that takes its actions whatever the state.
        scale: how far out the model may be where rows are few.
        advantage: what the shared model gives the policy over the blind one.
        sign: the direction in which fitting the policy would have moved the estimate.
    """

    plain: Modelled
    informed: Modelled
    ratio: np.ndarray
    blind: np.ndarray
    scale: float
    advantage: float
    sign: float
    optimism: Optimism

    @classmethod
    def of(cls, study: Study) -> "_Evidence":
        log, choices, pairs = study.log, choices_of(study), Pairs.of(study)
        ratio = ratios_of(study, choices.chance if log.n_actions else choices.action)
        blind = (choices.totals[log.action] if log.n_actions else 1) / study.shared.behaviour.logged
        plain, shares = pairs.plain(), log.weight / len(log)
        scale = max(float(np.std(log.reward - plain.residual)), float(np.abs(plain.residual).mean()) / 3)
        found = Correction.of(ratio, shares, plain, scale)
        sign = -1.0 if study.question.signal and found.whole < 0 else 1.0  # an outcome may be a cost
        advantage = float(shares @ plain.values - blind @ (shares * log.reward) / max(blind @ shares, 1e-300))
        doubt = optimism(study, plain, found, advantage + found.whole, sign)
        informed = plain if doubt.memorised else pairs.informed(study)
        return cls(
            plain, informed, ratio, blind if log.n_actions else blind / blind.mean(), scale, advantage, sign, doubt
        )


def find(study: Study) -> Finding:
    log, model = study.log, reward_model(study)
    known = study.once((_Evidence, study.question.signal), lambda: _Evidence.of(study))
    counted = np.ones(len(log), bool) if log.start_episode is None else np.isin(log.episode, log.start_episode)
    shares, informed = log.weight * counted / (log.weight @ counted), known.informed

    found = Correction.of(known.ratio, shares, informed, known.scale, known.advantage)
    direct, spread = float(shares @ informed.values), _spread(shares, informed, found, log.reward)
    low, high = spread.around(direct + found.whole)
    ends = direct + found.shrunk, low, high
    if log.n_actions is None:  # a kernel finds only part of a local error, and trees only part of a step
        stepped = abs(direct - shares @ known.plain.values) > 3 * found.error
        down, up = (informed.doubt + max(side * found.whole, 0) / 2 for side in (-1, 1))
        ends = direct + (found.whole if stepped else found.shrunk), low - down, high + up
    value, low, high = _less_luck(*ends, known, shares, found, spread.deviation)

    ratio = known.ratio * counted / np.mean(log.weight * counted)
    totals = _totals(study, shares)
    lacking, flags = weights.unsupported(log, ratio, totals, least=_avoided(study, shares, known.ratio))
    # An action that was logged elsewhere is taken to pay within reason; one that never was may pay anything.
    never = totals[np.bincount(log.action, minlength=len(totals)) == 0].sum() if log.n_actions else 0.0
    gaps = max(value - log.reward.min(), 0), max(log.reward.max() - value, 0)
    below, above = (max(never * gap, lacking * min(gap, WITHIN_REASON * known.scale)) for gap in gaps)
    spread = replace(spread, down=0.0, up=0.0).reaching(value, low - below, high + above)
    estimated, cause = study.shared.behaviour.estimated, known.optimism.cause
    flags = flags or _weight_flags(found, shares, estimated, bool(cause) or (estimated and not log.n_actions))
    flags += [KNOWS_MORE] * (known.optimism.most == np.inf and (not cause or study.policy.logged_only))
    diagnostics = {
        "effective_rows": effective_rows(found.weights),
        "mean_weight": float(shares @ known.ratio),
        "estimated_propensities": estimated,
        "reward_model": float(shares @ known.plain.values),
        "doubly_robust": direct + found.whole,
        "held_out_bias": found.whole,
        "left_to_model": found.left,
    }
    why = f"each row is an episode, so a reward model ({', '.join(model.members)}) was corrected by importance weights"
    why = f"the policy seems to have been fitted on this log, as {cause}; that gain was taken off" if cause else why
    fit, chosen = Fit(MeanReward.of(model), model.losses), "reward model" if cause else "dr"
    return Finding(value, fit, spread, flags, diagnostics, chosen, f"{why}. The {weights.source(estimated)}.")


def _less_luck(
    value: float, low: float, high: float, known: _Evidence, shares: np.ndarray, found: Correction, deviation: float
) -> tuple[float, float, float]:
    """The value and its ends, allowing for a policy that was fitted on the log.

    They reach to the shared model's value, corrected for what the logger knew but not for what the policy knows.
    """
    plain, sign = known.plain, known.sign
    direct = float(shares @ plain.values)
    unaware = direct + Correction.of(known.blind, shares, plain, known.scale).shrunk
    lucky = sign * float(np.clip(sign * (value - unaware), 0, known.optimism.most))
    noise = min(float(np.sqrt(found.weights**2 @ plain.variance)), deviation)
    margin = Z * min(np.hypot(MODEL_ERROR * noise, np.linalg.norm(shares * (plain.values - direct))), deviation)
    if known.optimism.cause and not known.optimism.memorised:
        low, high = low - lucky, high - lucky
    low, high = min(low, value - lucky - margin), max(high, value - lucky + margin)
    return value - lucky * bool(known.optimism.cause), low, high


def _totals(study: Study, shares: np.ndarray) -> np.ndarray:
    """The policy's mean chance of each discrete action, in the rows that count."""
    choices, count = choices_of(study), study.log.n_actions
    if count is None or study.question.segment is None:
        return choices.totals
    return np.bincount(choices.action, choices.mass * shares[choices.rows], count)


def _avoided(study: Study, shares: np.ndarray, ratio: np.ndarray) -> float:
    """The share of the policy's actions that the weights fail to account for, among those the logger likes least.

    There the mean weight has little noise, so a small region that the logger never enters shows.
    """
    chances, choices, terms = logger_chances(study), choices_of(study), shares * ratio
    if chances is None or not terms.any():
        return 0.0
    wanted, logged = chances[choices.rows, choices.action], chances[np.arange(len(ratio)), study.log.action]
    mass, usual = choices.mass * shares[choices.rows], terms @ np.minimum(terms, np.quantile(terms[terms > 0], 0.9))

    def short(limit: float) -> float:
        seen = terms[logged <= limit]
        return float(mass[wanted <= limit].sum() - seen.sum() - 3 * np.linalg.norm(seen) - 5 * usual / terms.sum())

    return max(map(short, np.quantile(wanted, [0.02, 0.04, 0.08, 0.16, 0.32], weights=mass, method="inverted_cdf")))


def _spread(shares: np.ndarray, model: Modelled, found: Correction, reward: np.ndarray) -> Uncertainty:
    """The sampling error of the doubly robust estimate."""
    factor = student(int(np.clip(effective_rows(found.weights), 5, 1e6)))
    spread = Uncertainty(factor * found.weights * (model.residual - found.whole), np.zeros(0), found.bias)
    return weights.guarded(
        spread, found.weights, model.variance, reward, shares * (model.values - shares @ model.values)
    )


def _weight_flags(found: Correction, shares: np.ndarray, estimated: bool, excused: bool) -> list[str]:
    """A large mean weight is `excused` where a fitted policy, or a rough estimate of a density, accounts for it."""
    terms, count, rows = shares * found.capped, np.count_nonzero(shares), effective_rows(found.weights)
    if terms.sum() > 1 + max(weights.WEIGHT_TOLERANCE, 4 * float(np.linalg.norm(terms - shares))) and not excused:
        return [weights.mean_weight_flag(float(terms.sum()), estimated)]
    advice = "Log more rows, or log a policy nearer this one."
    if rows < min(LEAST_ROWS, count / 4):
        return [f"Heavy weights: the estimate rests on the equivalent of {rows:.0f} of the {count:,} rows. {advice}"]
    if found.left > MOST_LEFT:
        return [f"Heavy weights: {found.left:.0%} of the policy's actions are too rare in the log to check. {advice}"]
    return []
