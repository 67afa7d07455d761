"""x <- operator(x) + source, run `count` times. Each function gives the last x, and the sum of them all."""

from collections.abc import Callable

import numpy as np

Linear = Callable[[np.ndarray], np.ndarray]

MOST_DIMENSIONS = 80
TOLERANCE = 1e-4


def stepwise(operator: Linear, x: np.ndarray, source: np.ndarray, count: int) -> tuple[np.ndarray, np.ndarray]:
    total, change = np.zeros_like(x), np.zeros_like(x)
    for left in range(count - 1, -1, -1):
        before, earlier_change = x, change
        x = operator(x) + source
        change, total = x - before, total + x
        # Once each step adds the same, the rest is a straight line.
        if left % 8 == 7 and np.abs(change - earlier_change).max() * left**2 <= 1e-5 * np.abs(x).max():
            return x + left * change, total + left * x + left * (left + 1) / 2 * change
    return x, total


def by_arnoldi(operator: Linear, x: np.ndarray, source: np.ndarray, count: int) -> tuple[np.ndarray, np.ndarray]:
    """For a costly operator: the steps are taken in a Krylov space, which needs far fewer products (Saad 1992)."""
    if x.ndim > 1:
        last, sums = zip(*(by_arnoldi(operator, *own, count) for own in zip(x.T, source.T, strict=True)), strict=True)
        return np.column_stack(last), np.column_stack(sums)
    total = np.zeros_like(x)
    while count:
        (moved, summed), taken = _leap(operator, operator(x) + source - x, count, float(np.linalg.norm(x)))
        x, total, count = x + moved, total + taken * x + summed, count - taken
    return x, total


def _leap(operator: Linear, change: np.ndarray, count: int, size: float) -> tuple[np.ndarray, int]:
    """The recurrence from 0 with `change` as its source, and the steps taken: all, or as many as the space holds.

    The tolerance is relative to the result's norm plus `size`.
    """
    most, norm = min(count, MOST_DIMENSIONS), float(np.linalg.norm(change))
    basis, small, before = np.empty((most, len(change))), np.zeros((most, most)), np.zeros((2, most))
    basis[0] = change / max(norm, 1e-300)
    for known in range(1, most):
        product = operator(basis[known - 1])
        small[:known, known - 1] = basis[:known] @ product
        product = product - small[:known, known - 1] @ basis[:known]
        small[known, known - 1] = left = np.linalg.norm(product)
        if (closed := left < 1e-10) or known % 4 == 0:
            found = norm * _from_first_axis(small[:known, :known], count)
            moves = np.linalg.norm(found - before[:, :known], axis=1)
            if closed or (moves < TOLERANCE * (np.linalg.norm(found, axis=1) + size * np.array([1, count]))).all():
                return found @ basis[:known], count
            before[:, :known] = found
        basis[known] = product / left
    return norm * _from_first_axis(small, most) @ basis, most


@np.errstate(all="ignore")
def _from_first_axis(matrix: np.ndarray, count: int) -> np.ndarray:
    """`[2, size]`, by squaring. Too small a space can diverge, which gives NaN and so fails the test of convergence."""
    size = len(matrix)
    step = np.eye(2 * size + 1)
    step[:size, :size] = step[size:-1, :size] = matrix
    step[[0, size], -1] = 1
    found = np.linalg.matrix_power(step, count)[:-1, -1].reshape(2, size)
    return np.where(np.abs(found) < 1e100, found, np.nan)
