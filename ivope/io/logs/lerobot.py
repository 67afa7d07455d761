"""LeRobot's datasets, versions 2 and 3: Parquet files under `data/`, with one row a frame. Videos are not decoded."""

import json
from pathlib import Path

import numpy as np
import pyarrow as pa

from ivope.io.logs import layouts
from ivope.io.logs.limits import Budget
from ivope.io.logs.options import Options
from ivope.io.logs.steps import Steps
from ivope.io.logs.tables import read_table
from ivope.io.tables.arrow import open_parquet, parquet_bytes
from ivope.io.tables.names import listed

_ENDS = {"done": "next.done", "truncated": "next.truncated", "step": "frame_index"}


def read(paths: list[Path], options: Options) -> Steps:
    budget, tables = Budget(options), []
    for path in paths:
        with open_parquet(path) as file:
            images = [field.name for field in file.schema_arrow if _is_image(field.type)]
            names = [name for name in file.schema_arrow.names if name not in images]
            budget.spend(parquet_bytes(file, names))
            tables.append(file.read(names))
    table = pa.concat_tables(tables, promote_options="permissive")
    own = {"reward": "next.reward"} | ({} if options.one_step else _ENDS)
    steps = read_table(table, layouts.with_columns(options, table.column_names, **own))
    if images := images + _videos(paths[0]):
        steps.notes.append(f"Images were not read ({listed(images)}), so the rest must describe the whole state.")
    if steps.done is not None and steps.episode is not None and not options.as_flagged:
        _end_at_first_done(steps)
    layouts.believe_done(steps, options, "LeRobot")
    return steps


def _is_image(kind: pa.DataType) -> bool:
    return pa.types.is_struct(kind) and "path" in kind.names


def _videos(path: Path) -> list[str]:
    described = path.absolute().parent.parent.parent / "meta" / "info.json"
    features = json.loads(described.read_bytes())["features"] if described.is_file() else {}
    return [name for name, feature in features.items() if feature["dtype"] == "video"]


def _end_at_first_done(steps: Steps) -> None:
    """Some datasets, such as PushT, flag an episode's last two frames, of which the second is only an observation."""
    steps.group_episodes()
    last = np.r_[steps.episode[1:] != steps.episode[:-1], True]
    if (steps.done & ~last).any():
        dropped = layouts.drop_rows_after(steps, steps.done, last)
        steps.notes.append(f"Frames after their episode's first 'next.done' were left out: {dropped:,}.")
