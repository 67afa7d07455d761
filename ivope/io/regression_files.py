"""`regress_files`: a regression on tables or sparse shards, held in memory or streamed."""

import os
from collections.abc import Iterator, Sequence
from concurrent.futures import Executor
from pathlib import Path
from typing import Any

import pyarrow as pa

from ivope.errors import InputError
from ivope.executors import checked_executor
from ivope.files import PathLike
from ivope.io.logs import naming, opening_bytes
from ivope.io.logs.limits import Budget
from ivope.io.logs.options import Options, spelled
from ivope.io.regression_tables import TableReader
from ivope.io.shards import read_shard
from ivope.regression.data.inputs import Piece
from ivope.regression.regress import Request, warned
from ivope.regression.result import Regression
from ivope.regression.streaming import fit_pieces

# Tables larger than this on disk are streamed, if the model may be linear.
STREAMED_BYTES = 2**27

Names = str | Sequence[str]


def regress_files(
    files: PathLike | Sequence[PathLike],
    *,
    x: Names = (),
    z: Names = (),
    y: Names = (),
    covariates: Names = (),
    weight: Names = (),
    cluster: Names = (),
    absorb: Names = (),
    categorical: Names = (),
    stream: bool = False,
    executor: Executor | None = None,
    intercept: bool = True,
    estimator: Any = "auto",
    bootstrap: int = 0,
    missing: str = "drop",
    correction: str = "auto",
    seed: int = 0,
    device: str = "auto",
    decimal: str | None = None,
    encoding: str | None = None,
    max_gb: float | None = None,
) -> Regression:
    """`regress` on Parquet, CSV, TSV, JSON Lines or Stata files, or on shards from `save_shard`.

    Args:
        files: one or several, or a folder of Parquet files or of shards.
        x, z, y, covariates, weight, cluster, absorb: a table's columns. `*` in a name matches anything.
        categorical: columns of numbers that are labels. Columns of words, and Parquet's lists, are so already.
        stream: hold one piece at a time, and fit a linear model. Shards and large tables are streamed anyway.
        executor: runs each pass over the pieces, which are then streamed.
        decimal, encoding, max_gb: as for `load`.
    """
    request = Request.of(estimator, intercept, bootstrap, seed, device, missing, correction)
    executor = checked_executor(executor)
    options = Options.of({"decimal": decimal, "encoding": encoding, "max_gb": max_gb})
    named = {"x": x, "z": z, "y": y, "covariates": covariates, "weight": weight, "cluster": cluster, "absorb": absorb}
    wanted, kinds = {key: _listed(names) for key, names in named.items()}, _kinds(files)
    if b"PK" in {kind[:2] for kind in kinds.values()}:
        if any(wanted.values()) or categorical:
            raise InputError(
                "an archive is read as a shard, which needs no column names; save a table as CSV or Parquet"
            )
        return warned(fit_pieces(request, lambda: _shards(list(kinds), options), executor))
    for key in ("y", "x", "z"):
        if not wanted[key]:
            raise InputError(f"{spelled(key)} is missing; name the outcome y, the treatments x and the instruments z")
    reader = TableReader(wanted, _listed(categorical), options)
    in_pieces = len(kinds) > 1 or next(iter(kinds.values())).startswith(b"PAR1")
    large = in_pieces and sum(path.stat().st_size for path in kinds) > STREAMED_BYTES
    if wanted["absorb"] and (stream or executor):
        raise InputError(f"{spelled('absorb')} needs its rows in memory; leave out streaming and executors")
    if stream or executor or (large and request.linear and not wanted["absorb"]):
        return warned(fit_pieces(request, lambda: map(reader.piece, _tables(reader, kinds, None)), executor))
    tables = list(_tables(reader, kinds, Budget(options)))
    with naming(next(iter(kinds))):
        whole = pa.concat_tables(tables, promote_options="permissive").unify_dictionaries()
    return warned(request.fit(reader.piece(whole)))


def _listed(names: Names | None) -> list[str]:
    return [names] if isinstance(names, str) else list(names or ())


def _kinds(files: PathLike | Sequence[PathLike]) -> dict[Path, bytes]:
    """Each file's first bytes."""
    kinds = {}
    for given in [files] if isinstance(files, str | os.PathLike) else files:
        path = Path(given).expanduser()
        with naming(path):
            inside = (
                sorted(p for p in path.glob("[!._]*") if p.suffix in (".parquet", ".npz")) if path.is_dir() else [path]
            )
            if not inside or any(own.is_dir() for own in inside):
                raise InputError("the folder holds no .parquet or .npz files; name the files themselves")
        for own in inside:
            with naming(own):
                kinds[own] = opening_bytes(own)
    if not kinds:
        raise InputError("no file was given; name a table or some shards")
    return kinds


def _tables(reader: TableReader, kinds: dict[Path, bytes], budget: Budget | None) -> Iterator[pa.Table]:
    rows = 0
    for path, kind in kinds.items():
        with naming(path):
            for table in reader.tables(path, kind, budget):
                rows += len(table)
                if len(table):
                    yield table
    if not rows:
        raise InputError(f"{next(iter(kinds))} has no rows; give a table with some")


def _shards(paths: list[Path], options: Options) -> Iterator[Piece]:
    arguments = None
    for path in paths:
        with naming(path):
            piece = read_shard(path, Budget(options))
            arguments = arguments or sorted(piece)
            if sorted(piece) != arguments:
                raise InputError(f"it holds {sorted(piece)}, and the first shard {arguments}; give them the same parts")
        yield piece
