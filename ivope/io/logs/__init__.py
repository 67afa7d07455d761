"""Reads a log from a file or a live object. A reader's module is imported only when its format is met."""

import csv
import dataclasses
import importlib
import os
import stat
import zipfile
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ivope.errors import InputError
from ivope.io.logs.options import Options

if TYPE_CHECKING:
    from ivope.io.logs.steps import Steps
    from ivope.ope.data.transitions import Transitions

# A file's first bytes, and its reader as module.function. Anything else is tried as a text table.
_FILE_READERS = {
    b"PK": "npz.read_npz",
    b"\x89HDF": "hdf5.read_hdf5",
    b"PAR1": "tables.read_parquet",
    b"\x80": "sb3.read_pickle",
}

# Names that a file holds at its top level, and the reader of that library's layout. It takes a list of files.
_LAYOUT_READERS = {
    ("episode_0",): "minari.read_hdf5",
    ("num_episodes", "rewards_0"): "hdf5.read_d3rlpy",
    ("_meta", "last_index"): "tianshou.read",
    ("data/demo_N",): "robomimic.read",
    ("eps_id", "new_obs"): "rllib.read",
    ("type", "new_obs"): "rllib.read",
    ("policy_batches",): "rllib.read",
    ("item: binary",): "rllib.read",
    ("episode_index", "next.reward"): "lerobot.read",
    ("episode_index", "frame_index", "task_index"): "lerobot.read",
}

# The name of one of an object's classes, and its reader.
_OBJECT_READERS = {
    "BaseBuffer": "sb3.read_buffer",
    "BaseAlgorithm": "sb3.read_buffer",
    "MinariDataset": "minari.read_dataset",
    "NDFrame": "tables.read_frame",
    "LazyFrame": "tables.read_table",
}

_KINDS = "a path, a replay buffer, a Minari dataset, a data frame, a dict of arrays or a sequence of dm-env timesteps"

# What libraries raise on a file that is cut off or is not laid out as its kind should be.
_DAMAGE = (
    csv.Error,
    ValueError,
    LookupError,
    TypeError,
    AttributeError,
    EOFError,
    RuntimeError,
    zipfile.BadZipFile,
    zlib.error,
)


def load(source: Any, **options: Any) -> "Transitions":
    """Reads a log. `ivope.io.logs.options.Options` lists the options, and `notes` says what was assumed.

    Args:
        source: the path of an SB3 replay buffer; of a Minari, RLlib or LeRobot folder; or of an .npz, HDF5, Parquet,
            CSV, TSV or JSON Lines file. Or a local Minari id; or a live replay buffer, Minari dataset, data frame, dict
            of arrays, sequence of dm-env timesteps or `Transitions`.
    """
    from ivope.io.logs.finish import finish, repaired
    from ivope.ope.data.transitions import Transitions

    settings = Options.of(options)
    if isinstance(settings.initial_obs, str | os.PathLike):
        with naming(settings.initial_obs):
            starts = _reader("npz.read_npy")(Path(settings.initial_obs), settings)
        settings = dataclasses.replace(settings, initial_obs=starts)
    if isinstance(source, str | os.PathLike):
        with naming(source):
            return finish(_read_path(Path(source).expanduser(), settings), settings)
    if isinstance(source, Transitions) and all(value is None for value in options.values()):
        return repaired(source)
    return finish(_read_object(source, settings), settings)


def split(source: Any, shares: float | Sequence[float] = 0.5, *, seed: int = 0) -> "list[Transitions]":
    """Random parts of a log, each of whole episodes: to train a policy on one, and judge it on another.

    Args:
        source: `Transitions`, or anything that `load` reads.
        shares: the first part's share of the episodes, or a size for each part.
    """
    from ivope.ope.data.split import split_episodes

    return split_episodes(load(source), shares, seed)


def _reader(name: str) -> Callable[..., Any]:
    module, function = name.split(".")
    return getattr(importlib.import_module(f"{__name__}.{module}"), function)


