"""The protocol: five agents make a robot's log, and each at two noises is a candidate."""

import importlib.util
import tomllib
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from ivope import progress
from ivope.bench.cache import cached, fingerprint
from ivope.bench.case import Case
from ivope.bench.robots.actor import Actor
from ivope.bench.tasks.rollouts import record
from ivope.bench.tasks.values import cached_values, true_values
from ivope.bench.tasks.wrapped import GymnasiumTask
from ivope.errors import InputError, unknown
from ivope.files import atomic_path, data_folder
from ivope.ope.data.policies import Policy
from ivope.ope.data.transitions import Transitions
from ivope.ope.returns import Return

USUAL = ("Hopper-v5", "HalfCheetah-v5", "Walker2d-v5", "Ant-v5")
ROBOTS = (*USUAL, "Swimmer-v5", "Humanoid-v5")  # the last two run only when named
ROWS = 300_000
LOGGING_NOISES = (0.15, 0.5)
CANDIDATE_NOISES = (0.0, 0.3)
TRUTH_SHARE = 0.03  # of the spread: a true value whose standard error is larger gets more episodes
FIELDS = ("obs", "action", "reward", "next_obs", "terminated", "truncated")

Agent = Callable[[np.ndarray], np.ndarray]


class Robot(GymnasiumTask):
    """True values come from batches of 48 episodes, each followed until the discount is a thousandth."""

    batch, negligible = 48, 1e-3

    def observe(self, state: np.ndarray) -> np.ndarray:
        return np.asarray(super().observe(state), np.float32)


@dataclass(frozen=True, eq=False)
class Noisy:
    """An agent's greedy action plus Gaussian noise, clipped to [-1, 1]."""

    agent: Agent
    noise: float

    def __call__(self, obs: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        action = self.agent(obs)
        return np.clip(action + self.noise * rng.standard_normal(action.shape, np.float32), -1, 1)


def recipe() -> dict[str, Any]:
    return tomllib.loads((data_folder("agents") / "robots" / "recipe.toml").read_text(encoding="utf-8"))


def load_robot(name: str, rows: int = ROWS, seed: int = 0, returns: Return | None = None) -> Case:
    """With the shipped checkpoints as the agents."""
    if name not in ROBOTS:
        raise unknown("robot", name, ROBOTS)
    folder = data_folder("agents") / "robots"
    paths = {f"ppo_{steps}": folder / f"{name}_{steps}.safetensors" for steps in recipe()["checkpoints"][name]}
    agents = {agent: Actor.load(path) for agent, path in paths.items()}
    key = fingerprint(*(path.read_bytes() for path in paths.values()))
    return robot_case(name, agents, key, rows, seed, returns or Return())


def robot_case(name: str, agents: Mapping[str, Agent], key: str, rows: int, seed: int, returns: Return) -> Case:
    """The log and the true values are cached under `key`, which must change with the agents."""
    if not importlib.util.find_spec("mujoco"):
        raise InputError("the robots need MuJoCo; install ivope with its mujoco extra")
    policies = {
        f"{own}, noise {noise:g}": Noisy(agent, noise) for own, agent in agents.items() for noise in CANDIDATE_NOISES
    }

    def make_log(path: Path) -> None:
        task, rng = Robot(name), np.random.default_rng(seed)
        behaviours = [Policy(own, Noisy(agent, noise)) for own, agent in agents.items() for noise in LOGGING_NOISES]
        share = -(-rows // len(behaviours))
        with progress.stage(f"recording {rows:,} rows of {name}"):
            logs = [record(task, [each], share, rng, min(10, -(-share // 1000)))[0] for each in behaviours]
        with atomic_path(path) as scratch:
            columns: dict[str, Any] = {field: np.concatenate([getattr(log, field) for log in logs]) for field in FIELDS}
            np.savez(scratch, **columns)

    def find() -> Any:
        named, rng = [Policy(*each) for each in policies.items()], np.random.default_rng([0, 1])
        return true_values(Robot(name), named, returns, rng, share=TRUTH_SHARE, batches=(1, 6))

    with np.load(cached(f"robots/{fingerprint(name, key, rows, seed, LOGGING_NOISES)}.npz", make_log)) as columns:
        data = Transitions(**columns, discrete=False)
    truths = cached_values(name, (key, returns, CANDIDATE_NOISES, TRUTH_SHARE), find)
    return Case.of(name, data, policies, truths, returns)
