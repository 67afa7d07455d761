"""Two-stage least squares on a few terms of one treatment (Newey and Powell 2003), with no penalty."""

from dataclasses import dataclass

import numpy as np

from ivope.iv import TwoSLS
from ivope.regression.answer import Linear
from ivope.regression.data.encoding import dense
from ivope.regression.data.inputs import Inputs
from ivope.regression.linear import inference
from ivope.regression.linear.exact import TwoStage
from ivope.regression.linear.solvers import Line
from ivope.regression.nonlinear import terms as t
from ivope.regression.nonlinear.partially_linear import covariates_of
from ivope.regression.nonlinear.selection import Selection, Span

# Terms are kept while the instruments move every mix of them with this F.
LEAST_F = 5.0


@dataclass(frozen=True, eq=False)
class FirstStage:
    """A flexible regression of the treatments on z beside the covariates.

    Attributes:
        fitted: `[n, treatments]`.
        instruments: z, and the chosen terms that involve it.
    """

    fitted: np.ndarray
    instruments: np.ndarray

    @classmethod
    def of(cls, inputs: Inputs) -> "FirstStage":
        x, z = dense(inputs.x).astype(float), dense(inputs.z)
        matrix = np.hstack([z, covariates_of(inputs)])
        selection = Selection.of(matrix, x, inputs.weight)
        columns = selection.terms[..., 0]
        own = selection.terms[((columns >= 0) & (columns < z.shape[1])).any(1)]
        return cls(selection.fit(x)(matrix), np.hstack([z, t.evaluated(own, matrix)]))


@dataclass(frozen=True, eq=False)
class Sieve:
    """`line` has coefficients for the `terms` of x beside the covariates, then for the `controls`, then for others.

    `inputs` hold all those columns, and their instruments.
    """

    terms: np.ndarray
    controls: np.ndarray
    line: Linear
    inputs: Inputs

    @classmethod
    def of(cls, inputs: Inputs, first: FirstStage, y: np.ndarray, varying: list[t.Factor], correction: str) -> "Sieve":
        """The richest that the instruments support. `varying` are factors of the covariates that may multiply x."""
        w, matrix = covariates_of(inputs), dense(inputs.beside_covariates(inputs.x)).astype(float)
        controls = t.lines(w)[1:]
        if w.shape[1]:
            controls = np.concatenate([controls, Selection.of(w, np.c_[first.fitted, y], inputs.weight).terms])
        plain = t.evaluated(controls, w)
        index = Span(np.c_[np.ones(len(y)), plain], inputs.weight).net(first.fitted)
        # The prediction's powers are instruments only for what they add to the powers of the covariates' part of it.
        powers = t.evaluated(_powers(first.fitted, 3), first.fitted)
        rest = first.fitted - index
        bent = np.hstack([plain, t.evaluated(_powers(rest, 3)[1:], rest)]) if w.shape[1] else plain
        own = _powers(matrix, 1)[: len(np.unique(matrix[:, 0])) - 1]
        slope = t.standard(matrix, 0, t.LINEAR)
        products = np.array([(slope, (column + 1, *others)) for column, *others in varying], float).reshape(-1, 2, 4)
        crossed = index * t.evaluated(t.singles(varying), w)
        for count in dict.fromkeys([len(varying), min(len(varying), 1), 0]):
            for degree in range(len(own), 0, -1):
                terms, shared = np.concatenate([own[:degree], products[:count]]), bent if degree > 1 else plain
                x = t.evaluated(terms, matrix)
                z = np.hstack([powers if degree > 1 else first.instruments, crossed[:, :count]])
                posed = inputs.having(x=x, z=z, y=y, covariates=shared if shared.size else None)
                stage = _stage(posed)
                if len(terms) == 1 or (stage.unique and stage.strength.f >= LEAST_F):
                    method = inference.unbiased_method(stage) if degree == 1 else TwoSLS()
                    line = inference.answer(method, stage, correction, cautious=True).function
                    return cls(terms, t.moved(controls, 1), line, posed)
        raise AssertionError("the last candidate is always taken")

    def refit(self, y: np.ndarray) -> Linear:
        return inference.answer(TwoSLS(), _stage(self.inputs.having(y=y)), "auto").function  # type: ignore[no-any-return]

    def expansion(self) -> t.Expansion:
        """The fitted function, for a treatment of two values, which has no other columns."""
        terms = np.concatenate([self.terms, self.controls, t.singles([t.NO_FACTOR])])
        return t.Expansion(terms, np.r_[self.line.coef, self.line.intercept])


def _stage(inputs: Inputs) -> TwoStage:
    problem = Line.of(inputs)
    return TwoStage(problem.totals, problem.shards)


def _powers(matrix: np.ndarray, count: int) -> np.ndarray:
    """Of the first column: a line, a square, a cube, and `count` sigmoids."""
    values = matrix[:, 0]
    smooth = [(0, t.SIGMOID, knot, values.std() / 2) for knot in t.knots(values, count)]
    return t.singles([*(t.standard(matrix, 0, kind) for kind in (t.LINEAR, t.SQUARE, t.CUBE)), *smooth])
