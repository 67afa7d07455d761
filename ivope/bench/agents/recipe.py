"""How each task's DQN is trained. The values are in `agents/`."""

import tomllib
from dataclasses import dataclass
from typing import Any

from ivope.bench.tasks import Bsuite
from ivope.files import data_folder


@dataclass(frozen=True)
class Recipe:
    """The settings of a training run, and of the rollouts that value its policies."""

    steps: int  # of a run that yields policies; a run that yields a log has as many steps as rows
    environments: int
    hidden: list[int]
    learning_rate: float  # falls linearly to zero
    hold: int  # an exploring action is held for 1 to this many steps
    centre: list[float] | float  # the network sees (observation - centre) / spread
    spread: list[float] | float
    dqn: dict[str, Any]  # further arguments of Stable-Baselines3's DQN
    max_error: float = 0.0  # the standard error allowed in a true value; catch's values are exact
    max_error_greedy: float = 0.0
    stochastic_value: float | None = None  # if set, a second policy explores enough to be worth about this


def load_recipe(task: Bsuite) -> Recipe:
    """The shipped recipe, which serves every noise level."""
    return Recipe(**tomllib.loads((data_folder("agents") / f"{task.name}.toml").read_text(encoding="utf-8")))
