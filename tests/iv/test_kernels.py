"""The numba and torch kernels, against a dense matrix."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from ivope.iv.sparse import blocks as kernels
from ivope.numerics.hashing import fingerprints

CELLS = 6


def random_blocks(rng, outputs, width):
    cells = np.array([rng.permutation(CELLS)[:3] for _ in range(40)], np.int32)
    shares, local = (rng.normal(size=(40, size)).astype(np.float32) for size in (3, width))
    coefficients = (rng.normal(size=(40, outputs)) * (rng.random((40, outputs)) < 0.7)).astype(np.float32)
    spread = np.zeros((40, CELLS))
    np.put_along_axis(spread, cells, shares, 1)
    blocks = kernels.Blocks(*map(torch.from_numpy, (cells, shares, local, coefficients)))
    return blocks, np.einsum("nc,na,nj->ncaj", spread, coefficients, local), np.einsum("nc,nj->ncj", spread, local)


@pytest.mark.parametrize("version", ["", "_in_torch"])
@settings(max_examples=15, deadline=None, derandomize=True, database=None)
@given(seed=st.integers(0, 1000), outputs=st.integers(1, 4), width=st.integers(1, 5))
def test_kernels_match_dense_products(version, seed, outputs, width):
    gather, scatter, products = (getattr(kernels, name + version) for name in ("gather", "scatter", "products"))
    rng = np.random.default_rng(seed)
    (blocks, dense, _), (left, _, dense_left) = random_blocks(rng, outputs, width), random_blocks(rng, 1, 2)
    rows, table, weight = rng.integers(40, size=25), rng.normal(size=dense.shape[1:]), rng.normal(size=40)
    index, close = torch.from_numpy(rows), {"rtol": 1e-4, "atol": 1e-4}

    taken = kernels.Blocks(*(part[index] for part in blocks))
    found = gather(taken, torch.from_numpy(table))
    np.testing.assert_allclose(found, np.einsum("ncaj,caj->n", dense[rows], table), **close)
    total = torch.from_numpy(table.copy())
    scatter(taken, torch.from_numpy(weight[rows]), total)
    np.testing.assert_allclose(total, table + np.einsum("ncaj,n->caj", dense[rows], weight[rows]), **close)
    total = torch.zeros(CELLS, CELLS, 2, outputs * width, dtype=torch.float64)
    products(left, blocks, index, torch.from_numpy(weight), total)
    expected = np.einsum("nci,nkaj,n->ckiaj", dense_left[rows], dense[rows], weight[rows])
    np.testing.assert_allclose(total, expected.reshape(total.shape), **close)


def test_fingerprints_tell_rows_apart():
    grid = np.stack(np.meshgrid(*[np.arange(-4.0, 5)] * 5), -1).reshape(-1, 5)
    assert len(np.unique(fingerprints(grid))) == len(grid)
    assert fingerprints(np.array([[0.0]])) == fingerprints(np.array([[-0.0]]))
    assert fingerprints(np.array([[2.0**40]])) != fingerprints(np.array([[2.0**40 + 1]]))
    # Values that differ only far down, as timestamps do.
    assert len(np.unique(fingerprints(1e6 + np.arange(100.0)[:, None] * 1e-3))) == 100
