"""Columns that nearly repeat each other, such as the powers of a year, made orthogonal before they are squared."""

import numpy as np
import scipy.sparse

from ivope.numerics.sampling import spread_rows
from ivope.regression.data.encoding import Encoding, Matrix, dense

MOST_COLUMNS = 100
SAMPLE_ROWS = 3000
# A column with less than this share of its spread left, given earlier ones, would lose too many digits.
NEARLY_REPEATED = 1e-3


def orthogonalised(columns: np.ndarray, centred: bool = True) -> tuple[np.ndarray, np.ndarray]:
    """Gram-Schmidt on `[n, k]`: a triangular `[k, k]` that makes them orthogonal, and the share left of each.

    A column of which only rounding is left has share 0, and stays as it is.
    """
    rounding = 30 * np.finfo(columns.dtype).eps * np.linalg.norm(columns.astype(float), axis=0)
    left = (columns - columns.mean(0, dtype=float) * centred).T.copy()
    sizes = np.linalg.norm(left, axis=1)
    turn, shares, inverse_squares = np.eye(len(left)), np.zeros(len(left)), np.zeros(len(left))
    for k, column in enumerate(left):
        for _ in range(2):  # the second removes the first's rounding
            overlap = left[:k] @ column * inverse_squares[:k]
            column -= overlap @ left[:k]
            turn[:, k] -= turn[:, :k] @ overlap
        if (size := np.linalg.norm(column)) > np.abs(turn[:, k]) @ rounding:
            shares[k], inverse_squares[k] = size / sizes[k], size**-2
        else:
            turn[:k, k] = 0
    return turn, shares


def conditioner(encoding: Encoding, matrix: Matrix, centred: bool) -> scipy.sparse.csr_array | None:
    """An invertible `[width, width]` that mixes only columns of numbers, or None if none is needed."""
    if encoding.sparse:
        return None
    is_number = [column.levels is None for column in encoding.columns or () for _ in column.names]
    places = np.flatnonzero(is_number) if encoding.columns else np.arange(encoding.width)
    if not 1 < len(places) <= MOST_COLUMNS:
        return None
    turn, shares = orthogonalised(dense(matrix[spread_rows(matrix.shape[0], SAMPLE_ROWS)][:, places]), centred)
    if not ((shares > 0) & (shares < NEARLY_REPEATED)).any():
        return None
    basis = scipy.sparse.eye_array(encoding.width, format="lil")
    basis[np.ix_(places, places)] = turn
    return basis.tocsr()
