"""NumPy .npz archives: ivope's own, and other tools' under the usual key names."""

import math
import zipfile
from functools import partial
from pathlib import Path
from typing import IO

import numpy as np
from numpy.lib import format as npy

from ivope.errors import InputError
from ivope.io.logs.columns import from_columns
from ivope.io.logs.limits import Budget
from ivope.io.logs.names import choose, members
from ivope.io.logs.options import Options
from ivope.io.logs.steps import Steps
from ivope.ope.data.transitions import HEADER, saved_log


def read_npz(path: Path, options: Options) -> Steps:
    with zipfile.ZipFile(path) as archive:
        available = [name.removesuffix(".npy") for name in archive.namelist() if name.endswith(".npy")]
        if "policy.pth" in archive.namelist():
            raise InputError("it is a checkpoint, which holds no log; save the log with save_replay_buffer")
        if not available:
            raise InputError("it is a zip archive with no NumPy arrays in it; unpack it and give the log inside")

        def afford(names: list[str]) -> None:
            budget = Budget(options)
            for name in names:
                budget.spend(array_bytes(archive, name))

        read = partial(read_array, archive)
        if HEADER in available:
            options.refuse_columns("a log saved by ivope")
            afford(available)
            return Steps.of(saved_log({name: read(name) for name in available}))
        plan = choose(available, options)
        afford([name for choice in plan.values() for name in members(choice)])
        return from_columns(available, plan, read, options)


def array_bytes(archive: zipfile.ZipFile, name: str) -> int:
    with archive.open(f"{name}.npy") as entry:
        return _declared_bytes(entry, name)


def read_array(archive: zipfile.ZipFile, name: str) -> np.ndarray:
    with archive.open(f"{name}.npy") as entry:
        return npy.read_array(entry, allow_pickle=False)


def read_npy(path: Path, options: Options) -> np.ndarray:
    with path.open("rb") as file:
        Budget(options).check(_declared_bytes(file, path.name))
        file.seek(0)
        return npy.read_array(file, allow_pickle=False)


def _declared_bytes(file: IO[bytes], name: str) -> int:
    read_header = npy.read_array_header_1_0 if npy.read_magic(file) == (1, 0) else npy.read_array_header_2_0
    shape, _, dtype = read_header(file)
    if dtype.hasobject:
        raise InputError(
            f"{name!r} holds pickled Python objects, which are never loaded; save plain arrays, with one row a step "
            "and a dict observation as obs.KEY for each key"
        )
    return abs(math.prod(shape)) * dtype.itemsize
