"""Sparse shards: some rows of a regression in one .npz file."""

import zipfile
from pathlib import Path
from typing import Any

import numpy as np
import scipy.sparse

from ivope.errors import InputError
from ivope.files import PathLike, atomic_path
from ivope.io.logs.limits import Budget
from ivope.io.logs.npz import array_bytes, read_array
from ivope.regression.data.encoding import as_csr, numbers
from ivope.regression.data.inputs import Clusters, Inputs, Layout, label_columns

FORMAT = 1
MATRICES, COLUMNS = ("x", "z", "covariates"), ("y", "weight", "cluster")
PARTS = "data", "indices", "indptr", "shape"


def save_shard(
    path: PathLike, *, x: Any, z: Any, y: Any, covariates: Any = None, weight: Any = None, cluster: Any = None
) -> None:
    """Writes some rows for `regress_files`. All shards of one regression have the same columns."""
    piece = {"x": x, "z": z, "y": y, "covariates": covariates, "weight": weight, "cluster": cluster}
    piece |= {name: numbers(name, piece[name]) for name in MATRICES if piece[name] is not None}
    inputs = Inputs.of(Layout.of(lambda: iter([piece]), False), piece, Clusters())
    arrays: dict[str, Any] = {"ivope_shard": FORMAT, "y": inputs.y} | (
        {} if weight is None else {"weight": inputs.weight}
    )
    for name in MATRICES:
        if (matrix := getattr(inputs, name)) is not None:
            arrays |= {f"{name}_{part}": getattr(as_csr(matrix), part) for part in PARTS}
    if cluster is not None:
        labels = np.column_stack([np.asarray(column) for column in label_columns("cluster", cluster)])
        labels = labels[:, 0] if labels.shape[1] == 1 else labels
        arrays["cluster"] = labels.astype(str) if labels.dtype == object else labels
    with atomic_path(path) as scratch, scratch.open("wb") as file:
        np.savez(file, **arrays)


def read_shard(path: Path, budget: Budget) -> dict[str, Any]:
    with zipfile.ZipFile(path) as archive:
        names = [name.removesuffix(".npy") for name in archive.namelist()]
        if "ivope_shard" not in names:
            raise InputError(
                "it is an archive, but no shard; write it with ivope.save_shard, or give a CSV or Parquet file"
            )
        budget.spend(sum(array_bytes(archive, name) for name in names))
        arrays = {name: read_array(archive, name) for name in names}
    if arrays["ivope_shard"] > FORMAT:
        raise InputError(f"it has format {arrays['ivope_shard']}, from a later ivope; upgrade to open it")
    piece: dict[str, Any] = {name: arrays[name] for name in COLUMNS if name in arrays}
    for name in MATRICES:
        if f"{name}_data" in arrays:
            *parts, shape = (arrays[f"{name}_{part}"] for part in PARTS)
            piece[name] = scipy.sparse.csr_array(tuple(parts), tuple(shape))
            # The solvers' loops trust the indices, and hold a few numbers for each column.
            piece[name].check_format(full_check=True)
            budget.check(100 * piece[name].shape[1])
    return piece
