"""Tianshou's replay buffers, as `save_hdf5` writes them: one ring for each environment, end to end."""

from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np

from ivope.errors import InputError
from ivope.io import pickles
from ivope.io.logs import h5, layouts
from ivope.io.logs.limits import Budget
from ivope.io.logs.options import Options
from ivope.io.logs.steps import Steps, ends_at
from ivope.ope.data.observations import take


def read(paths: list[Path], options: Options) -> Steps:
    options.refuse_columns("a Tianshou buffer")
    with h5.opened(paths[0], Budget(options)) as file:
        stored = file.group("_meta")
        file.budget.check(8 * _setting(file, "maxsize"))
        rings = _rings(file)
        if not rings:
            raise InputError("the replay buffer has no rows; collect some steps before saving it")
        rows, names = np.concatenate([ring for ring, _ in rings]), stored.names()

        def column(name: str) -> Any:
            return take(stored.read(name), rows)

        steps = Steps(column("obs"), column("act"), column("rew"))
        if _setting(file, "_save_obs_next") and "obs_next" in names:
            steps.next_obs = column("obs_next")
        infos = list(stored.paths("info")) if "info" in names else []
        if "terminated" in names:
            steps.terminated, steps.truncated = column("terminated"), column("truncated")
        else:  # before Tianshou 0.4.10
            steps.done = column("done")
            steps.truncated = column(marks) if (marks := "info/TimeLimit.truncated") in infos else None
        steps.read_infos(options, infos, column)
        if (frames := _setting(file, "stack_num")) > 1:
            steps.notes.append(f"Tianshou stacks {frames} frames as it samples; these observations are single frames.")
    stops = np.cumsum([len(ring) for ring, _ in rings])
    steps.cut = ends_at(stops, len(rows))
    steps.mid_episode = np.r_[0, stops[:-1]][[wrapped for _, wrapped in rings]]
    if len(steps.mid_episode):
        steps.notes.append("The buffer is full, so the oldest row of each environment was not taken as a start state.")
    layouts.believe_done(steps, options, "Tianshou")
    layouts.note_unscaled_actions(steps, options, "Tianshou")
    return steps


def _rings(file: h5.Group) -> list[tuple[np.ndarray, bool]]:
    """Each environment's rows, oldest first, and whether older ones may have been overwritten."""
    if "_lengths" in file.names():
        edges, lengths, after = file.read("_extend_offset"), file.read("_lengths"), file.read("last_index") + 1
    else:
        edges, lengths = [0, _setting(file, "maxsize")], [_setting(file, "_size")]
        after = [_setting(file, "_insertion_idx", "_index")]
        if lengths[0] and after == [0] and not file.read("last_index")[0]:  # `from_data` fills it, and adds no row
            return [(np.arange(lengths[0]), False)]
    return [
        (start + (np.arange(length) + following - start) % length, length == stop - start)
        for (start, stop), length, following in zip(pairwise(edges), lengths, after, strict=True)
        if length
    ]


def _setting(file: h5.Group, *names: str) -> int:
    """A Python number is saved as an attribute, and a NumPy one as a pickle."""
    for name in names:
        if name in file.attributes():
            return int(file.attributes()[name])
        if name in file.names():
            return int(pickles.loads(file.read(name).tobytes(), f"its {name}"))
    raise InputError(f"it has no {names[0]!r}")
