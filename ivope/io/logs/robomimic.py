"""robomimic's HDF5 files: a group `data/demo_N` for each episode."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from ivope.errors import InputError
from ivope.io.logs import h5, layouts
from ivope.io.logs.episodes import join
from ivope.io.logs.limits import Budget
from ivope.io.logs.options import Options, spelled
from ivope.io.logs.steps import Steps
from ivope.io.tables.names import listed


def read(paths: list[Path], options: Options) -> Steps:
    keys = [options.obs] if isinstance(options.obs, str) else options.obs
    replace(options, obs=None).refuse_columns("a robomimic dataset")
    with h5.opened(paths[0], Budget(options)) as file:
        data = file.group("data")
        demos = layouts.in_order(Path(name) for name in data.names() if name.startswith("demo_"))
        steps = join((_episode(data.group(str(name)), keys, options) for name in demos), final_obs=False)
    infos, steps.outcomes = steps.outcomes or {}, None
    steps.read_infos(options, list(infos), infos.get)
    if not options.as_flagged:
        _read_successes(steps, options)
    layouts.believe_done(steps, options, "robomimic")
    return steps


def _episode(demo: h5.Group, keys: Any, options: Options) -> dict[str, Any]:
    names = demo.names()
    if missing := [name for name in ("obs", "actions", "rewards", "dones") if name not in names]:
        raise InputError(
            f"its episodes hold {listed(names)} but no {listed(missing)}; add them with dataset_states_to_obs.py"
        )
    episode = {"action": demo.read("actions"), "reward": demo.read("rewards"), "done": demo.read("dones") != 0}
    for name in {"obs", "next_obs"}.intersection(names):
        episode[name] = demo.read(name) if not keys else {key: demo.read(f"{name}/{key}") for key in keys}
    infos = {name: demo.read(name) for name in options.info_names if name in names}
    return episode | ({"outcomes": infos} if infos else {})


def _read_successes(steps: Steps, options: Options) -> None:
    """`dones` marks each step in a state of success, where a demonstration lingers; it may mark every last row too."""
    done, last, reward = steps.done, steps.cut, steps.reward.reshape(-1)
    sparse = 0 < reward.mean() < 1 and np.isin(reward, (0, 1)).all() and done[reward == 1].all()
    if not sparse and not (done & ~last).any():
        return
    success = reward == 1 if sparse else done & (~last | np.r_[False, (done & ~last)[:-1]])
    if options.done_means == "truncated":
        steps.done = last.copy()
        return
    steps.terminated, steps.done = success, None
    steps.truncated, steps.checked = last & ~success, True
    if dropped := layouts.drop_rows_after(steps, success, last):
        steps.notes.append(
            f"An episode was taken to end at its first success, as robomimic's rollouts do, and the {dropped:,} later "
            f"rows were left out; pass 'truncated' as {spelled('done_means')} if the task goes on."
        )
