"""The importance-weighted mean of a reward model's residuals: with heavy weights capped, and shrunk by its evidence."""

from dataclasses import dataclass

import numpy as np

from ivope.ope.importance.modelled import Modelled

# The prior on the size of the model's error, in standard errors of the correction: most often none, with a long tail.
SIZES = np.array([0, 0.5, 1, 2, 4, 8, 16, 64, 1024])
PRIOR = np.array([4, 2, 1, 0.5, 0.25, 0.12, 0.06, 0.03, 0.01])
SHRINKAGE = 0.3  # a ridge may have cost the model this share of a policy's advantage, up to 2 standard errors
PLAIN = 25.0  # past this excess of chi-square over the bands, the model is plainly wrong and nothing is shrunk
BAND = 3.0  # rows whose weights lie within this factor share an error
LIKENESS = 0.7  # the correlation of the errors of neighbouring bands


@dataclass(frozen=True, eq=False)
class Correction:
    """What importance weights add to a model's value.

    Attributes:
        weights: `[n]`, adding to 1, or all 0 where no logged action is the policy's.
        capped: the ratios `[n]` under the cap.
        left: the share of the policy's actions that the cap leaves to the model.
        bias: the standard deviation allowed for that share.
        whole, error, shrunk: the weighted mean of the residuals, its standard error, and its posterior mean.
    """

    weights: np.ndarray
    capped: np.ndarray
    left: float
    bias: float
    whole: float
    error: float
    shrunk: float

    @classmethod
    def of(
        cls, ratio: np.ndarray, shares: np.ndarray, model: Modelled, scale: float, advantage: float = 0.0
    ) -> "Correction":
        """`shares` `[n]` weight the rows, and add to 1. The model may be out by about `scale` where rows are few.

        `advantage` is what the model gives the policy over one that is blind to the state. The cap is
        that with the least variance plus squared bias (as in Su et al. 2020).
        """
        rows = np.flatnonzero((ratio > 0) & (shares > 0))
        own, variance, residual = shares[rows], model.variance[rows], model.residual[rows]
        weights, raw = np.zeros(len(ratio)), ratio[rows]
        if not own @ raw > 1e-100:
            return cls(weights, ratio, 1.0, scale, 0.0, 0.0, 0.0)

        usual = own @ np.minimum(raw, np.sort(raw)[-min(3, len(raw))])  # whatever one or two freak rows say

        def judged(cap: float) -> tuple[float, float, float]:
            terms = own * np.minimum(raw, cap)
            total, noise = terms.sum(), 2 * np.sqrt(max(terms @ terms - terms.sum() ** 2 * (shares @ shares), 0))
            # The ratios have a mean of 1, which tells what the cap cuts better than the few rows above it do.
            left = float(np.clip(np.clip(usual - total, 1 - total - noise, 1 - total + noise), 0, 1))
            return terms**2 @ variance / total**2 + (scale * left) ** 2, left, cap

        caps = 2.0 ** np.arange(1, np.log2(max(min(raw.max(), len(ratio)), 2)) + 1)
        _, left, cap = min(map(judged, caps))
        capped = np.minimum(raw, cap)
        weights[rows] = kept = own * capped / (own @ capped)
        band = np.unique(np.floor(np.log(capped.clip(min=0.5)) / np.log(BAND)), return_inverse=True)[1]
        mass = np.bincount(band, kept).clip(1e-100)
        means = np.bincount(band, kept * residual) / mass
        squares = np.maximum(*(np.bincount(band, kept**2 * each) for each in (variance, (residual - means[band]) ** 2)))
        shrunk = _posterior_mean(mass, means, squares / mass**2, SHRINKAGE * abs(advantage))
        whole, error = float(mass @ means), float(np.sqrt(squares.sum()))
        return cls(weights, np.minimum(ratio, cap), left, scale * left, whole, error, shrunk)


def _posterior_mean(mass: np.ndarray, means: np.ndarray, noise: np.ndarray, least: float) -> float:
    """Of mass . e, where each band's mean residual is its error e plus noise, and e is a Gaussian process."""
    error = np.sqrt(mass**2 @ noise)
    if not error > 0 or np.sum(means**2 / noise.clip(1e-300) - 1) > PLAIN:
        return float(mass @ means)
    means, noise, place = means / error, (noise / error**2).clip(1e-6, 1e12), np.arange(len(mass))
    signal = (SIZES[:, None, None] ** 2 + min(least / error, 2) ** 2) * LIKENESS ** np.abs(place[:, None] - place)
    total = signal + np.diag(noise)
    solved = np.linalg.inv(total) @ means
    evidence = np.log(PRIOR) - solved @ means / 2 - np.linalg.slogdet(total)[1] / 2
    chance = np.exp(evidence - evidence.max())
    return float(error * np.einsum("s,k,skl,sl->", chance / chance.sum(), mass, signal, solved))
