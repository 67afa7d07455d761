"""Arrays, sparse matrices and tables as matrices of numbers. Categories become sparse indicators."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
import scipy.sparse
from torch import Tensor

from ivope.errors import InputError
from ivope.iv.sparse import Sparse

if TYPE_CHECKING:
    from ivope.regression.data.categories import Column

Matrix = Any  # a NumPy array or a SciPy CSR array, with two axes
# For messages: each row's number in the caller's data, when none was left out.
IN_ORDER = range(2**62)


@dataclass(frozen=True, eq=False)
class Encoding:
    """How one argument becomes a matrix.

    Attributes:
        shape: of one row, once encoded.
        columns: a table's.
        shift: roughly each dense column's mean. Linear solvers take it off, so that a large mean costs no precision.
    """

    argument: str
    shape: tuple[int, ...]
    columns: "list[Column] | None" = None
    shift: np.ndarray | None = None

    @classmethod
    def of(cls, argument: str, first: Any, others: Iterable[Any], intercept: bool) -> "Encoding":
        """From the first of the argument's pieces. The others are read only for their categories."""
        if is_table(first):
            from ivope.regression.data import categories

            table = categories.as_table(argument, first)
            columns = categories.columns_of(argument, table, others, intercept)
            shift = np.concatenate([column.shift(table) for column in columns])
            return cls(argument, shift.shape, columns, shift * intercept)
        values = numbers(argument, first)
        if scipy.sparse.issparse(values):
            return cls(argument, values.shape[1:])
        return cls(argument, values.shape[1:], None, values[:10_000].mean(0, dtype=np.float64).ravel() * intercept)

    @property
    def width(self) -> int:
        return math.prod(self.shape)

    @property
    def names(self) -> list[str]:
        if self.columns is not None:
            return [name for column in self.columns for name in column.names]
        return [self.argument] if self.width == 1 else [f"{self.argument}{k}" for k in range(self.width)]

    @property
    def sparse(self) -> bool:
        return self.shift is None

    @property
    def categorical(self) -> bool:
        return any(column.levels is not None for column in self.columns or ())

    def __call__(self, value: Any, row_numbers: Sequence[int] = IN_ORDER) -> Matrix:
        """`[n, width]`, checked."""
        if is_table(value):
            from ivope.regression.data import categories

            table = categories.as_table(self.argument, value)
            columns = self.columns or list(map(categories.Column, table.column_names))
            value = joined([column.encode(self.argument, table, row_numbers) for column in columns]) if columns else []
        matrix = numbers(self.argument, value)
        if math.prod(matrix.shape[1:]) != self.width:
            raise InputError(
                f"{self.argument} has rows of shape {matrix.shape[1:]}, where {self.shape} is needed; give one row "
                "for each case, with the columns that the fit began with"
            )
        if isinstance(matrix, np.ndarray):
            matrix = matrix.reshape(-1, self.width)
        elif Sparse.of(matrix).has_repeats():
            matrix = matrix.copy()
            matrix.sum_duplicates()
        check_finite(self.argument, matrix, row_numbers, self)
        return matrix

    def shifted(self, matrix: Matrix) -> Matrix:
        if self.shift is None or not self.shift.any():
            return matrix
        if isinstance(matrix, np.ndarray):
            return matrix - self.shift
        # A shifted column is stored whole, zeros included.
        return scipy.sparse.csr_array(
            (matrix.data - self.shift[matrix.indices], matrix.indices, matrix.indptr), matrix.shape
        )


def is_table(value: Any) -> bool:
    if isinstance(value, np.ndarray | list | tuple | float | int | Tensor) or scipy.sparse.issparse(value):
        return False  # and so arrays need neither Arrow nor narwhals
    from ivope.regression.data.categories import is_frame

    return is_frame(value)


def numbers(argument: str, value: Any) -> Matrix:
    """Floats with at least two axes and one row. Float input is not copied."""
    if hasattr(value, "detach"):
        value = _from_torch(value.detach().cpu())
    if np.ma.is_masked(value):
        value = value.astype(float).filled(np.nan)
    try:
        matrix = value if scipy.sparse.issparse(value) else np.asarray(value)
        if matrix.dtype.kind not in "biufO":
            raise ValueError(f"its type is {matrix.dtype}")
        matrix = matrix.reshape(-1, 1) if matrix.ndim < 2 else matrix
        if scipy.sparse.issparse(matrix):
            matrix = scipy.sparse.csr_array(matrix)
        if matrix.dtype not in (np.float32, np.float64):
            matrix = matrix.astype(
                np.result_type(matrix.dtype, np.float32) if matrix.dtype != object else float, copy=False
            )
    except (ValueError, TypeError) as error:
        raise InputError(
            f"{argument} must hold real numbers, in rows of one length ({error!s:.200}); put labels in a data frame"
        ) from None
    if not math.prod(matrix.shape):
        raise InputError(f"{argument} has shape {matrix.shape}; give at least one row and one column")
    return matrix


def _from_torch(tensor: Any) -> Any:
    if "sparse" not in str(tensor.layout):
        return (tensor.float() if tensor.element_size() < 4 else tensor).numpy()
    entries = tensor.to_sparse_coo().coalesce()
    return scipy.sparse.coo_array(
        (_from_torch(entries.values()), tuple(entries.indices().numpy())), tuple(tensor.shape)
    )


def check_finite(
    argument: str, matrix: Matrix, row_numbers: Sequence[int] = IN_ORDER, encoding: Encoding | None = None
) -> None:
    values = matrix if isinstance(matrix, np.ndarray) else matrix.data
    if not values.size or -1e100 < float(values.min()) <= float(values.max()) < 1e100:
        return
    place = int(np.argmin(np.abs(values.astype(float)) < 1e100))
    if isinstance(matrix, np.ndarray):
        row, column = divmod(place, matrix.shape[1])
    else:
        row, column = int(np.searchsorted(matrix.indptr, place, "right")) - 1, matrix.indices[place]
    name = encoding.names[column] if encoding else argument
    raise InputError(
        f"{argument} holds {values.flat[place]:g} at row {row_numbers[row]} (counting from 0)"
        f"{f', in column {name!r}' * (name != argument)}; fill it in or drop that row"
    )


def as_csr(matrix: Matrix) -> scipy.sparse.csr_array:
    """A dense matrix keeps its zeros."""
    if not isinstance(matrix, np.ndarray):
        return matrix
    rows, width = matrix.shape
    index = np.int32 if matrix.size < 2**31 else np.int64
    starts, columns = np.arange(0, matrix.size + 1, width, dtype=index), np.tile(np.arange(width, dtype=index), rows)
    return scipy.sparse.csr_array((matrix.ravel(), columns, starts), matrix.shape)


def dense(matrix: Matrix) -> np.ndarray:
    return matrix if isinstance(matrix, np.ndarray) else matrix.toarray()


def joined(blocks: list[Matrix]) -> Matrix:
    """Side by side."""
    if len(blocks) == 1:
        return blocks[0]
    if all(isinstance(block, np.ndarray) for block in blocks):
        return np.hstack(blocks)
    return scipy.sparse.hstack([as_csr(block) for block in blocks], format="csr")
