"""One Stable-Baselines3 DQN training run on a batched simulator."""

import random
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import gymnasium
import numpy as np
import torch
from stable_baselines3 import DQN
from stable_baselines3.common.buffers import ReplayBuffer
from stable_baselines3.common.logger import Logger
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor
from stable_baselines3.common.vec_env import VecEnv

from ivope import progress
from ivope.bench.agents.network import QPolicy
from ivope.bench.agents.recipe import Recipe
from ivope.bench.tasks import N_ACTIONS, Bsuite

SNAPSHOTS = 48


class Run(NamedTuple):
    """What a training run leaves."""

    snapshots: dict[int, QPolicy]  # by the number of steps taken, in order
    buffer: ReplayBuffer


def train(task: Bsuite, recipe: Recipe, steps: int, rng: np.random.Generator) -> Run:
    """Trains for `steps` steps, rounded up so that all environments take as many. The buffer keeps every one."""
    rounds = -(-steps // recipe.environments)
    steps = rounds * recipe.environments
    # Snapshots are closer together at first, when the policy changes fastest.
    due = set(np.ceil(rounds * np.linspace(0, 1, SNAPSHOTS + 1)[1:] ** 2) * recipe.environments)
    snapshots = {}
    with _private_globals(), progress.stage(f"training a DQN on {task.name}, noise {task.noise:g}", steps) as advance:
        model = _HoldingDQN(
            "MlpPolicy",
            _Simulators(task, recipe.environments, rng),
            buffer_size=steps + recipe.environments,  # never full, which would put its first rows in doubt
            learning_rate=lambda remaining: recipe.learning_rate * max(remaining, 0),
            policy_kwargs={
                "net_arch": recipe.hidden,
                "features_extractor_class": _Rescale,
                "features_extractor_kwargs": {"recipe": recipe},
                "optimizer_kwargs": {"fused": True},
            },
            seed=int(rng.integers(2**31)),
            device="cpu",
            **recipe.dqn,
        )
        model.explore_with(recipe.hold, rng)
        model.set_logger(Logger(None, []))  # the default one leaves a folder behind

        def on_step(*_: Any) -> bool:
            if model.num_timesteps in due:
                snapshots[model.num_timesteps] = _export(model)
            advance(recipe.environments)
            return model.num_timesteps <= steps  # or it would run on to the next update

        model.learn(steps, callback=on_step)
    assert model.replay_buffer is not None
    return Run(snapshots, model.replay_buffer)


def _export(model: DQN) -> QPolicy:
    """The greedy policy, with the rescaling folded into its first layer."""
    linear = [module for module in model.q_net.q_net if isinstance(module, torch.nn.Linear)]
    layers = [torch.vstack([module.weight.T, module.bias]).detach() for module in linear]
    rescale, first = model.q_net.features_extractor, layers[0]
    assert isinstance(rescale, _Rescale)
    first[:-1] /= rescale.spread[:, None]
    first[-1] -= rescale.centre @ first[:-1]
    return QPolicy(tuple(layer.contiguous().numpy() for layer in layers))


@contextmanager
def _private_globals() -> Iterator[None]:
    """Undoes Stable-Baselines3's seeding of the global generators, and runs on one thread so that runs repeat."""
    python_state, numpy_state, threads = random.getstate(), np.random.get_state(), torch.get_num_threads()  # noqa: NPY002
    torch.set_num_threads(1)
    try:
        with torch.random.fork_rng(devices=range(torch.cuda.device_count())), torch.enable_grad():
            yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)  # noqa: NPY002
        torch.set_num_threads(threads)


class _Rescale(BaseFeaturesExtractor):
    """Scales observations inside the network, so that the replay buffer holds raw ones."""

    def __init__(self, observation_space: gymnasium.spaces.Box, recipe: Recipe) -> None:
        (size,) = observation_space.shape
        super().__init__(observation_space, size)
        self.centre = torch.tensor(recipe.centre).expand(size)
        self.spread = torch.tensor(recipe.spread).expand(size)

    def forward(self, obs: torch.Tensor) -> torch.Tensor:
        return (obs - self.centre) / self.spread


class _HoldingDQN(DQN):
    """Each environment explores by itself and holds its random action. Dithering never gets the car up the hill."""

    def explore_with(self, hold: int, rng: np.random.Generator) -> None:
        self._hold, self._rng = hold, rng
        self._held_action = np.zeros(self.n_envs, int)
        self._steps_left = np.zeros(self.n_envs, int)

    def _sample_action(self, learning_starts: int, *_: Any, **__: Any) -> tuple[np.ndarray, np.ndarray]:
        share = 1.0 if self.num_timesteps < learning_starts else self.exploration_rate
        mean_hold = (1 + self._hold) / 2
        chance = share / (share + mean_hold * (1 - share))  # of starting a hold, so that `share` of steps explore
        starting = (self._steps_left <= 0) & (self._rng.random(self.n_envs) < chance)
        self._held_action[starting] = self._rng.integers(N_ACTIONS, size=starting.sum())
        self._steps_left[starting] = self._rng.integers(self._hold, size=starting.sum()) + 1
        with torch.no_grad():
            greedy = self.q_net(torch.as_tensor(self._last_obs)).argmax(dim=1).numpy()
        action = np.where(self._steps_left > 0, self._held_action, greedy)
        self._steps_left -= 1
        return action, action


class _Simulators(VecEnv):
    """A batch of one task's episodes, each restarted as it ends."""

    render_mode = None

    def __init__(self, task: Bsuite, count: int, rng: np.random.Generator) -> None:
        super().__init__(count, gymnasium.spaces.Box(*task.bounds()), gymnasium.spaces.Discrete(N_ACTIONS))
        self._task, self._rng = task, rng

    def reset(self) -> np.ndarray:
        self._state = self._task.start(self.num_envs, self._rng)
        return self._task.observe(self._state)

    def step_async(self, actions: np.ndarray) -> None:
        self._actions = actions

    def step_wait(self) -> tuple[np.ndarray, np.ndarray, np.ndarray, list[dict]]:
        self._state, reward, terminated = self._task.step(self._state, self._actions, self._rng)
        obs = self._task.observe(self._state)
        infos = [{"terminal_observation": obs[index]} if ended else {} for index, ended in enumerate(terminated)]
        if terminated.any():
            self._state[terminated] = self._task.start(terminated.sum(), self._rng)
            obs = self._task.observe(self._state)
        return obs, reward, terminated, infos

    def close(self) -> None:
        """There is nothing to release."""

    # The batch is one object, so it answers for each of its environments.

    def get_attr(self, attr_name: str, indices: Any = None) -> list[Any]:
        return [getattr(self, attr_name) for _ in self._get_indices(indices)]

    def set_attr(self, attr_name: str, value: Any, indices: Any = None) -> None:
        setattr(self, attr_name, value)

    def env_method(self, method_name: str, *args: Any, indices: Any = None, **kwargs: Any) -> list[Any]:
        return [method(*args, **kwargs) for method in self.get_attr(method_name, indices)]

    def env_is_wrapped(self, wrapper_class: type, indices: Any = None) -> list[bool]:
        return [False for _ in self._get_indices(indices)]
