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
from ivope.io.tables.names import listed
from ivope.ope.data.observations import parts
from ivope.ope.data.schema import Schema, to_arrow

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


def data_folder(folder: Path) -> Path | None:
    """The folder of a dataset's files, if `folder` is a Minari dataset."""
    for data in (folder / "data", folder):
        if (data / _HDF5_NAME).is_file() or ((data / "metadata.json").is_file() and (data / "0").is_dir()):
            return data
    return None


def read_hdf5(paths: list[Path], options: Options) -> Steps:
    return read_folder(paths[0].parent, options, paths[0].name)


def read_folder(folder: Path, options: Options, hdf5_name: str = _HDF5_NAME) -> Steps:
    budget, described = Budget(options), folder / "metadata.json"
    metadata = json.loads(described.read_bytes()) if described.is_file() else {}
    if (folder / hdf5_name).is_file():
        stored = _hdf5_episodes(folder / hdf5_name, metadata, budget, bool(options.extras))
    else:
        stored = _arrow_episodes(folder, budget, bool(options.extras))
    steps = _joined(_decoded(stored, metadata, budget), options)
    if metadata.get("total_steps", len(steps.reward)) != len(steps.reward):
        raise InputError(f"it has {len(steps.reward):,} steps but declares {metadata['total_steps']}; copy it again")
    if "action_space" in metadata:
        steps.declare_actions(json.loads(metadata["action_space"]))
    return steps


def read_dataset(dataset: Any, options: Options) -> Steps:
    """A live `MinariDataset`, which may be a filtered view of the stored one."""
    keys = _STORED | ({"infos": "infos"} if options.extras else {})
    steps = _joined(({name: flat_keys(getattr(each, key)) for name, key in keys.items()} for each in dataset), options)
    steps.declare_actions(dataset.action_space)
    return steps


def _joined(episodes: Iterator[dict[str, Any]], options: Options) -> Steps:
    options.refuse_columns("a Minari dataset")
    texts: dict[str, dict[str, int]] = {}  # for each key that holds text, a code for each text
    infos: list[dict[str, Any]] = []

    def coded(key: str, part: Any) -> np.ndarray:
        if not isinstance(part[0], str | bytes):
            return part
        codes = texts.setdefault(key, {})
        return np.array([codes.setdefault(t.decode() if isinstance(t, bytes) else t, len(codes)) for t in part])

    def numeric(episode: dict[str, Any]) -> dict[str, Any]:
        obs = {key: coded(key, part) for key, part in parts(episode["obs"]).items()}
        if (entries := episode.pop("infos", None)) and (rows := len(episode["reward"])):
            # The first info is the reset's.
            infos.append({key: np.asarray(values)[-rows:] for key, values in entries.items()})
        return episode | {"obs": obs.get("", obs)}

    steps = join(map(numeric, episodes), final_obs=True)
    names = [f"infos/{key}" for key in infos[0]] if infos else []
    steps.read_infos(options, names, lambda name: np.concatenate([each[name.removeprefix("infos/")] for each in infos]))
    if texts:
        _restore_texts(steps, texts)
    return steps


def _restore_texts(steps: Steps, texts: dict[str, dict[str, int]]) -> None:
    """Observations of single values become a table. Beside arrays, a text is its place among the sorted texts."""
    both = [parts(steps.obs), parts(steps.next_obs)]
    is_table = all(part.ndim == 1 for part in both[0].values())
    for key, codes in texts.items():
        values = np.array(list(codes), object) if is_table else np.argsort(np.argsort(list(codes)))
        for obs in both:
            obs[key] = values[obs[key]]
        if not is_table:
            steps.notes.append(f"The text {key!r} was replaced by its place, from 0, among {listed(sorted(codes))}.")
    if is_table:
        pieces = ([to_arrow(obs[key]) for obs in both] for key in both[0])
        steps.schema, (steps.obs, steps.next_obs) = Schema.fit([key or "obs" for key in both[0]], pieces)


def _hdf5_episodes(path: Path, metadata: dict[str, Any], budget: Budget, infos: bool) -> Iterator[dict[str, Any]]:
    from ivope.io.logs import h5

    with h5.opened(path, budget) as file:
        if not metadata:  # older versions keep it in the file
            metadata |= {
                key: file.attributes()[key] for key in ("observation_space", "action_space") if key in file.attributes()
            }
        numbers = sorted(int(match[1]) for name in file.names() if (match := re.fullmatch(r"episode_(\d+)", name)))
        for number in numbers:
            episode = file.group(f"episode_{number}")
            keys = _STORED | ({"infos": "infos"} if infos and "infos" in episode.names() else {})
            yield {name: episode.read(key, text=name in ("obs", "infos")) for name, key in keys.items()}


def _arrow_episodes(folder: Path, budget: Budget, infos: bool) -> Iterator[dict[str, Any]]:
    import pyarrow as pa
    from pyarrow import feather

    from ivope.io.tables.arrow import open_file, open_parquet, parquet_bytes, to_numpy

    def read(path: Path) -> pa.Table:
        columns = None if infos else list(_STORED.values())
        if path.suffix == ".parquet":
            budget.spend(parquet_bytes(open_parquet(path), columns or [*_STORED.values(), "infos"]))
            return open_parquet(path).read(columns)
        budget.spend(path.stat().st_size)
        return feather.read_table(open_file(path), columns=columns)

    for number in sorted(int(each.name) for each in folder.iterdir() if each.name.isdecimal()):
        table = pa.concat_tables(read(path) for path in sorted((folder / str(number)).glob("part-*")))
        steps = table.slice(0, len(table) - 1)  # every column is padded to the length of the observations
        keys = _STORED | ({"infos": "infos"} if "infos" in table.column_names else {})
        yield {name: to_numpy((table if name in ("obs", "infos") else steps)[key], key) for name, key in keys.items()}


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
