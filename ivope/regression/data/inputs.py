"""The arguments of a regression, checked and encoded."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from itertools import islice
from typing import Any

import numpy as np
import scipy.sparse
import torch

from ivope.errors import InputError
from ivope.iv.sparse import Rows, Sparse
from ivope.regression.data.conditioning import conditioner
from ivope.regression.data.encoding import IN_ORDER, Encoding, Matrix, as_csr, dense, is_table, joined

# Some of the rows: x, z, y, covariates, weight, cluster and absorb by name, as the caller gave them.
# Under "row" it may hold their numbers in the caller's data.
Piece = Mapping[str, Any]


@dataclass(frozen=True, eq=False)
class Layout:
    """How each argument is encoded. All pieces of one regression share it.

    Attributes:
        z_basis, covariate_basis: linear solvers see those columns times this matrix, if they nearly repeat each other.
        absorbed: the count of fixed effects that were taken out of the rows, beyond the intercept.
        nested: how many of them lie within a cluster.
    """

    x: Encoding
    z: Encoding
    y: Encoding
    covariates: Encoding | None
    intercept: bool
    z_basis: scipy.sparse.csr_array | None = None
    covariate_basis: scipy.sparse.csr_array | None = None
    absorbed: int = 0
    nested: int = 0

    @classmethod
    def of(cls, pieces: Callable[[], Iterator[Piece]], intercept: bool) -> "Layout":
        first = next(pieces())
        check_given(first)

        def encoding(name: str) -> Encoding:
            def others() -> Iterator[Any]:
                yield from (piece[name] for piece in islice(pieces(), 1, None))

            return Encoding.of(name, first[name], others(), intercept)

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


def label_columns(argument: str, value: Any) -> list[Any]:
    """Columns of labels, from a frame, a series, an array or a list of columns."""
    if is_table(value):
        from ivope.regression.data.categories import as_table

        return [column.to_pandas().array for column in as_table(argument, value).columns]
    if isinstance(value, list | tuple) and value and np.ndim(value[0]) == 1 and len(value[0]) > len(value):
        return [own for column in value for own in label_columns(argument, column)]
    labels = np.asarray(value)
    if not labels.size or labels.ndim not in (1, 2):
        raise InputError(f"{argument} has shape {labels.shape}; give a label for each row, in one column or several")
    return list(labels.reshape(len(labels), -1).T)


def label_codes(argument: str, labels: Any, row_numbers: Any = IN_ORDER) -> tuple[np.ndarray, Any]:
    """Each label's number in order of appearance, and the distinct labels."""
    import pandas as pd

    codes, distinct = pd.factorize(labels)
    if codes.min() < 0:
        row = row_numbers[codes.argmin()]
        raise InputError(f"{argument} is empty or NaN at row {row} (counting from 0); give it a label")
    return codes, distinct


