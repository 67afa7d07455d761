"""What one pass over a linear problem's rows shows, which every linear solver starts from."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from ivope.errors import InputError
from ivope.iv.sparse import Rows, Shards, Standard
from ivope.regression.answer import Linear
from ivope.regression.data.inputs import Layout


@dataclass(frozen=True, eq=False)
class Totals:
    """`rows` counts those with weight, and `effective_rows` allows for uneven weights.

    `entries` counts the non-zeros of x and z, and `rarest` those of the column with fewest.
    """

    layout: Layout
    shard_rows: list[int]
    rows: int
    effective_rows: float
    entries: int
    rarest: int
    weight: float
    y_mean: float
    x: Standard
    z: Standard
    clustered: bool

    @classmethod
    def of(cls, layout: Layout, shards: Shards) -> "Totals":
        shard_rows, rows, clustered, weight, squares, y, *sums = shards.sum(_totals)
        if not weight > 0:
            raise InputError("weight is 0 in every row; give some rows a positive weight")
        x, z = (Standard.of(side[:, 1] / weight, side[:, 2] / weight, layout.intercept) for side in sums)
        counts, y_mean = torch.cat([side[:, 0] for side in sums]), y / weight * layout.intercept
        entries, rarest = int(counts.sum()), int(counts.min())
        return cls(
            layout, shard_rows, rows, weight**2 / squares, entries, rarest, weight, y_mean, x, z, bool(clustered)
        )

    @property
    def treatments(self) -> int:
        """The columns of x that vary."""
        return int(self.x.live[: self.layout.x.width].sum())

    @property
    def instruments(self) -> int:
        return int(self.z.live[: self.layout.z.width].sum())

    def in_caller_units(self, matrix: np.ndarray) -> np.ndarray:
        """Columns of standardised coefficients and then the mean outcome, as the caller's and then the intercept."""
        layout, slopes = self.layout, self.x.scale.numpy()[:, None] * matrix[:-1]
        intercept = matrix[-1] - self.x.mean.numpy() @ slopes
        if layout.covariate_basis is not None:
            slopes[layout.x.width :] = layout.covariate_basis @ slopes[layout.x.width :]
        return np.vstack([slopes, intercept - layout.shift @ slopes])

    def line(self, theta: np.ndarray) -> Linear:
        values = self.in_caller_units(np.r_[theta, self.y_mean + self.layout.y_shift][:, None])[:, 0]
        return Linear(values[:-1], float(values[-1]))

    def counting_faults(self) -> list[str]:
        """Why the counts of columns alone show that the model is not identified."""
        faults = []
        if self.instruments < self.treatments:
            faults.append(
                f"not identified: {self.treatments:,} treatments have only {self.instruments:,} instruments, so only "
                "the ridge makes the coefficients unique. Add instruments, or merge treatments."
            )
        if constant := self.layout.x.width - self.treatments:
            faults.append(f"not identified: {constant:,} columns of x never vary, and get coefficient 0. Remove them.")
        return faults

    def check(self, columns: int) -> None:
        """`columns` is how many the rows must outnumber."""
        columns += self.layout.absorbed
        if self.rows < columns + 2:
            raise InputError(
                f"x, z and y have only {self.rows:,} rows with weight, and this model needs at least {columns + 2:,}; "
                "give more rows, or fewer columns in z and covariates"
            )
        for name, count in (("z", self.instruments), ("x", self.treatments)):
            if not count:
                raise InputError(f"{name} is constant, so no effect can be seen; give a column that varies")


def _totals(rows: Rows) -> list[list[int] | float | Tensor]:
    weight = rows.weight
    counts = [len(weight)], int(torch.count_nonzero(weight)), rows.cluster is not None
    sums = [side.column_sums(weight) for side in (rows.x, rows.z)]
    return [*counts, float(weight.sum()), float(weight @ weight), float(weight @ rows.y), *sums]
