"""Products with block-sparse features, in numba on a CPU and in torch elsewhere.

Row i's feature for (cell, output a, column j) is shares[i, k] * coefficients[i, a] * local[i, j] where cell is
cells[i, k], and zero for every other cell. A table holds a float64 number for each feature: `[cells, outputs, p]`.
"""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ivope.numerics.compiled import kernel


class Blocks(NamedTuple):
    """`cells` and `shares` are `[n, k]`, `local` is `[n, p]` and `coefficients` is `[n, outputs]`."""

    cells: Tensor
    shares: Tensor
    local: Tensor
    coefficients: Tensor


def gather(blocks: Blocks, table: Tensor) -> Tensor:
    """X @ table."""
    if table.is_cpu:
        return torch.from_numpy(_gather(*_arrays(*blocks, table)))
    return gather_in_torch(blocks, table)


def scatter(blocks: Blocks, values: Tensor, table: Tensor) -> None:
    """table += X' values."""
    if table.is_cpu:
        _scatter(*_arrays(*blocks, values, table))
    else:
        scatter_in_torch(blocks, values, table)


def products(left: Blocks, right: Blocks, rows: Tensor, weight: Tensor, total: Tensor) -> None:
    """total += the weighted outer products of `rows`, as `[cells, cells, p, outputs * p]`.

    The left side's coefficients are not read: the rows are of one class.
    """
    if total.is_cpu:
        _products(*_arrays(*left[:3], *right, rows, weight, total))
    else:
        products_in_torch(left, right, rows, weight, total)


def nearest(distances: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """The least `count` of each row, in order, and their columns."""
    if distances.is_cpu:
        least, columns = _nearest(distances.numpy(), count)
        return torch.from_numpy(least), torch.from_numpy(columns)
    return distances.topk(count, largest=False)


def _arrays(*tensors: Tensor) -> list[np.ndarray]:
    return [tensor.numpy() for tensor in tensors]


@kernel
def _gather(cells, shares, local, coefficients, table):  # type: ignore[no-untyped-def]
    sums = np.zeros(len(cells))
    for row in range(len(cells)):
        for output in range(coefficients.shape[1]):
            if coefficients[row, output] != 0:
                for k in range(cells.shape[1]):
                    cell, dot = np.uint32(cells[row, k]), 0.0
                    for j in range(local.shape[1]):
                        dot += table[cell, output, j] * local[row, j]
                    sums[row] += dot * shares[row, k] * coefficients[row, output]
    return sums


@kernel
def _scatter(cells, shares, local, coefficients, values, table):  # type: ignore[no-untyped-def]
    for row in range(len(cells)):
        for output in range(coefficients.shape[1]):
            if coefficients[row, output] != 0:
                for k in range(cells.shape[1]):
                    cell, size = np.uint32(cells[row, k]), values[row] * shares[row, k] * coefficients[row, output]
                    for j in range(local.shape[1]):
                        table[cell, output, j] += size * local[row, j]


@kernel
def _products(left_cells, left_shares, left_local, cells, shares, local, coefficients, rows, weight, total):  # type: ignore[no-untyped-def]
    height, outputs, width = left_local.shape[1], coefficients.shape[1], local.shape[1]
    outer = np.empty(height * outputs * width)
    flat = total.reshape(total.shape[0], total.shape[1], len(outer))
    for row in rows:
        for i in range(height):
            for output in range(outputs):
                size = np.float64(weight[row]) * left_local[row, i] * coefficients[row, output]
                for j in range(width):
                    outer[(i * outputs + output) * width + j] = size * local[row, j]
        for m in range(left_cells.shape[1]):
            for k in range(cells.shape[1]):
                block, size = flat[left_cells[row, m], cells[row, k]], np.float64(left_shares[row, m]) * shares[row, k]
                for j in range(len(outer)):
                    block[j] += size * outer[j]


@kernel
def _nearest(distances, count):  # type: ignore[no-untyped-def]
    least, columns = (
        np.full((len(distances), count), np.inf, distances.dtype),
        np.zeros((len(distances), count), np.int64),
    )
    for row in range(len(distances)):
        for column in range(distances.shape[1]):
            value, place = distances[row, column], count - 1
            if value < least[row, place]:
                while place and value < least[row, place - 1]:
                    least[row, place], columns[row, place] = least[row, place - 1], columns[row, place - 1]
                    place -= 1
                least[row, place], columns[row, place] = value, column
    return least, columns


def _spread(blocks: Blocks, rows: Tensor | slice) -> Tensor:
    return (blocks.coefficients[rows, :, None].double() * blocks.local[rows, None]).flatten(1)


def _pieces(count: int, width: int) -> list[slice]:
    size = max(1, 2**24 // width)
    return [slice(start, start + size) for start in range(0, count, size)]


def gather_in_torch(blocks: Blocks, table: Tensor) -> Tensor:
    def piece(rows: slice) -> Tensor:
        return torch.einsum(
            "nkf,nk,nf->n", table.flatten(1)[blocks.cells[rows]], blocks.shares[rows].double(), _spread(blocks, rows)
        )

    return torch.cat([piece(part) for part in _pieces(len(blocks.cells), blocks.cells.shape[1] * table[0].numel())])


def _dense_shares(blocks: Blocks, rows: Tensor | slice, count: int) -> Tensor:
    shares = blocks.shares[rows].double()
    return shares.new_zeros(len(shares), count).scatter_(1, blocks.cells[rows].long(), shares)


def scatter_in_torch(blocks: Blocks, values: Tensor, table: Tensor) -> None:
    # As a dense product: cells are few, and a GPU would add the rows of one cell one at a time.
    for part in _pieces(len(values), len(table) + table[0].numel()):
        table.flatten(1).addmm_(_dense_shares(blocks, part, len(table)).T * values[part], _spread(blocks, part))


def products_in_torch(left: Blocks, right: Blocks, rows: Tensor, weight: Tensor, total: Tensor) -> None:
    for part in _pieces(len(rows), total.shape[1] * total.shape[3]):
        own = rows[part]
        local = left.local[own].double() * weight[own, None]
        z = _dense_shares(left, own, total.shape[0])[:, :, None] * local[:, None]
        x = _dense_shares(right, own, total.shape[1])[:, :, None] * _spread(right, own)[:, None]
        total += torch.einsum("nci,nkj->ckij", z, x)
