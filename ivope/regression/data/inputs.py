"""The arguments of a regression, checked and encoded."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from itertools import islice
from typing import Any

import numpy as np
import torch

from ivope.errors import InputError
from ivope.iv import Rows, Sparse
from ivope.regression.data.encoding import Encoding, Matrix, dense, joined

# Some of the rows: x, z, y, covariates, weight and cluster by name, as the caller gave them.
Piece = Mapping[str, Any]


@dataclass(frozen=True, eq=False)
class Layout:
    """How each argument is encoded. All pieces of one regression share it."""

    x: Encoding
    z: Encoding
    y: Encoding
    covariates: Encoding | None
    intercept: bool

    @classmethod
    def of(cls, pieces: Callable[[], Iterator[Piece]], intercept: bool) -> "Layout":
        first = next(pieces())

        def encoding(name: str) -> Encoding:
            def others() -> Iterator[Any]:
                yield from (piece[name] for piece in islice(pieces(), 1, None))

            return Encoding.of(name, first[name], others(), intercept)

        for name in ("x", "z", "y"):
            if first.get(name) is None:
                raise InputError(f"{name} is missing; give the treatment x, the instruments z and the outcome y")
        covariates = None if first.get("covariates") is None else encoding("covariates")
        return cls(encoding("x"), encoding("z"), _single(encoding("y")), covariates, intercept)

    @property
    def regressors(self) -> list[Encoding]:
        return [self.x, self.covariates] if self.covariates else [self.x]

    @property
    def shift(self) -> np.ndarray:
        return np.concatenate([np.zeros(e.width) if e.shift is None else e.shift for e in self.regressors])

    @property
    def y_shift(self) -> float:
        return 0.0 if self.y.shift is None else float(self.y.shift[0])


def _single(encoding: Encoding) -> Encoding:
    if encoding.width != 1 or encoding.categorical:
        held = "categories" if encoding.categorical else f"rows of shape {encoding.shape}"
        raise InputError(f"{encoding.argument} has {held}; give one number for each row")
    return encoding


class Clusters:
    """Numbers cluster labels in the order that they are met, over any number of pieces."""

    def __init__(self) -> None:
        self.known: Any = None

    def __call__(self, labels: Any) -> np.ndarray:
        import pandas as pd

        labels = np.asarray(labels).squeeze()
        if labels.ndim > 1:
            raise InputError(f"cluster has shape {labels.shape}; give one label for each row")
        codes, distinct = pd.factorize(labels.ravel())
        if (codes < 0).any():
            raise InputError(f"cluster is empty or NaN at row {codes.argmin()} (counting from 0); give it a label")
        self.known = pd.Index(distinct) if self.known is None else self.known.append(pd.Index(distinct)).unique()
        return np.asarray(self.known.get_indexer(distinct))[codes]


@dataclass(frozen=True, eq=False)
class Inputs:
    """One piece, with a row of numbers in every argument for each case."""

    layout: Layout
    x: Matrix
    z: Matrix
    y: np.ndarray
    covariates: Matrix | None
    weight: np.ndarray
    cluster: np.ndarray | None

    @classmethod
    def of(cls, layout: Layout, piece: Piece, clusters: Clusters, first_row: int = 0) -> "Inputs":
        _check_order(piece)
        y = dense(layout.y(piece["y"], first_row))[:, 0].astype(np.float64)
        weight = np.ones(len(y))
        if (given := piece.get("weight")) is not None:
            weight = dense(_single(Encoding.of("weight", given, (), False))(given, first_row))[:, 0].astype(np.float64)
        if (weight < 0).any():
            raise InputError(
                f"weight is negative at row {first_row + (weight < 0).argmax()}; give weights of 0 or more"
            )
        covariates = layout.covariates(piece["covariates"], first_row) if layout.covariates else None
        cluster = None if piece.get("cluster") is None else clusters(piece["cluster"])
        x, z = layout.x(piece["x"], first_row), layout.z(piece["z"], first_row)
        for name, value in {"x": x, "z": z, "covariates": covariates, "weight": weight, "cluster": cluster}.items():
            if value is not None and value.shape[0] != len(y):
                raise InputError(f"{name} has {value.shape[0]:,} rows, and y has {len(y):,}; give each the same rows")
        return cls(layout, x, z, y, covariates, weight, cluster)

    def where(self, rows: np.ndarray) -> "Inputs":
        arrays = {name: value for name, value in vars(self).items() if name != "layout" and value is not None}
        return replace(self, **{name: value[rows] for name, value in arrays.items()})

    def beside_covariates(self, matrix: Matrix) -> Matrix:
        return matrix if self.covariates is None else joined([matrix, self.covariates])

    def rows(self) -> Rows:
        """What the linear solvers take. Covariates follow the columns of both x and z."""
        layout = self.layout
        shared = [layout.covariates.shifted(self.covariates)] if layout.covariates else []
        x, z = (Sparse.of(joined([side, *shared])) for side in (layout.x.shifted(self.x), layout.z.shifted(self.z)))
        cluster = None if self.cluster is None else torch.from_numpy(self.cluster)
        return Rows(x, z, torch.from_numpy(self.y - layout.y_shift), torch.from_numpy(self.weight), cluster)


def _check_order(piece: Piece) -> None:
    """Rows are matched by position, which a sorted or shuffled frame would silently break."""
    labelled = {name: value.index for name, value in piece.items() if hasattr(value, "iloc")}
    for name, index in labelled.items():
        other, first = next(iter(labelled.items()))
        if not index.equals(first) and len(index) == len(first) and index.isin(first).all():
            raise InputError(
                f"{name} and {other} have the same row labels in different orders; align them, or pass arrays to "
                "match rows by position"
            )
