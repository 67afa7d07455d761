"""A Stable-Baselines3 model as a policy, which acts as its `predict` does."""

import math
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.preprocessing import is_image_space

from ivope.errors import InputError
from ivope.io.policies import sb3_zip
from ivope.io.policies.normalisation import Statistics
from ivope.io.policies.torch_modules import evaluating
from ivope.io.policies.training_trace import TrainingTrace, find_statistics, missing_statistics
from ivope.ope.data.observations import Observations, parts
from ivope.ope.data.policies import Act, Declared, epsilon_greedy, observation_shape
from ivope.ope.data.transitions import Transitions


def from_file(path: str, stochastic: bool, trust: bool, vecnormalize: Any) -> Act:
    return _policy(sb3_zip.read(path, trust), path, stochastic, vecnormalize)


def from_model(model: Any, stochastic: bool, vecnormalize: Any) -> Act:
    """`model` is an algorithm such as `PPO`, or its `.policy`. Its weights are shared, not copied."""
    if not isinstance(model, BaseAlgorithm):
        unknown = TrainingTrace(None, None, True, model.observation_space)
        return _policy(sb3_zip.Checkpoint(model, None, None, unknown), None, stochastic, vecnormalize)
    on_policy = not hasattr(model, "buffer_size")
    trace = TrainingTrace(model._last_obs, model._last_original_obs, on_policy, model.observation_space)
    checkpoint = sb3_zip.Checkpoint(
        model.policy, getattr(model, "gamma", None), getattr(model, "exploration_rate", None), trace
    )
    return _policy(
        checkpoint, None, stochastic, model.get_vec_normalize_env() if vecnormalize is None else vecnormalize
    )


def _policy(checkpoint: sb3_zip.Checkpoint, path: str | None, stochastic: bool, vecnormalize: Any) -> Act:
    network, name = checkpoint.network, path or "the model"
    if hasattr(network, "lstm_actor") or type(network).__name__.startswith("Maskable"):
        raise InputError(f"{name} needs a memory or action masks; give a function of the observation alone")
    statistics = find_statistics(checkpoint.trace, path) if vecnormalize is None else Statistics.given(vecnormalize)
    samples = stochastic and hasattr(getattr(network, "actor", network), "action_dist")
    if samples and not isinstance(network.action_space, spaces.Discrete | spaces.Box):
        raise InputError(f"{name} acts in {network.action_space}; the stochastic form needs Discrete or Box actions")
    doubt = checkpoint.trace if vecnormalize is None and statistics is None else None
    policy = SB3Policy(network, statistics, samples, doubt)
    policy.gamma, policy.path = checkpoint.gamma, path
    if not stochastic or samples or not policy.discrete:
        return policy
    if checkpoint.exploration_rate is None:
        raise InputError(f"{name} has no exploration rate; pass the whole model, or give epsilon")
    return epsilon_greedy(policy, checkpoint.exploration_rate)


class SB3Policy(Declared):
    """Returns actions, or probabilities when a policy with discrete actions samples."""

    def __init__(self, network: Any, statistics: Statistics | None, samples: bool, doubt: TrainingTrace | None) -> None:
        self.network, self.statistics, self.samples, self._doubt = network, statistics, samples, doubt
        self.discrete = isinstance(network.action_space, spaces.Discrete)
        self.n_actions = int(network.action_space.n) if self.discrete else None
        space = network.observation_space
        self._spaces: dict[str, Any] = dict(space.spaces) if isinstance(space, spaces.Dict) else {"": space}

    def __call__(self, obs: Observations, rng: np.random.Generator | None = None) -> np.ndarray:
        obs = self._conformed(obs)
        if self.statistics:
            obs = self.statistics.normalise(obs)
        with evaluating(self.network):
            if not self.samples:
                return self.network.predict(obs, deterministic=True)[0]
            distribution = self._distribution(self.network.obs_to_tensor(obs)[0])
            if self.discrete:
                return distribution.distribution.probs.cpu().numpy()
            return self._draw(distribution, rng or np.random.default_rng())

    def check(self, data: Transitions) -> None:
        if self._doubt and self._doubt.normalised() is None and self._doubt.looks_normalised_on(data):
            raise missing_statistics(self.path or "the model")

    def _distribution(self, obs: Any) -> Any:
        if hasattr(self.network, "get_distribution"):
            return self.network.get_distribution(obs)
        actor = self.network.actor
        mean, log_deviation, state_dependence = actor.get_action_dist_params(obs)
        return actor.action_dist.proba_distribution(mean, log_deviation, **state_dependence)

    def _draw(self, distribution: Any, rng: np.random.Generator) -> np.ndarray:
        """Samples as SB3 does, but from `rng`. With gSDE each row gets its own noise, with that state's variance."""
        normal, box = distribution.distribution, self.network.action_space
        noise = torch.from_numpy(rng.standard_normal(tuple(normal.loc.shape), dtype=np.float32))
        actions = (normal.loc.cpu() + normal.scale.cpu() * noise).numpy().reshape(-1, *box.shape)
        if self.network.squash_output:
            return self.network.unscale_action(np.tanh(actions))
        return np.clip(actions, box.low, box.high)

    def _conformed(self, obs: Observations) -> Observations:
        """The batch in the shapes of the model's observation space, which a table may have flattened."""
        arrays = {key: np.asarray(part) for key, part in parts(obs).items()}
        if arrays.keys() != self._spaces.keys() or not all(_fits(arrays[key], s) for key, s in self._spaces.items()):
            wanted = {key: space.shape for key, space in self._spaces.items()}
            raise InputError(
                f"it takes observations of shape {wanted.get('', wanted)}, "
                f"but the log's have shape {observation_shape(arrays.get('', arrays))}"
            )
        for key, space in self._spaces.items():
            part = arrays[key]
            if isinstance(space, spaces.Discrete) and len(part) and not 0 <= part.min() <= part.max() < space.n:
                raise InputError(f"it takes observations 0 to {space.n - 1}, but got {part.min()} to {part.max()}")
            if not is_image_space(space):
                arrays[key] = part.reshape(len(part), *space.shape)
        return arrays.get("", arrays)


def _fits(batch: np.ndarray, space: Any) -> bool:
    shape = batch.shape[1:]
    if is_image_space(space):  # SB3 moves the channels first
        return shape in (space.shape, (*space.shape[1:], space.shape[0]))
    return shape == space.shape or (len(shape) <= 1 and math.prod(shape) == math.prod(space.shape))
