"""A policy that was fitted on the log has chosen the log's lucky actions, and the same log then overrates it."""

from dataclasses import dataclass, replace

import numpy as np

from ivope.numerics.sampling import spread_rows
from ivope.ope.model_free.counts import Counts
from ivope.ope.study import Study
from ivope.ope.supervised.behaviour import Behaviour
from ivope.ope.uncertainty import Z

MOST_LUCK = 10.0  # in standard errors; fitted Q iteration with trees gains 4 to 9
QUIRKY_SHARE = 0.2
TESTED_ROWS = 60_000
DRAWS = 200
EXTRA_NOISE = 0.5
PRIOR_ROWS = 5  # a state's noise leans on the whole log's by this many rows
MOST_NUMBERS = 4 * 10**6


def quirks(study: Study) -> np.ndarray:
    """For each row, how far a smooth, cross-fitted copy of the policy fails to foresee that it takes that action."""

    def find() -> np.ndarray:
        log, rows = study.log, spread_rows(len(study.log), TESTED_ROWS)
        if study.samples:
            return np.zeros(len(log))
        favourite = log.ask(study.policy, log.obs, np.random.default_rng(study.seed)).argmax(1)
        copy = Behaviour(replace(log, action=favourite), study.seed).held_out(rows)
        missed = (1 - copy[np.arange(len(rows)), favourite[rows]]) * (favourite == log.action)[rows]
        return np.bincount(rows, missed * len(log) / len(rows), len(log))

    return study.once(quirks, find)


def gains_by_quirks(study: Study, rows: np.ndarray, gains: np.ndarray) -> bool:
    """Whether the policy's `gains` at these rows lie in its quirks."""
    lost = gains * quirks(study)[rows]
    return bool(lost.sum() > max((Z + 1) * np.linalg.norm(lost), QUIRKY_SHARE * gains.sum()))


@dataclass(frozen=True, eq=False)
class Advantages:
    """Each cell's mean backup less its state's, under a prior that is learned from all states: each action's common
    effect, and how far states depart from that.

    Attributes:
        observed, noise: `[states, actions]`, and the variance of its sampling error.
        expected, doubt: the posterior's mean and standard deviation. A posterior is not biased by selection.
        spread: the typical size of a real advantage in each state.
    """

    seen: np.ndarray
    observed: np.ndarray
    noise: np.ndarray
    expected: np.ndarray
    doubt: np.ndarray
    spread: np.ndarray

    @classmethod
    def of(cls, counts: Counts, backups: np.ndarray) -> "Advantages":
        cells, states = counts.means(backups)
        seen, observed = counts.rows > 0, cells - states[:, None]
        squares = counts.total((backups - cells.ravel()[counts.cell]) ** 2).sum(1)
        freedom = counts.rows.sum(1) - seen.sum(1)
        usual = squares.sum() / freedom.sum() if freedom.any() else backups.var()
        floor = 1e-12 * backups.var() + 1e-300
        noise = ((squares + PRIOR_ROWS * usual) / (freedom + PRIOR_ROWS))[:, None] / np.maximum(counts.rows, 1) + floor
        common = _common_effects(observed, seen / noise)
        variances = np.r_[0, (np.square(observed).max() + floor) * 4.0 ** -np.arange(10)]
        likelihood = np.column_stack([_log_likelihood(observed - common, noise + own, seen) for own in variances])
        likelihood = np.exp(likelihood - likelihood.max(1, keepdims=True))
        prior = np.full(len(variances), 1 / len(variances))
        informative = likelihood[seen.sum(1) > 1]
        for _ in range(100 if len(informative) else 0):  # EM, for the prior that makes the states likeliest
            prior = (prior * ((1 / (informative @ prior)) @ informative) + 0.1) / (len(informative) + 0.1 * len(prior))
        posterior = likelihood * prior / (likelihood @ prior)[:, None]
        real = sum(chance[:, None] * own / (own + noise) for chance, own in zip(posterior.T, variances, strict=True))
        expected, doubt = seen * (common + real * (observed - common)), seen * np.sqrt(real * noise)
        return cls(seen, observed, noise, expected, doubt, np.sqrt(posterior @ variances + common.var()))

    @property
    def real(self) -> np.ndarray:
        """The share of each observed advantage that is likely to be real."""
        return np.divide(self.expected, self.observed, 1.0 * self.seen, where=self.observed != 0).clip(0, 1)

    def luck(self, chances: np.ndarray, rng: np.random.Generator) -> float:
        """By how many standard deviations the policy follows the observed advantages more than one that knew the true
        ones would. No policy made without the log can expect to do that."""
        doubtful = np.flatnonzero(self.seen.sum(1) > 1)
        doubtful = rng.permutation(doubtful)[: MOST_NUMBERS // DRAWS // chances.shape[1]]
        seen, observed, noise = (part[doubtful] for part in (self.seen, self.observed, self.noise))
        truths = self.expected[doubtful] + self.doubt[doubtful] * rng.standard_normal((DRAWS, *seen.shape))
        known = np.take_along_axis(observed[None], np.where(seen, truths, -np.inf).argmax(2)[..., None], 2)[..., 0]
        # An exploring policy is judged by its favourite action. Only states in doubt tell anything.
        mine = np.take_along_axis(observed, (chances[doubtful] * seen).argmax(1)[:, None], 1)[:, 0]
        unit = (known.std(0) > 0) / np.sqrt((noise * seen).sum(1) / seen.sum(1))
        return float((mine @ unit - (known @ unit).mean()) / ((known @ unit).std() + 1e-12))

    def unlucky(self, rng: np.random.Generator) -> np.ndarray:
        """The share of each advantage that is left without the luck of choosing the best observed action.

        That luck is Stein's covariance of the choice with the noise, found by adding a little more noise. It needs no
        prior, so it also sees near ties at the top among actions that differ widely.
        """
        observed = np.where(self.seen, self.observed, -np.inf)
        best = (observed == observed.max(1, keepdims=True)) & (self.observed > 0)
        draws, total = int(np.clip(MOST_NUMBERS // observed.size, 4, DRAWS)), np.zeros(len(observed))
        for _ in range(draws):
            noise = np.sqrt(self.noise) * rng.standard_normal(observed.shape)
            for signed in noise, -noise:
                total += np.take_along_axis(signed, (observed + EXTRA_NOISE * signed).argmax(1)[:, None], 1)[:, 0]
        luck = total / (2 * draws) * np.hypot(1, 1 / EXTRA_NOISE)
        return np.where(best, 1 - luck[:, None] / np.maximum(self.observed, 1e-300), 1).clip(0, 1)


def _common_effects(observed: np.ndarray, precision: np.ndarray) -> np.ndarray:
    """Each action's mean advantage over the states, as far as it passes what the luckiest action would show by chance
    (Breiman's garrote, at the universal threshold)."""
    total = precision.sum(0) + 1e-300
    mean = (precision * observed).sum(0) / total
    return mean * (1 - max(2 * np.log(len(mean)), Z**2) / np.maximum(total * mean**2, 1e-9)).clip(min=0)


def _log_likelihood(observed: np.ndarray, variance: np.ndarray, seen: np.ndarray) -> np.ndarray:
    """Of each state's cells, around a mean of their own."""
    precision = seen / variance
    total = precision.sum(1) + ~seen.any(1)
    mean = (precision * observed).sum(1, keepdims=True) / total[:, None]
    return -((precision * (observed - mean) ** 2 + seen * np.log(variance)).sum(1) + np.log(total)) / 2
