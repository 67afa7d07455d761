"""Tests of an exact fit's instruments: whether they agree, and which effects they allow."""

import numpy as np
import scipy.special

from ivope.regression.intervals import AndersonRubin
from ivope.regression.linear.exact import Root, TwoStage
from ivope.regression.linear.scores import Scores

OVERIDENTIFICATION_LEVEL = 0.01
# A robust covariance of k moments needs this many clusters for each.
CLUSTERS_FOR_A_MOMENT = 2
# Variance counts as uneven if it raises the moments' own by this factor.
UNEVEN = 1.2
# An instrument that explains this much of a treatment is that treatment.
SAME = 0.9999


def overidentification_p(stage: TwoStage, scores: Scores, clusters: list[int], factor: float) -> float | None:
    """Hansen's J, which for two-stage least squares is Wooldridge's score test. None where there is none.

    `scores` are those of the fit's residuals. `factor` corrects them where they have lost many degrees of freedom.
    """
    form, noise = stage.reduced_form, _among_instruments(stage, scores)
    size = noise.trace() / len(noise)
    perfect_fit = size * stage.totals.effective_rows <= 1e-20 * form.total[-1, -1]
    if perfect_fit or min(clusters, default=np.inf) < CLUSTERS_FOR_A_MOMENT * len(noise):
        return None
    white = Root.of(noise / size, np.arange(len(noise))).whiten(form.moments) / size**0.5
    if (freedom := len(white) - len(stage.treatments)) < 1:
        return None
    left = white[:, -1] - white[:, :-1] @ np.linalg.lstsq(white[:, :-1], white[:, -1])[0]
    return float(scipy.special.chdtrc(freedom, left @ left / (factor if factor > 1.1 else 1)))


def anderson_rubin(stage: TwoStage, theta: np.ndarray, scores: Scores, factor: float) -> AndersonRubin:
    """For one treatment. `scores` are those of the residuals of `theta`.

    The robust form divides by the moments' mean variance, as the effective F does, with Satterthwaite's degrees of
    freedom. With one instrument that is the usual robust test.
    """
    form, (own,) = stage.reduced_form, stage.treatments
    count, unit = len(form.moments), float(stage.totals.x.scale[own])
    turn = np.array([[1 / unit, 0], [-theta[own], 1]])  # to the treatment in its own units, and the residual
    explained, total = (turn @ matrix @ turn.T for matrix in (form.explained, form.total))
    noise, centre = (total - explained) / stage.freedom, float(theta[own]) * unit
    among = factor * _among_instruments(stage, scores)
    residual = among.trace() / count
    if residual <= (0 if stage.totals.clustered else UNEVEN * noise[1, 1]) or total[1, 1] <= 0:
        return AndersonRubin(centre, explained / count, noise, count, False)

    def variance(on_x: np.ndarray, on_y: float) -> float:
        return factor * float(_among_instruments(stage, stage.scores(on_x, on_y)).trace()) / count

    # Their covariance follows from the variance of a sum, in which the two are of one size.
    net, size = form.net[:, 0] / unit, (total[1, 1] / total[0, 0]) ** 0.5
    treatment = variance(net, 0.0)
    both = (variance(theta - size * net, 1.0) - residual - size**2 * treatment) / (2 * size)
    noise, freedom = np.array([[treatment, both], [both, residual]]), among.trace() ** 2 / np.square(among).sum()
    return AndersonRubin(centre, explained / count, noise, max(float(freedom), 1.0), True)


def faults(stage: TwoStage, p: float | None) -> list[str]:
    """`p` is the test of over-identification's."""
    form, found = stage.reduced_form, []
    if (form.explained.diagonal() > SAME * form.total.diagonal())[:-1].any():
        found.append(
            "the instruments hold the treatment itself, or give it exactly, so this is plain regression. That is "
            "causal only if the treatment was assigned at random. Otherwise remove that instrument."
        )
    if p is not None and p < OVERIDENTIFICATION_LEVEL:
        found.append(
            f"the instruments disagree: the over-identification test fails (p = {p:.2g}). One of them may act on the "
            "outcome directly, or the effect may differ among the cases that they move. Try each alone."
        )
    return found


def _among_instruments(stage: TwoStage, scores: Scores) -> np.ndarray:
    return np.asarray(stage.instruments.T @ scores.matrix[:-1, :-1] @ stage.instruments)
