"""Sparse matrices by rows: numba loops on threads for a CPU, and torch's products for a GPU.

Every matrix has one more column than it stores, which is all ones. Values keep their own type, and sums are float64.
"""

import itertools
import warnings
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property, reduce
from typing import Any, TypeVar

import numpy as np
import scipy.sparse
import torch
from torch import Tensor

from ivope.numerics.compiled import kernel, side_by_side

T = TypeVar("T")
# Fewer non-zeros than this do not repay starting a thread.
THREAD_ENTRIES = 300_000
THREAD_BYTES = 2**30


@dataclass(frozen=True, eq=False)
class Sparse:
    """`starts` has an entry for each row and one more. It need not begin at 0, so a run of rows is a view."""

    starts: np.ndarray
    columns: np.ndarray
    values: np.ndarray
    width: int

    @classmethod
    def of(cls, matrix: Any) -> "Sparse":
        """Shares the arrays of a SciPy CSR matrix."""
        return cls(matrix.indptr, matrix.indices, matrix.data, matrix.shape[1])

    def __len__(self) -> int:
        return len(self.starts) - 1

    @property
    def entries(self) -> int:
        return int(self.starts[-1] - self.starts[0])

    def to_scipy(self) -> scipy.sparse.csr_array:
        own = slice(self.starts[0], self.starts[-1])
        parts = self.values[own], self.columns[own], self.starts - self.starts[0]
        return scipy.sparse.csr_array(parts, (len(self), self.width))

    def to(self, device: torch.device) -> "Sparse | DeviceSparse":
        return self if device.type == "cpu" else DeviceSparse.of(self, device)

    def cut(self, start: int, stop: int) -> "Sparse":
        return replace(self, starts=self.starts[start : stop + 1])

    def take(self, rows: Tensor) -> "Sparse":
        index = rows.numpy()
        starts = np.concatenate([[0], np.cumsum(self.starts[index + 1] - self.starts[index])])
        taken = Sparse(
            starts.astype(self.starts.dtype if starts[-1] < 2**31 else np.int64),
            np.empty(starts[-1], self.columns.dtype),
            np.empty(starts[-1], self.values.dtype),
            self.width,
        )
        taken._split(lambda part, own: _copy(*self.arrays, index[own], *part.arrays))
        return taken

    def times(self, vector: Tensor, squared: bool = False) -> Tensor:
        """The matrix, or its entries' squares, times a vector `[width + 1]`."""
        sums, given = np.empty(len(self)), vector.numpy()
        self._split(lambda part, own: _times(*part.arrays, given, squared, sums[own]))
        return torch.from_numpy(sums)

    def transposed_times(self, values: Tensor) -> Tensor:
        given = values.numpy()
        return self._sum(lambda part, own: _transposed_times(*part.arrays, given[own], self.width), 1)

    def column_sums(self, weight: Tensor) -> Tensor:
        """`[width, 3]`: each column's count of entries, its weighted sum, and its weighted sum of squares."""
        given = weight.numpy()
        return self._sum(lambda part, own: _column_sums(*part.arrays, given[own], self.width), 3)

    def products(self, other: "Sparse", weight: Tensor) -> Tensor:
        """self' diag(weight) other, as a dense matrix without the columns of ones."""
        if self._is_dense and other._is_dense:
            size = max(1, 2**21 // max(self.width, other.width))
            return reduce(
                torch.add,
                (self._dense(at, size).T * weight[at : at + size] @ other._dense(at, size) for at in self._every(size)),
            )
        given, shape, half = weight.numpy(), (self.width, other.width), other is self
        total = self._sum(
            lambda part, own: _products(*part.arrays, *other.cut(own.start, own.stop).arrays, given[own], shape, half),
            other.width,
        )
        if half:
            total.diagonal().div_(2)
        return total + total.T if half else total

    def quadratic(self, matrix: Tensor) -> Tensor:
        """`[n]`: row' matrix row, for a symmetric matrix `[width + 1, width + 1]`."""
        inner, linear = matrix[:-1, :-1].contiguous(), self.times(torch.cat([2 * matrix[-1, :-1], matrix[-1, -1:]]))
        if self._is_dense:
            size = max(1, 2**21 // self.width)
            blocks = (self._dense(at, size) for at in self._every(size))
            return linear + torch.cat([(block @ inner * block).sum(1) for block in blocks])
        self._split(lambda part, own: _add_quadratic(*part.arrays, inner.numpy(), linear.numpy()[own]))
        return linear

    def group_sums(self, values: Tensor, groups: Tensor) -> Any:
        """`[groups, width + 1]`: the rows times `values`, summed by group. A SciPy array if most would be zeros."""
        given, labels = values.numpy(), groups.numpy()
        count = int(labels.max()) + 1
        if count * self.width <= 2 * self.entries:
            return _group_sums(*self.arrays, given, labels, count, self.width)
        members = scipy.sparse.csr_array((given, (labels, np.arange(len(given)))))
        return scipy.sparse.hstack([members @ self.to_scipy(), scipy.sparse.csr_array(members.sum(1)[:, None])], "csr")

    def has_repeats(self) -> bool:
        """Whether any row names a column twice."""
        return any(self._split(lambda part, own: _has_repeats(part.starts, part.columns, self.width)))

    @property
    def arrays(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        return self.starts, self.columns, self.values

    @property
    def _is_dense(self) -> bool:
        """Whether matrix products beat the loops."""
        return self.width > 8 and self.entries > 0.25 * len(self) * self.width

    def _every(self, size: int) -> range:
        return range(0, len(self), size)

    def _dense(self, start: int, size: int) -> Tensor:
        return torch.from_numpy(self.cut(start, start + size).to_scipy().toarray()).double()

    def _split(self, work: Callable[["Sparse", slice], T], most: int = 64) -> list[T]:
        """`work` on runs of rows, one for each thread."""
        count = max(1, min(torch.get_num_threads(), most, self.entries // THREAD_ENTRIES))
        ends = [len(self) * index // count for index in range(count + 1)]
        return side_by_side(lambda run: work(self.cut(*run), slice(*run)), list(itertools.pairwise(ends)))

    def _sum(self, work: Callable[["Sparse", slice], np.ndarray], depth: int) -> Tensor:
        total, *others = self._split(work, THREAD_BYTES // (8 * depth * (self.width + 1)))
        for part in others:
            total += part
        return torch.from_numpy(total)


@dataclass(frozen=True, eq=False)
class DeviceSparse:
    """The same products, on tensors that stay on their device. `starts` begins at 0."""

    starts: Tensor
    columns: Tensor
    values: Tensor
    width: int

    @classmethod
    def of(cls, matrix: Sparse, device: torch.device) -> "DeviceSparse":
        own = matrix.to_scipy()
        starts, columns, values = (torch.tensor(part, device=device) for part in (own.indptr, own.indices, own.data))
        return cls(starts, columns.to(starts.dtype), values.double(), matrix.width)

    def __len__(self) -> int:
        return len(self.starts) - 1

    def cut(self, start: int, stop: int) -> "DeviceSparse":
        starts = self.starts[start : stop + 1]
        own = slice(*starts[[0, -1]].tolist())
        return DeviceSparse(starts - own.start, self.columns[own].clone(), self.values[own].clone(), self.width)

    def take(self, rows: Tensor) -> "DeviceSparse":
        lengths = self.starts[rows + 1] - self.starts[rows]
        starts = torch.nn.functional.pad(lengths.cumsum(0), (1, 0))
        places = (self.starts[rows] - starts[:-1]).repeat_interleave(lengths)
        places += torch.arange(len(places), device=places.device)
        return DeviceSparse(starts.to(self.starts.dtype), self.columns[places], self.values[places], self.width)

    def times(self, vector: Tensor, squared: bool = False) -> Tensor:
        matrix = replace(self, values=self.values.square()) if squared else self
        return matrix._tensor @ vector[:-1] + vector[-1]

    def transposed_times(self, values: Tensor) -> Tensor:
        return torch.cat([self._transposed @ values, values.sum(0, keepdim=True)])

    @cached_property
    def _tensor(self) -> Tensor:
        return csr_tensor(self.starts, self.columns, self.values, (len(self), self.width))

    @cached_property
    def _transposed(self) -> Tensor:
        """Stored apart, so that each column's sum is one run of memory and needs no atomic additions."""
        return self._tensor.t().to_sparse_csr()


def csr_tensor(starts: Tensor, columns: Tensor, values: Tensor, shape: tuple[int, ...]) -> Tensor:
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Sparse CSR tensor support is in beta")
        return torch.sparse_csr_tensor(starts, columns, values, shape, check_invariants=False)


@kernel
def _times(starts, columns, values, vector, squared, sums):  # type: ignore[no-untyped-def]
    for row in range(len(sums)):
        total = vector[-1]
        for k in range(np.uint64(starts[row]), np.uint64(starts[row + 1])):
            value = np.float64(values[k])
            total += (value * value if squared else value) * vector[np.uint64(columns[k])]
        sums[row] = total


@kernel
def _transposed_times(starts, columns, values, given, width):  # type: ignore[no-untyped-def]
    sums, total = np.zeros(width + 1), 0.0
    for row in range(len(given)):
        size = given[row]
        total += size
        for k in range(np.uint64(starts[row]), np.uint64(starts[row + 1])):
            sums[np.uint64(columns[k])] += values[k] * size
    sums[-1] = total
    return sums


@kernel
def _column_sums(starts, columns, values, weight, width):  # type: ignore[no-untyped-def]
    sums = np.zeros((width, 3))
    for row in range(len(weight)):
        for k in range(np.uint64(starts[row]), np.uint64(starts[row + 1])):
            column, size = np.uint64(columns[k]), weight[row] * values[k]
            sums[column, 0] += 1
            sums[column, 1] += size
            sums[column, 2] += size * values[k]
    return sums


@kernel
def _products(starts, columns, values, right_starts, right_columns, right_values, weight, shape, half):  # type: ignore[no-untyped-def]
    sums = np.zeros(shape)
    for row in range(len(weight)):
        first, last = np.uint64(right_starts[row]), np.uint64(right_starts[row + 1])
        for k in range(np.uint64(starts[row]), np.uint64(starts[row + 1])):
            column, size = np.uint64(columns[k]), weight[row] * values[k]
            for j in range(k if half else first, last):
                sums[column, np.uint64(right_columns[j])] += size * right_values[j]
    return sums


@kernel
def _add_quadratic(starts, columns, values, matrix, sums):  # type: ignore[no-untyped-def]
    for row in range(len(sums)):
        first, last = np.uint64(starts[row]), np.uint64(starts[row + 1])
        for k in range(first, last):
            for j in range(first, last):
                sums[row] += matrix[np.uint64(columns[k]), np.uint64(columns[j])] * values[k] * values[j]


@kernel
def _group_sums(starts, columns, values, given, groups, count, width):  # type: ignore[no-untyped-def]
    sums = np.zeros((count, width + 1))
    for row in range(len(given)):
        group, size = np.uint64(groups[row]), given[row]
        sums[group, width] += size
        for k in range(np.uint64(starts[row]), np.uint64(starts[row + 1])):
            sums[group, np.uint64(columns[k])] += values[k] * size
    return sums


@kernel
def _copy(starts, columns, values, rows, new_starts, new_columns, new_values):  # type: ignore[no-untyped-def]
    for place, row in enumerate(rows):
        source, target = np.uint64(starts[row]), np.uint64(new_starts[place])
        for k in range(np.uint64(new_starts[place + 1] - new_starts[place])):
            new_columns[target + k], new_values[target + k] = columns[source + k], values[source + k]


@kernel
def _has_repeats(starts, columns, width):  # type: ignore[no-untyped-def]
    last_row = np.full(width, -1)
    for row in range(len(starts) - 1):
        for k in range(np.uint64(starts[row]), np.uint64(starts[row + 1])):
            if last_row[np.uint64(columns[k])] == row:
                return True
            last_row[np.uint64(columns[k])] = row
    return False