class Clusters:
    """Numbers cluster labels in the order that they are met, over any number of pieces."""

    def __init__(self) -> None:
        self.known: dict[int, Any] = {}

    def __call__(self, labels: Any, row_numbers: Any = IN_ORDER) -> np.ndarray:
        """`[n, 1]`, or for two ways `[n, 3]`: each way, and then the cells where they cross."""
        columns = label_columns("cluster", labels)
        if len(columns) > 2 or len(columns[0]) != len(columns[-1]):
            raise InputError(f"cluster has {len(columns)} columns; give one, or two of the same length")
        codes = [self._numbered(way, column, row_numbers) for way, column in enumerate(columns)]
        if len(codes) == 2:
            codes.append(self._numbered(2, codes[0] << 32 | codes[1], row_numbers))
        return np.stack(codes).T

    def _numbered(self, way: int, labels: Any, row_numbers: Any) -> np.ndarray:
        import pandas as pd

        codes, distinct = label_codes("cluster", labels, row_numbers)
        met = pd.Index(np.asarray(distinct))
        if way not in self.known:
            self.known[way] = met
            return codes
        self.known[way] = self.known[way].append(met).unique()
        return np.asarray(self.known[way].get_indexer(met))[codes]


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
    def of(cls, layout: Layout, piece: Piece, clusters: Clusters) -> "Inputs":
        check_order(piece)
        numbers = piece.get("row", IN_ORDER)
        y = dense(layout.y(piece["y"], numbers))[:, 0].astype(np.float64)
        weight = np.ones(len(y))
        if (given := piece.get("weight")) is not None:
            weight = dense(_single(Encoding.of("weight", given, (), False))(given, numbers))[:, 0].astype(np.float64)
        if (weight < 0).any():
            raise InputError(f"weight is negative at row {numbers[(weight < 0).argmax()]}; give weights of 0 or more")
        covariates = layout.covariates(piece["covariates"], numbers) if layout.covariates else None
        cluster = None if piece.get("cluster") is None else clusters(piece["cluster"], numbers)
        x, z = layout.x(piece["x"], numbers), layout.z(piece["z"], numbers)
        others = {"x": x, "z": z, "covariates": covariates, "weight": weight, "cluster": cluster}
        for name, value in others.items():
            check_length(name, len(y) if value is None else value.shape[0], len(y))
        return cls(layout, x, z, y, covariates, weight, cluster)

    def having(self, **arguments: Any) -> "Inputs":
        """The same rows, with other numbers as x, z, y or covariates. They are not checked."""
        encodings = {
            name: None if value is None else Encoding.of(name, value, (), self.layout.intercept)
            for name, value in arguments.items()
        }
        if "y" in arguments:
            arguments["y"] = np.ascontiguousarray(arguments["y"], float)
        return replace(self, layout=replace(self.layout, **encodings), **arguments).conditioned()  # type: ignore[arg-type]

    def conditioned(self) -> "Inputs":
        """With the bases that these rows show to be needed."""
        layout = self.layout
        shared = layout.covariates and conditioner(layout.covariates, self.covariates, layout.intercept)
        z_basis = conditioner(layout.z, self.z, layout.intercept)
        return replace(self, layout=replace(layout, z_basis=z_basis, covariate_basis=shared))

    def where(self, rows: np.ndarray) -> "Inputs":
        arrays = {name: value for name, value in vars(self).items() if name != "layout" and value is not None}
        return replace(self, **{name: value[rows] for name, value in arrays.items()})

    def beside_covariates(self, matrix: Matrix) -> Matrix:
        return matrix if self.covariates is None else joined([matrix, self.covariates])

    def rows(self) -> Rows:
        """What the linear solvers take. Covariates follow the columns of both x and z."""
        layout = self.layout

        def prepared(encoding: Encoding, matrix: Matrix, basis: Any) -> Matrix:
            return encoding.shifted(matrix) if basis is None else encoding.shifted(matrix) @ basis

        shared = [prepared(layout.covariates, self.covariates, layout.covariate_basis)] if layout.covariates else []
        sides = layout.x.shifted(self.x), prepared(layout.z, self.z, layout.z_basis)
        x, z = (Sparse.of(as_csr(joined([side, *shared]))) for side in sides)
        cluster = None if self.cluster is None else torch.from_numpy(self.cluster)
        return Rows(x, z, torch.from_numpy(self.y - layout.y_shift), torch.from_numpy(self.weight), cluster)


def check_given(piece: Piece) -> None:
    for name in ("x", "z", "y"):
        if piece.get(name) is None:
            raise InputError(f"{name} is missing; give the treatment x, the instruments z and the outcome y")


def check_length(name: str, rows: int, wanted: int) -> None:
    if rows != wanted:
        raise InputError(f"{name} has {rows:,} rows, and y has {wanted:,}; give each the same rows")


def check_order(piece: Piece) -> None:
    """Rows are matched by position, which a sorted or shuffled frame would silently break."""
    labelled = {name: value.index for name, value in piece.items() if hasattr(value, "iloc")}
    for name, index in labelled.items():
        other, first = next(iter(labelled.items()))
        if not index.equals(first) and len(index) == len(first) and index.isin(first).all():
            raise InputError(
                f"{name} and {other} have the same row labels in different orders; align them, or pass arrays to "
                "match rows by position"
            )
