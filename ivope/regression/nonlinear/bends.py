"""Whether a treatment's effect bends, or differs with the covariates: score tests that allow for uneven variance.

If the model is right, its residual is unrelated to every function of the instruments. The functions tried are powers
of the first stage's prediction and its products with covariates, which is where a bend would show. Instruments that
merely disagree do not show there.
"""

from dataclasses import dataclass

import numpy as np
import scipy.special

from ivope.regression.data.encoding import dense
from ivope.regression.data.inputs import Inputs
from ivope.regression.nonlinear import terms as t
from ivope.regression.nonlinear.partially_linear import covariates_of, predicted_by
from ivope.regression.nonlinear.selection import Span

# Powers are of the prediction held within this many standard deviations.
REACH = 2.5
DEGREES = 3, 7
# In standard errors, for a covariate to be named as one that the effect differs with.
NAMED = 2.5


@dataclass(frozen=True, eq=False)
class Bends:
    """`p` allows for all the tests made. `varying` has the factors that the effect differs with, clearest first."""

    p: float
    varying: list[t.Factor]

    @classmethod
    def of(cls, inputs: Inputs, residual: np.ndarray, controls: np.ndarray) -> "Bends":
        """`controls` are terms of the covariates, which are taken out along with their lines."""
        w, x = covariates_of(inputs), dense(inputs.x).astype(float)
        span = Span(t.evaluated(np.concatenate([t.lines(w), controls]), w), inputs.weight)
        index, x = predicted_by(dense(inputs.z).astype(float), x, span), span.net(x)
        residual = span.net(residual)
        inverse = np.linalg.pinv(index.T * span.weight @ x)
        residual -= x @ (inverse @ (index.T * span.weight @ residual))
        if residual.std() <= 1e-6 * span.net(inputs.y).std():  # an exact fit, but for rounding
            return cls(1.0, [])

        def scores(tests: np.ndarray) -> np.ndarray:
            """Less what estimating the line takes from each test, and without those that it takes whole."""
            left = span.net(tests)
            left -= index @ (inverse.T @ (x.T * span.weight @ left))
            left *= left.std(0) > 1e-6 * np.abs(tests).mean(0)
            return np.asarray(left * (span.weight * residual)[:, None])

        held = (index / (index.std(0) + 1e-300)).clip(-REACH, REACH)
        families = [np.polynomial.legendre.legvander(held / REACH, degree)[..., 2:] for degree in DEGREES]
        chances = [_joint(scores(family.reshape(len(w), -1))) for family in families]
        factors = [t.standard(w, column, t.CLIPPED) for column in range(w.shape[1])]
        factors += [t.standard(w, column, t.SQUARE) for column, own in enumerate(w.T) if len(np.unique(own)) > 2]
        partners = np.hstack([t.evaluated(t.singles(factors), w), held[:, 1:]])
        products = scores((partners[:, :, None] * held[:, None]).reshape(len(w), -1))
        sizes = np.abs(products.sum(0)) / np.sqrt(np.square(products).sum(0) + 1e-300)
        if sizes.any():
            chances += [_joint(products), 2 * np.count_nonzero(sizes) * float(scipy.special.ndtr(-sizes.max()))]
        sizes = sizes[:: held.shape[1]][: len(factors)]
        varying = [factors[place] for place in np.argsort(-sizes) if sizes[place] > NAMED]
        return cls(min(1.0, len(chances) * min(chances)), varying)


def _joint(scores: np.ndarray) -> float:
    """The p-value for all columns of `[n, k]` having mean 0."""
    scores = scores / np.sqrt(np.square(scores).sum(0) + 1e-300)
    variance, axes = np.linalg.eigh(scores.T @ scores)
    kept = variance > 1e-8
    statistic = np.square(scores.sum(0) @ axes[:, kept]) @ (1 / variance[kept])
    return float(scipy.special.chdtrc(kept.sum(), statistic)) if kept.any() else 1.0
