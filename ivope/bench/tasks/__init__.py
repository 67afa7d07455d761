"""Simulators on one batched protocol, `Task`. Those named here are bsuite's, with their constants in `envs/`."""

import tomllib

from ivope.bench.tasks.bsuite import N_ACTIONS, Bsuite
from ivope.bench.tasks.cartpole import Cartpole
from ivope.bench.tasks.catch import Catch
from ivope.bench.tasks.mountain_car import MountainCar
from ivope.errors import unknown
from ivope.files import data_folder

__all__ = ["N_ACTIONS", "TASKS", "Bsuite", "load_task"]

TASKS: dict[str, type[Bsuite]] = {"catch": Catch, "mountain_car": MountainCar, "cartpole": Cartpole}


def load_task(name: str, noise: float = 0.0) -> Bsuite:
    """The task of that name, which replaces each action by a random one with probability `noise`."""
    if name not in TASKS:
        raise unknown("task", name, TASKS)
    constants = tomllib.loads((data_folder("envs") / f"{name}.toml").read_text(encoding="utf-8"))
    return TASKS[name](noise=noise, **constants)
