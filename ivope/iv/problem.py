"""The problem that every IV estimator solves: find h with E[y - stencil(h) | z] = 0.

h maps a point to one number for each output. A stencil is a linear functional of h for each row: a few terms, each
a point and a coefficient on each output. Plain IV is one term with coefficient 1.
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from ivope.numerics.hashing import fingerprints


@dataclass(frozen=True, eq=False)
class Points:
    """Points `[n, d]`. `pixels` marks the columns that belong to images, and so have one unit."""

    values: np.ndarray
    pixels: np.ndarray | None = None

    @cached_property
    def fingerprints(self) -> np.ndarray:
        return fingerprints(self.values)


@dataclass(frozen=True, eq=False)
class Term:
    """For each row, a point and a coefficient on each output of h there. `coefficients` is `[n, outputs]`."""

    points: Points
    coefficients: np.ndarray


Stencil = tuple[Term, ...]


@dataclass(frozen=True, eq=False, repr=False)
class Problem:
    """An IV regression of `y` on `stencil`.

    Attributes:
        instrument: z, as a point and a one-hot class for each row.
        y: the outcome `[n]`.
        weight: row weights `[n]`, with mean 1.
        target: a term whose mean is the quantity wanted. Fits report how each row bears on it.
    """

    stencil: Stencil
    instrument: Term
    y: np.ndarray
    weight: np.ndarray
    target: Term

    @property
    def exogenous(self) -> int:
        """How many of the stencil's first terms are the instrument itself: 1 in a Bellman equation, else 0."""
        return int(self.stencil[0] is self.instrument)

    @property
    def outputs(self) -> int:
        return self.stencil[0].coefficients.shape[1]

    @cached_property
    def classes(self) -> np.ndarray:
        """The instrument's class for each row `[n]`."""
        return self.instrument.coefficients.argmax(1)

    @cached_property
    def mass(self) -> np.ndarray:
        """The stencil of the constant 1, for each row `[n]`."""
        return np.sum([np.einsum("na->n", term.coefficients, dtype=np.float64) for term in self.stencil], axis=0)

    @cached_property
    def level(self) -> float:
        """The constant h that zeroes the mean residual. Fits are centred on it."""
        return float(self.weight @ self.y / (self.weight @ self.mass))

    @property
    def centred_y(self) -> np.ndarray:
        return self.y - self.level * self.mass

    @cached_property
    def scale(self) -> float:
        """Roughly how far h strays from its level: residuals add up in it over about 1 / mass rows."""
        spread = float(np.sqrt(self.weight @ self.centred_y**2 / abs(self.weight @ self.mass)))
        return max(spread, 1e-4 * abs(self.level)) or 1.0

    @property
    def z(self) -> np.ndarray:
        """The instrument `[n, d]`: its point, then its class if there are several."""
        if self.instrument.coefficients.shape[1] == 1:
            return self.instrument.points.values
        return np.column_stack([self.instrument.points.values, self.classes])

    @property
    def x(self) -> np.ndarray:
        """The treatment, one row each."""
        return np.column_stack([term.points.values for term in self.stencil])

    def __repr__(self) -> str:
        return f"Problem(z: {self.z.shape}, x: {self.x.shape}, y: {self.y.shape})"
