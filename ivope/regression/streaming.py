"""A linear regression on more rows than memory holds.

Each piece is checked and encoded once, into a scratch folder. Every later pass maps one piece at a time from there.
"""

import tempfile
from collections.abc import Callable, Iterator
from concurrent.futures import Executor
from functools import partial
from pathlib import Path

import numpy as np
import torch

from ivope import progress
from ivope.errors import InputError
from ivope.files import cache_folder
from ivope.iv.sparse import Rows, Shards, Sparse
from ivope.regression.data.inputs import Clusters, Inputs, Layout, Piece
from ivope.regression.regress import Request
from ivope.regression.result import Regression


def fit_pieces(request: Request, pieces: Callable[[], Iterator[Piece]], executor: Executor | None) -> Regression:
    if not request.linear:
        raise InputError(f"{request.method.name} needs its rows in memory; leave out streaming and executors")
    layout = Layout.of(lambda: request.cleaner().pieces(pieces()), request.intercept)
    cleaner = request.cleaner()
    try:
        cache_folder().mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix="rows-", dir=cache_folder().absolute()) as folder:
            with progress.stage("reading the rows"):
                layout, loaders = _spooled(layout, cleaner.pieces(pieces()), Path(folder))
            return request.fit_linear(layout, Shards(loaders, executor), cleaner)
    except OSError as error:
        raise InputError(
            f"cannot keep a scratch copy of the rows in {cache_folder()}: {error}; set IVOPE_CACHE to a folder that "
            "has room, and that every worker can read"
        ) from None


def _spooled(layout: Layout, pieces: Iterator[Piece], folder: Path) -> tuple[Layout, list[Callable[[], Rows]]]:
    """The layout, with the bases that the first piece calls for, and a loader for each piece."""
    clusters, loaders = Clusters(), list[Callable[[], Rows]]()
    for index, piece in enumerate(pieces):
        inputs = Inputs.of(layout, piece, clusters)
        inputs = inputs if index else inputs.conditioned()
        layout, rows = inputs.layout, inputs.rows()
        arrays = [*rows.x.arrays, *rows.z.arrays, *(column.numpy() for column in rows[2:] if column is not None)]
        paths = [folder / f"{index}-{place}.npy" for place in range(len(arrays))]
        for path, array in zip(paths, arrays, strict=True):
            np.save(path, array)
        loaders.append(partial(_mapped, paths, rows.x.width, rows.z.width))
    return layout, loaders


def _mapped(paths: list[Path], x_width: int, z_width: int) -> Rows:
    parts = [np.asarray(np.load(path, mmap_mode="c")) for path in paths]
    x, z = (Sparse(parts[k], parts[k + 1], parts[k + 2], width) for k, width in ((0, x_width), (3, z_width)))
    return Rows(x, z, *map(torch.from_numpy, parts[6:]))
