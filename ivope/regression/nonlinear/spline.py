"""A quick curve: a few chosen terms of each treatment, added to a function of the covariates.

It is fitted beside terms of the first stage's residuals, as control functions (Newey, Powell and Vella 1999). A
treatment of two values has no curve. Its effect may differ with the covariates, and the sieve fits that.
"""

from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from ivope.iv import Settings
from ivope.regression.data.encoding import dense
from ivope.regression.data.inputs import Inputs
from ivope.regression.nonlinear.partially_linear import covariates_of
from ivope.regression.nonlinear.selection import Selection
from ivope.regression.nonlinear.sieve import FirstStage, Sieve
from ivope.regression.nonlinear.terms import Expansion, Factor

# What is left of a treatment with few values gives the treatment away, and its bends would absorb the effect.
FEW_VALUES = 30


@dataclass(frozen=True, kw_only=True)
class Spline(Settings):
    name: ClassVar[str] = "spline"

    def fit(self, inputs: Inputs, first: FirstStage, varying: list[Factor]) -> Expansion:
        if two_valued(inputs):
            return Sieve.of(inputs, first, inputs.y, varying, "none").expansion()
        x = dense(inputs.x).astype(float)
        matrix, y = np.hstack([x, covariates_of(inputs)]), inputs.y[:, None]
        count, width = x.shape[1], matrix.shape[1]
        bent = [*range(width), *(width + k for k in range(count) if len(np.unique(x[:, k])) > FEW_VALUES)]
        selection = Selection.of(np.hstack([matrix, x - first.fitted]), y, inputs.weight, bent, range(count, width))
        whole = selection.fit(y)
        kept = whole.terms[:, 0, 0] < width
        curve = Expansion(whole.terms[kept], whole.coef[kept, 0])
        curve.coef[0] += np.average(inputs.y - curve(matrix), weights=inputs.weight)
        return curve


def two_valued(inputs: Inputs) -> bool:
    return inputs.layout.x.width == 1 and len(np.unique(dense(inputs.x))) == 2
