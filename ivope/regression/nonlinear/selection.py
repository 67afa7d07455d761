"""Forward selection of the terms that predict something beyond a line, in the manner of Friedman's (1991) MARS.

The terms that are chosen get least-squares coefficients, so nothing is shrunk.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from ivope.numerics.sampling import spread_rows
from ivope.regression.data.conditioning import orthogonalised
from ivope.regression.nonlinear import terms as t
from ivope.regression.nonlinear.terms import Expansion, Factor, evaluated

SEARCH_ROWS = 20_000
# About this many knots are shared among the columns.
KNOTS = 48
MOST_TERMS = 60
ROWS_FOR_A_TERM = 25
ROUNDS = 3
# A product is tried if its robust chi-squared passes this, which chance seldom does among thousands.
PRODUCT_EVIDENCE = 22.0


class Span:
    """Weighted least squares on fixed columns `[n, k]`, which may nearly repeat each other."""

    def __init__(self, columns: np.ndarray, weight: np.ndarray) -> None:
        self.weight = weight / weight.mean()
        turn, shares = orthogonalised(columns * np.sqrt(self.weight)[:, None], centred=False)
        self.turn = turn[:, shares > 0]
        self.turn /= np.sqrt(self.weight @ np.square(columns @ self.turn))
        self.white = columns @ self.turn

    def coef(self, values: np.ndarray) -> np.ndarray:
        return np.asarray(self.turn @ (self.white.T * self.weight @ values))

    def net(self, values: np.ndarray) -> np.ndarray:
        """What the columns leave of `values`."""
        return np.asarray(values - self.white @ (self.white.T * self.weight @ values))


@dataclass(frozen=True, eq=False)
class Selection:
    """Candidate terms of a matrix's columns, on some of its rows, and those that predict any of the guides.

    Attributes:
        rows: which rows.
        values: the candidates' `[rows, m]`. They and the `guides` are net of the lines, times the root of the weights.
        chosen: places among the candidates.
    """

    rows: np.ndarray
    matrix: np.ndarray
    span: Span
    candidates: np.ndarray
    values: np.ndarray
    guides: np.ndarray
    gram: np.ndarray
    chosen: list[int]

    @classmethod
    def of(
        cls,
        matrix: np.ndarray,
        guides: np.ndarray,
        weight: np.ndarray,
        bent: Sequence[int] | None = None,
        paired: Sequence[int] | None = None,
    ) -> "Selection":
        """Only the columns in `bent` get terms of their own, and those in `paired` products. By default all do."""
        rows, every = spread_rows(len(matrix), SEARCH_ROWS), range(matrix.shape[1])
        matrix = matrix[rows].astype(float)
        span = Span(evaluated(t.lines(matrix), matrix), weight[rows])
        root = np.sqrt(span.weight)[:, None]
        guides = span.net(guides[rows]) * root
        bent = [column for column in (every if bent is None else bent) if len(np.unique(matrix[:, column])) > 2]
        count = int(np.clip(KNOTS // max(len(bent), 1), 3, 31))
        more = t.singles(factor for column in bent for factor in _factors(matrix, column, count))
        candidates, values, gram, chosen = more[:0], np.zeros((len(rows), 0)), np.zeros((0, 0)), list[int]()
        for turn in range(ROUNDS + 1):
            new = span.net(evaluated(more, matrix)) * root
            candidates, values, across = np.concatenate([candidates, more]), np.hstack([values, new]), values.T @ new
            gram = np.block([[gram, across], [across.T, new.T @ new]])
            chosen = _forward(gram, values.T @ guides, np.square(guides).sum(0), len(rows))
            if turn == ROUNDS:
                break
            left = guides - values[:, chosen] @ np.linalg.lstsq(values[:, chosen], guides)[0]
            more = _products(matrix, every if paired is None else paired, candidates[chosen], left * root)
            more = np.concatenate([more, _nearby(matrix, candidates[chosen], count * 8**turn)]) if turn < 2 else more
            if not len(more):
                break
        return cls(rows, matrix, span, candidates, values, guides, gram, chosen)

    @property
    def terms(self) -> np.ndarray:
        return self.candidates[self.chosen]

    def bend(self, outcomes: np.ndarray, held_out: np.ndarray | None = None) -> Expansion:
        """What the terms predict of `[n, k]` beyond a line. Rows marked in `held_out` neither choose nor fit them."""
        outcomes = self.span.net(outcomes[self.rows]) * np.sqrt(self.span.weight)[:, None]
        chosen, gram, kept = self.chosen, self.gram, np.ones(len(self.rows), bool)
        if held_out is not None:
            kept = ~held_out[self.rows]
            others, guides = self.values[~kept], self.guides * kept[:, None]
            gram = gram - others.T @ others
            chosen = _forward(gram, self.values.T @ guides, np.square(guides).sum(0), int(kept.sum()))
        coef = np.linalg.solve(gram[np.ix_(chosen, chosen)], self.values[:, chosen].T * kept @ outcomes)
        terms = self.candidates[chosen]
        line = self.span.coef(evaluated(terms, self.matrix) @ coef)
        return Expansion(np.concatenate([t.lines(self.matrix), terms]), np.vstack([-line, coef]))

    def fit(self, outcomes: np.ndarray) -> Expansion:
        """The line and the bend together."""
        bend, line = self.bend(outcomes), self.span.coef(outcomes[self.rows])
        return Expansion(bend.terms, bend.coef + np.pad(line, ((0, len(self.chosen)), (0, 0))))


def _forward(gram: np.ndarray, cross: np.ndarray, squares: np.ndarray, rows: int) -> list[int]:
    """Adds the term that most lowers any one guide's squared error, while that beats the best that chance would."""
    evidence, most = max(math.log(rows), 2 * math.log(len(gram) + 1)), min(MOST_TERMS, rows // ROWS_FOR_A_TERM)
    left, cross, floor = gram.diagonal().copy(), cross.copy(), 1e-9 * squares + 1e-300
    chosen, factor = list[int](), np.zeros((most, len(gram)))
    while len(gram) and len(chosen) < most:
        usable = left > 1e-7 * gram.diagonal() + 1e-12 * rows
        gains = (cross**2 / np.maximum(squares, floor)).max(1) * rows * usable / np.where(usable, left, 1)
        if gains[best := int(gains.argmax())] < evidence:
            break
        row = factor[len(chosen)] = (gram[best] - factor[:, best] @ factor) / left[best] ** 0.5
        step = cross[best] / left[best] ** 0.5
        left, cross, squares = left - row**2, cross - np.outer(row, step), squares - step**2
        chosen.append(best)
    return chosen


def _factors(matrix: np.ndarray, column: int, count: int) -> list[Factor]:
    values, spread = matrix[:, column], float(matrix[:, column].std())
    powers = [t.standard(matrix, column, kind) for kind in (t.SQUARE, t.CUBE)]
    smooth = [(column, t.SIGMOID, knot, spread / k) for knot in t.knots(values, min(count, 9)) for k in (1, 2)]
    sharp = [(column, kind, knot, spread) for knot in t.knots(values, count) for kind in (t.HINGE, t.STEP)]
    return [*powers, *smooth, *sharp]


def _nearby(matrix: np.ndarray, chosen: np.ndarray, count: int) -> np.ndarray:
    """Finer knots around each chosen hinge or step, whose neighbours lie 1 / `count` of the rows away."""
    found: list[Factor] = []
    for (column, kind, knot, scale), other in chosen.tolist():
        if kind in (t.HINGE, t.STEP) and other[1] == t.ONE:
            values = np.sort(matrix[:, int(column)])
            middle, reach = np.searchsorted(values, knot), len(values) // (count + 1) + 2
            near = values[max(middle - reach, 0) : middle + reach]
            found += [(column, kind, own, scale) for own in t.knots(near, 15 if kind == t.STEP else 4)]
    return t.singles(found)


def _products(matrix: np.ndarray, paired: Sequence[int], chosen: np.ndarray, left: np.ndarray) -> np.ndarray:
    """For each pair of columns whose product predicts what is `left` of a guide, its best term and its plainest."""
    if len(paired) < 2:
        return chosen[:0]
    factors = [t.standard(matrix, column, t.CLIPPED) for column in paired]
    factors += [factor for column in paired if len(paired) <= 12 for factor in _factors(matrix, column, 1)]
    factors += [factor for factor, other in chosen.tolist() if other[1] == t.ONE and factor[0] in paired]
    values, columns = evaluated(t.singles(factors), matrix), np.array([factor[0] for factor in factors])
    values = (values - values.mean(0)).astype(np.float32)
    evidence = np.zeros((len(factors), len(factors)))
    for residual in (left / (left.std(0) + 1e-300)).T.astype(np.float32):
        scores = values * residual[:, None]
        evidence = np.maximum(evidence, (scores.T @ values) ** 2 / (np.square(scores).T @ np.square(values) + 1e-6))
    places = np.argwhere((evidence > PRODUCT_EVIDENCE) & (columns[:, None] < columns))
    best = {(columns[i], columns[j]): (factors[i], factors[j]) for i, j in places[evidence[*places.T].argsort()]}
    plain = [tuple(t.standard(matrix, int(column), t.CLIPPED) for column in pair) for pair in best]
    return np.array([*best.values(), *plain], float).reshape(-1, 2, 4)
