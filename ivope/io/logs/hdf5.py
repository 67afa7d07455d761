"""HDF5 logs: D4RL's flat arrays, and the files of d3rlpy 1 and 2."""

from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np

from ivope.errors import InputError
from ivope.io.logs import h5
from ivope.io.logs.columns import from_columns
from ivope.io.logs.episodes import join
from ivope.io.logs.limits import Budget
from ivope.io.logs.names import choose, members
from ivope.io.logs.options import Options
from ivope.io.logs.steps import Steps
from ivope.io.tables.names import listed

_MOST_PATHS = 1000


def read_hdf5(path: Path, options: Options) -> Steps:
    with h5.opened(path, Budget(options)) as file:
        names = file.names()
        available = [name for name in names if name not in ("discrete_action", "version")]
        named = [name for choice in options.named_columns.values() for name in members(choice) if "/" in name]
        available += [path for path in named if path in islice(file.paths(), _MOST_PATHS)]
        try:
            plan = choose(available, options)
        except InputError as error:
            inner = [path for path in islice(file.paths(), _MOST_PATHS) if "/" in path]
            raise InputError(f"{error}, and within those {listed(inner)}" if inner else error) from None
        file.budget.check(sum(file.declared_bytes(name) for choice in plan.values() for name in members(choice)))
        steps = from_columns(available, plan, file.read, options)
        if "discrete_action" in names:
            steps.discrete = bool(file.read("discrete_action"))
    if plan.get("done") == "episode_terminals" and steps.terminated is not None:
        # d3rlpy 1 ends episodes only there, and its logs may flag the row before a fall as well.
        steps.terminated = steps.terminated & steps.done
    return steps


def read_d3rlpy(paths: list[Path], options: Options) -> Steps:
    options.refuse_columns("a d3rlpy dataset")
    with h5.opened(paths[0], Budget(options)) as file:
        file.budget.check(paths[0].stat().st_size)
        return join(_d3rlpy_episodes(file, set(file.names())), final_obs=False)


def _d3rlpy_episodes(file: h5.Group, names: set[str]) -> Iterator[dict[str, Any]]:
    for number in range(int(file.read("num_episodes"))):
        stem = f"observations_{number}"
        if stem in names:
            obs = file.read(stem)
        else:  # a tuple observation
            obs = {"0": file.read(f"{stem}_0")}
            while f"{stem}_{len(obs)}" in names:
                obs[str(len(obs))] = file.read(f"{stem}_{len(obs)}")
        reward = file.read(f"rewards_{number}")
        terminated = np.zeros(len(reward), dtype=bool)
        terminated[-1:] = file.read(f"terminated_{number}")
        yield {"obs": obs, "action": file.read(f"actions_{number}"), "reward": reward, "terminated": terminated}
