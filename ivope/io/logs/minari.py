"""Minari datasets, read without the minari package, whose loader may build the environment that a dataset names."""

import io
import json
import math
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from ivope.errors import InputError
from ivope.io.logs.episodes import flat_keys, join
from ivope.io.logs.limits import Budget
from ivope.io.logs.options import Options
from ivope.io.logs.steps import Steps
from ivope.ope.data.observations import parts

_STORED = {
    "obs": "observations",
    "action": "actions",
    "reward": "rewards",
    "terminated": "terminations",
    "truncated": "truncations",
}
_HDF5_NAME = "main_data.hdf5"


def local_folder(dataset_id: str) -> Path:
    """Where Minari keeps a dataset that has been downloaded or created."""
    return Path(os.environ.get("MINARI_DATASETS_PATH") or Path.home() / ".minari" / "datasets") / dataset_id


def read_folder(folder: Path, options: Options) -> Steps:
    for data in (folder / "data", folder):
        if (data / _HDF5_NAME).is_file() or ((data / "metadata.json").is_file() and (data / "0").is_dir()):
            return read_data_folder(data, options)
    raise InputError("it is a folder with no Minari dataset in it; give the log's own file, such as replay_buffer.pkl")


def read_data_folder(folder: Path, options: Options, hdf5_name: str = _HDF5_NAME) -> Steps:
    options.refuse_columns("a Minari dataset")
    budget, described = Budget(options), folder / "metadata.json"
    metadata = json.loads(described.read_bytes()) if described.is_file() else {}
    if (folder / hdf5_name).is_file():
        stored = _hdf5_episodes(folder / hdf5_name, metadata, budget)
    else:
        stored = _arrow_episodes(folder, budget)
    steps = join(_decoded(stored, metadata, budget), final_obs=True)
    if metadata.get("total_steps", len(steps.reward)) != len(steps.reward):
        raise InputError(f"it has {len(steps.reward):,} steps but declares {metadata['total_steps']}; copy it again")
    if "action_space" in metadata:
        steps.declare_actions(json.loads(metadata["action_space"]))
    return steps


def read_dataset(dataset: Any, options: Options) -> Steps:
    """A live `MinariDataset`, which may be a filtered view of the stored one."""
    options.refuse_columns("a Minari dataset")
    episodes = ({name: flat_keys(getattr(each, key)) for name, key in _STORED.items()} for each in dataset)
    steps = join(episodes, final_obs=True)
    steps.declare_actions(dataset.action_space)
    return steps


def _hdf5_episodes(path: Path, metadata: dict[str, Any], budget: Budget) -> Iterator[dict[str, Any]]:
    from ivope.io.logs import h5

    with h5.opened(path, budget) as file:
        if not metadata:  # older versions keep it in the file
            metadata |= {
                key: file.attributes()[key] for key in ("observation_space", "action_space") if key in file.attributes()
            }
        numbers = sorted(int(match[1]) for name in file.names() if (match := re.fullmatch(r"episode_(\d+)", name)))
        for number in numbers:
            episode = file.group(f"episode_{number}")
            yield {name: episode.read(key) for name, key in _STORED.items()}


def _arrow_episodes(folder: Path, budget: Budget) -> Iterator[dict[str, Any]]:
    import pyarrow as pa
    from pyarrow import feather

    from ivope.io.tables.arrow import open_file, open_parquet, parquet_bytes, to_numpy

    def read(path: Path) -> pa.Table:
        if path.suffix == ".parquet":
            budget.spend(parquet_bytes(open_parquet(path), list(_STORED.values())))
            return open_parquet(path).read(list(_STORED.values()))
        budget.spend(path.stat().st_size)
        return feather.read_table(open_file(path), columns=list(_STORED.values()))

    for number in sorted(int(each.name) for each in folder.iterdir() if each.name.isdecimal()):
        table = pa.concat_tables(read(path) for path in sorted((folder / str(number)).glob("part-*")))
        steps = table.slice(0, len(table) - 1)  # every column is padded to the length of the observations
        yield {name: to_numpy((table if name == "obs" else steps)[key], key) for name, key in _STORED.items()}


def _decoded(episodes: Iterator[dict[str, Any]], metadata: dict[str, Any], budget: Budget) -> Iterator[dict[str, Any]]:
    """Gives observations the keys and shapes of their space."""
    spaces = None
    for episode in episodes:
        stored = {key.replace("_index_", ""): part for key, part in parts(episode["obs"]).items()}
        if spaces is None:
            described = "observation_space" in metadata
            spaces = _leaves(json.loads(metadata["observation_space"])) if described else {key: {} for key in stored}
            row_bytes = sum(part[:1].nbytes for value in episode.values() for part in parts(value).values())
            budget.check(row_bytes * metadata.get("total_steps", 0))
        obs = {key: _shaped(stored[key], space, budget) for key, space in spaces.items()}
        yield episode | {"obs": obs.get("", obs)}


def _leaves(space: dict[str, Any], prefix: str = "") -> dict[str, dict[str, Any]]:
    if "subspaces" not in space:
        return {prefix: space}
    items = space["subspaces"].items() if space["type"] == "Dict" else enumerate(space["subspaces"])
    return {path: leaf for key, item in items for path, leaf in _leaves(item, f"{prefix}/{key}".lstrip("/")).items()}


def _shaped(stored: np.ndarray, space: dict[str, Any], budget: Budget) -> np.ndarray:
    shape = tuple(space.get("shape", stored.shape[1:]))
    if space.get("dtype") != "uint8" or (stored.dtype != object and stored[0].size == math.prod(shape)):
        return stored.reshape(len(stored), *shape)
    from PIL import Image

    budget.spend(len(stored) * math.prod(shape))
    frames = np.empty((len(stored), *shape), np.uint8)  # Minari stores images as JPEG
    for index, encoded in enumerate(stored):
        frames[index] = Image.open(io.BytesIO(bytes(encoded)), formats=["JPEG"])
    return frames
