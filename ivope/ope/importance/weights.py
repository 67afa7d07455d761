"""Importance ratios of single steps, and what heavy ones do to an interval."""

from dataclasses import replace

import numpy as np
import scipy.special

from ivope.ope import tails
from ivope.ope.data.log import Log
from ivope.ope.uncertainty import Uncertainty

WEIGHT_TOLERANCE = 0.2
# Shares of the policy's actions that the log may lack unflagged.
MOST_NEVER = 0.001
MOST_LACKING = 0.03
MOST_BLURRED = 0.1  # a kernel spills over the edge of what was logged


def bandwidth(logged: np.ndarray, chosen: np.ndarray) -> np.ndarray:
    """For each part of the action `[k]`: half the usual rule's, since a narrow kernel has little bias."""
    n, size = logged.shape
    return 0.5 * (logged - chosen).std(0, dtype=np.float64) * n ** (-1 / (4 + size))


def kernel_ratio(logged: np.ndarray, chosen: np.ndarray, density: np.ndarray, width: np.ndarray) -> np.ndarray:
    """Ratios `[n]` for a policy that takes `chosen` `[n, k]`, blurred by a Gaussian (Kallus and Zhou 2018).

    The blur is cut to the range of the logged actions. A policy that repeats the log needs none.
    """
    same = np.isclose(logged, chosen, rtol=1e-5, atol=1e-7).all(1)
    if same.mean() > 0.99:
        return same / same.mean()
    width = np.maximum(width, 1e-12)
    low, high = ((edge - chosen) / width for edge in (logged.min(0), logged.max(0)))
    inside = (scipy.special.ndtr(high) - scipy.special.ndtr(low)).clip(min=0.4)
    kernel = np.exp(-np.square((logged - chosen) / width) / 2) / (np.sqrt(2 * np.pi) * width * inside)
    return kernel.prod(1) / density


def guarded(
    spread: Uncertainty,
    weights: np.ndarray,
    variance: np.ndarray | float,
    reward: np.ndarray,
    states: np.ndarray | float = 0.0,
) -> Uncertainty:
    """The error of a weighted sum, allowing for what this log happens not to show.

    Its heaviest rows may have drawn quiet rewards, so the variance is at least that which `variance` predicts. And they
    may have missed a rare large one, so the interval is at least Wilson's for rewards as skewed as `reward`.
    `states` `[n]` is the further influence that rows have through their states.
    """
    seen = spread.rows
    missed = max(float(np.sum(weights**2 * variance) - seen @ seen), 0.0)
    spread = replace(spread, rows=seen + states, own=float(np.hypot(spread.own, missed**0.5)))
    y = reward - np.median(reward)
    skew = float(y @ np.abs(y) / max(np.abs(y).sum(), 1e-300))
    rare = tails.wilson(spread.deviation**2, skew * float(weights @ weights / max(weights.sum(), 1e-300)))
    down, up = np.maximum(rare, tails.reach(spread.rows)).tolist()
    return replace(spread, down=spread.down + down, up=spread.up + up)


def unsupported(
    log: Log, ratio: np.ndarray, totals: np.ndarray, steps: float = 1.0, least: float = 0.0
) -> tuple[float, list[str]]:
    """The chance that in so many steps the policy takes an action which the log lacks in that state, and any flag.

    Ratios `[n]` have a mean of 1 less one step's chance, which is known to be at least `least`. `totals` `[A]` is the
    policy's mean chance of each action.
    """
    terms = log.weight * np.minimum(ratio, len(log))
    short = max(1 - terms.mean() - 3 * terms.std() / np.sqrt(len(log)), least)
    held = np.bincount(log.action, minlength=len(totals)) if log.n_actions else np.zeros(0)
    lacks = np.flatnonzero((held == 0) & (totals > 0))
    never, share = (1 - (1 - float(np.clip(each, 0, 1))) ** steps for each in (totals[lacks].sum(), short))
    advice = "Log this policy for a while, or log with more exploration."
    if never > MOST_NEVER and never >= share / 2:
        labels = log.action_labels or range(len(totals))
        named = ", ".join(str(labels[action]) for action in lacks[:8]) + ", .." * (len(lacks) > 8)
        what = f"action{'s' * (len(lacks) > 1)} {named}, which the log never holds"
    elif share > (MOST_LACKING if log.n_actions else MOST_BLURRED):
        what = f"actions that the log does not hold in such states (the mean importance weight is {terms.mean():.2f})"
    else:
        return max(never, share * bool(log.n_actions)), []
    share = max(never, share)
    return share, [f"The policy leaves the log's support: with a chance of about {share:.1%} it takes {what}. {advice}"]


def mean_weight_flag(mean: float, estimated: bool) -> str:
    cause = (
        "the policy takes actions that the log holds seldom or never in such states"
        if mean < 1
        else "a few rows have tiny propensities"
    )
    check = (
        "the estimated propensities are off" if estimated else "the propensities are not those of the logged actions"
    )
    return f"The mean importance weight is {mean:.3g}, far from 1: {cause}, or {check}. Log with more exploration."


def source(estimated: bool) -> str:
    return "propensities were estimated, as the log has none" if estimated else "propensities are the logged ones"