@contextmanager
def naming(path: Any) -> Iterator[None]:
    """Turns any failure to read `path` into an error that names it."""
    try:
        yield
    except InputError as error:
        if str(error).startswith("cannot read "):
            raise
        raise InputError(f"cannot read {path}: {error}") from None
    except MemoryError:
        raise InputError(f"cannot read {path}: memory ran out; export fewer episodes, or free some memory") from None
    except (OSError, *_DAMAGE) as error:
        cause = error.strerror if isinstance(error, OSError) and error.errno else None
        cause = cause or f"it is cut off, damaged or another kind of file ({type(error).__name__}: {error!s:.300})"
        raise InputError(f"cannot read {path}: {cause}") from error


def opening_bytes(path: Path) -> bytes:
    """The start of a file, which shows its kind."""
    if not stat.S_ISREG(path.stat().st_mode):
        raise InputError("it is a pipe or a device; save the data to a file first")
    with path.open("rb") as file:
        opening = file.read(8)
    if not opening:
        raise InputError("the file is empty")
    return opening


def _read_path(path: Path, options: Options) -> "Steps":
    if not path.exists():
        path = _reader("minari.local_folder")(path)
        if not path.is_dir():
            raise InputError("there is no such file, folder or local Minari dataset; nothing is downloaded")
    if path.is_dir():
        return _read_folder(path, options)
    opening = opening_bytes(path)
    if layout := _layout(path):
        return _reader(layout)([path], options)
    if opening.startswith(b"\x93NUMPY"):
        raise InputError("it holds a single array; save obs, action, reward and the end flags together with np.savez")
    by_suffix = "sb3.read_pickle" if path.suffix in (".pkl", ".pickle") else "tables.read_text"
    name = next((name for magic, name in _FILE_READERS.items() if opening.startswith(magic)), by_suffix)
    return _reader(name)(path, options)


def _read_folder(folder: Path, options: Options) -> "Steps":
    from ivope.io.logs.layouts import data_files
    from ivope.io.tables.names import listed

    if data := _reader("minari.data_folder")(folder):
        return _reader("minari.read_folder")(data, options)
    layouts = {path: _layout(path) for path in data_files(folder)}
    if len(known := set(layouts.values()) - {None}) != 1:
        raise InputError(
            "it is a folder that does not hold one Minari, RLlib or LeRobot dataset; give the log's own file, such as "
            f"replay_buffer.pkl. It holds {listed(sorted(os.listdir(folder)))}"
        )
    steps = _reader(known.pop())([path for path, layout in layouts.items() if layout], options)
    if others := [str(path.relative_to(folder)) for path, layout in layouts.items() if not layout]:
        steps.notes.append(f"Files of another kind were not read: {listed(others)}.")
    return steps


def _layout(path: Path) -> Any:
    held = _reader("layouts.top_names")(path)
    return next((reader for names, reader in _LAYOUT_READERS.items() if held.issuperset(names)), None)


def _read_object(source: Any, options: Options) -> "Steps":
    from ivope.io.logs.steps import Steps
    from ivope.io.logs.timesteps import is_timestep, read_timesteps
    from ivope.ope.data.transitions import Transitions

    if isinstance(source, Transitions):
        options.refuse_columns("Transitions")
        return Steps.of(source)
    for base in type(source).__mro__:
        if base.__name__ in _OBJECT_READERS and getattr(source, "ndim", 2) == 2:
            return _reader(_OBJECT_READERS[base.__name__])(source, options)
    if isinstance(source, Mapping):
        return _reader("columns.read_mapping")(source, options)
    if hasattr(source, "__arrow_c_stream__") and hasattr(source, "schema"):
        return _reader("tables.read_table")(source, options)
    items = list(source) if isinstance(source, Iterable) else []
    if items and (is_timestep(items[0]) or (isinstance(items[0], tuple) and any(map(is_timestep, items[0])))):
        return read_timesteps(items, options)
    raise InputError(f"cannot read a log from this {type(source).__name__}; give {_KINDS}")
