"""y = b x + g(covariates) + e, with cross-fitted controls (Chernozhukov et al. 2018).

What the covariates predict beyond a line is taken out of y, x and z, each row's by a fit that never saw that row or
its cluster. An exact linear fit follows, so b is not regularised, and errors in the controls enter only as products.
"""

import math
from dataclasses import dataclass, replace
from typing import ClassVar

import numpy as np

from ivope.errors import InputError
from ivope.iv import Settings
from ivope.regression.answer import Answer
from ivope.regression.data.encoding import dense
from ivope.regression.data.inputs import Inputs
from ivope.regression.intervals import Effect
from ivope.regression.linear.solvers import Line
from ivope.regression.nonlinear.selection import Selection, Span
from ivope.regression.nonlinear.terms import Expansion, evaluated, lines, moved

FOLDS = 5
MOST_COLUMNS = 64
# In standard errors: how much better held-out rows must be predicted, how far an estimate must move to matter, and
# how far for the line to be clearly wrong.
EVIDENCE = 2.0
MOVED = 0.5
CLEARLY = 3.0
# Bends matter too if they explain this share of the line's squared residuals.
EXPLAINED = 0.02
# Controls are costly if they multiply the standard error by this.
COSTLY = 1.5
# With less of the instruments' variance left than this, they are a function of the covariates, as at a cut-off.
LEAST_LEFT = 0.1


@dataclass(frozen=True, kw_only=True)
class PartiallyLinear(Settings):
    """One coefficient for each treatment, and any smooth function, step or product of the covariates."""

    name: ClassVar[str] = "partially_linear"

    def solve(self, inputs: Inputs, seed: int, correction: str) -> Answer:
        line = Line.of(inputs, correction).solve()[1]
        if inputs.covariates is None:
            return line
        return Controls.of(narrow(inputs, self.name), line, seed).answer(correction)


def width(inputs: Inputs) -> int:
    return len(inputs.layout.shift) + inputs.layout.z.width


def narrow(inputs: Inputs, name: str) -> Inputs:
    if width(inputs) > MOST_COLUMNS:
        raise InputError(f"{name} takes at most {MOST_COLUMNS} columns in all, not {width(inputs):,}; use auto")
    return inputs


def covariates_of(inputs: Inputs) -> np.ndarray:
    return np.zeros((len(inputs.y), 0)) if inputs.covariates is None else dense(inputs.covariates).astype(float)


def predicted_by(z: np.ndarray, x: np.ndarray, span: Span) -> np.ndarray:
    """The instruments' own part of the linear first stage, `[n, treatments]`."""
    z = span.net(z - z.mean(0))
    return np.asarray(z @ Span(z, span.weight).coef(x - x.mean(0)))


@dataclass(frozen=True, eq=False)
class Controls:
    """The covariates' bends.

    Attributes:
        guides: `[n, 1 + 2 p]`: the line's residual, the first stage's prediction and the treatments, net of a line.
        outcomes: y, x and z side by side.
        held_out: the bends of the guides and then of the outcomes, each row's from the other folds.
    """

    inputs: Inputs
    selection: Selection
    guides: np.ndarray
    outcomes: np.ndarray
    held_out: np.ndarray

    @classmethod
    def of(cls, inputs: Inputs, line: Answer, seed: int) -> "Controls":
        w, x, z = covariates_of(inputs), dense(inputs.x).astype(float), dense(inputs.z).astype(float)
        span = Span(evaluated(lines(w), w), inputs.weight)
        residual = inputs.y - x @ line.function.coef[: x.shape[1]]
        guides = span.net(np.column_stack([residual, predicted_by(z, x, span), x]))
        selection, outcomes = Selection.of(w, guides, inputs.weight), np.column_stack([inputs.y, x, z])
        both = np.hstack([guides, outcomes])
        held_out = np.zeros(both.shape)
        if selection.chosen:
            units = np.arange(len(w)) if inputs.cluster is None else inputs.cluster[:, 0]
            folds = np.random.default_rng(seed).permutation(units.max() + 1)[units] % FOLDS
            for rows in (folds == fold for fold in np.unique(folds)):
                if not rows[selection.rows].all():
                    held_out[rows] = selection.bend(both, rows)(w[rows])
        return cls(inputs, selection, guides, outcomes, held_out)

    def answer(self, correction: str) -> Answer:
        inputs, count = self.inputs, self.inputs.layout.x.width
        y, x, z = np.split(self.outcomes - self.held_out[:, self.guides.shape[1] :], [1, 1 + count], axis=1)
        answer = Line.of(inputs.having(y=y[:, 0], x=x, z=z), correction).solve()[1]
        bend = self.selection.bend(self.outcomes[:, : 1 + count])
        bend = Expansion(moved(bend.terms, count), bend.coef @ np.r_[1, -answer.function.coef[:count]])
        note = (
            "The covariates' bends were taken out by cross-fitting. Their coefficients are those of the nearest line."
        )
        return replace(answer, function=replace(answer.function, bend=bend), notes=[note, *answer.notes])

    def evidence(self) -> np.ndarray:
        """For each guide, the fall in held-out squared error over its standard error."""
        inputs, guides = self.inputs, self.guides
        gains = inputs.weight[:, None] * (guides**2 - (guides - self.held_out[:, : guides.shape[1]]) ** 2)
        if inputs.cluster is not None:
            gains = np.column_stack([np.bincount(inputs.cluster[:, 0], column) for column in gains.T])
        return np.asarray(gains.mean(0) * len(gains) ** 0.5 / (gains.std(0) + 1e-300))

    def preferred(self, line: Answer, correction: str) -> Answer:
        """The partially linear fit if the outcome or the instruments bend, and that matters."""
        count, evidence = self.inputs.layout.x.width, self.evidence()
        if line.function.errors is None or evidence[: 1 + count].max() < EVIDENCE:
            return line
        index, bend = self.guides[:, 1 : 1 + count], self.held_out[:, 1 : 1 + count]
        if ((index - bend).var(0) < LEAST_LEFT * index.var(0)).any():
            note = (
                "The instruments are nearly a function of the covariates, so the fit rests on those acting as a line."
            )
            return replace(line, notes=[note, *line.notes])
        answer = self.answer(correction)
        errors = line.function.errors[:count]
        change = np.abs(answer.function.coef - line.function.coef)[:count]
        costly = count == 1 and (error := answer.function.effect.std_error) > COSTLY * errors[0]
        if costly and change[0] < CLEARLY * (error**2 - errors[0] ** 2) ** 0.5:  # Hausman's test
            return _spanning(line, answer.function.effect)
        explained = 1 - (self.guides[:, 0] - self.held_out[:, 0]).var() / self.guides[:, 0].var()
        matters = (change > MOVED * errors).any() or (evidence[0] >= EVIDENCE and explained > EXPLAINED)
        return answer if matters else line


def _spanning(line: Answer, other: Effect) -> Answer:
    """The line, with an interval that holds whether or not it is right."""
    own = line.function.effect
    note = (
        f"With bends in the covariates (partially_linear) the effect is {other.value:.4g}, with a standard error of "
        f"{other.std_error:.2g}. That is too loose to rule out the line, so the interval spans both fits."
    )
    effect = replace(own, low=min(own.low, other.low), high=max(own.high, other.high))
    unbounded = ["weak instruments: once the covariates may bend, they do not bound the effect."]
    flags = line.flags or unbounded * math.isinf(effect.high)
    return replace(line, effect=effect, flags=flags, notes=[note, *line.notes])
