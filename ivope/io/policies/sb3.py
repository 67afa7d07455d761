"""A Stable-Baselines3 model as a policy, which acts as its `predict` does."""

import math
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.preprocessing import is_image_space

from ivope.errors import InputError
from ivope.io.pickles import is_a
from ivope.io.policies import sb3_zip
from ivope.io.policies.normalisation import Statistics
from ivope.io.policies.torch_modules import evaluating
from ivope.io.policies.training_trace import TrainingTrace, find_statistics, missing_statistics
from ivope.ope.data.observations import Observations, count, parts
from ivope.ope.data.outputs import as_numbers
from ivope.ope.data.policies import Act, Declared, draw_actions, epsilon_greedy, observation_shape
from ivope.ope.data.transitions import Transitions

_MASK_KEYS = ("action_mask", "action_masks", "mask", "masks")


def from_file(path: str, stochastic: bool, trust: bool, vecnormalize: Any, masks: Any) -> Act:
    return _policy(sb3_zip.read(path, trust), path, stochastic, vecnormalize, masks)


def from_model(model: Any, stochastic: bool, vecnormalize: Any, masks: Any) -> Act:
    """`model` is an algorithm such as `PPO`, or its `.policy`. Its weights are shared, not copied."""
    if not isinstance(model, BaseAlgorithm):
        unknown = TrainingTrace(None, None, True, model.observation_space)
        return _policy(sb3_zip.Checkpoint(model, None, None, unknown), None, stochastic, vecnormalize, masks)
    on_policy = not hasattr(model, "buffer_size")
    trace = TrainingTrace(model._last_obs, model._last_original_obs, on_policy, model.observation_space)
    checkpoint = sb3_zip.Checkpoint(
        model.policy, getattr(model, "gamma", None), getattr(model, "exploration_rate", None), trace
    )
    statistics = model.get_vec_normalize_env() if vecnormalize is None else vecnormalize
    return _policy(checkpoint, None, stochastic, statistics, masks)


def _policy(checkpoint: sb3_zip.Checkpoint, path: str | None, stochastic: bool, vecnormalize: Any, masks: Any) -> Act:
    network, name = checkpoint.network, path or "the model"
    if hasattr(network, "lstm_actor"):
        raise InputError(f"{name} is recurrent, so it needs a memory; give a policy of the observation alone")
    if masks is not None and not is_a(network, "MaskableActorCriticPolicy"):
        raise InputError(f"masks are for MaskablePPO, and {name} was trained without them")
    statistics = find_statistics(checkpoint.trace, path) if vecnormalize is None else Statistics.given(vecnormalize)
    samples = stochastic and hasattr(getattr(network, "actor", network), "action_dist")
    doubt = checkpoint.trace if vecnormalize is None and statistics is None else None
    policy = SB3Policy(network, statistics, samples, doubt, masks)
    policy.gamma, policy.path = checkpoint.gamma, path
    if not stochastic or samples or not policy.discrete or is_a(network, "ARSPolicy"):
        return policy
    if checkpoint.exploration_rate is None:
        raise InputError(f"{name} has no exploration rate; pass the whole model, or give epsilon")
    return epsilon_greedy(policy, checkpoint.exploration_rate)


class SB3Policy(Declared):
    """Returns actions, or probabilities when a policy with `Discrete` actions samples.

    As in SB3, a `Discrete` action is a position from 0, whatever the space's `start`.
    """

    def __init__(
        self, network: Any, statistics: Statistics | None, samples: bool, doubt: TrainingTrace | None, masks: Any
    ) -> None:
        self.network, self.samples, self._doubt = network, samples, doubt
        actions, space = network.action_space, network.observation_space
        self.discrete = {spaces.Discrete: True, spaces.Box: False}.get(type(actions))
        self.n_actions = int(actions.n) if self.discrete else None
        self._spaces: dict[str, Any] = dict(space.spaces) if isinstance(space, spaces.Dict) else {"": space}
        self.statistics = statistics and statistics.for_shapes({key: s.shape for key, s in self._spaces.items()})
        self._frames = self.statistics.frames if self.statistics else 1
        self._maskable = maskable = is_a(network, "MaskableActorCriticPolicy")
        self._masks: Any = masks or next((key for key in _MASK_KEYS if maskable and key in self._spaces), None)
        notes = {
            f"It stacks {self._frames} frames, and each was normalised alone.": self._frames > 1,
            f"Its action masks were read from {self._masks!r}.": self._masks and not masks,
            "It was given no masks= (--masks), so it may take any action that the log does not rule out.": (
                maskable and not self._masks
            ),
            "Its actions do not start at 0, which SB3 ignores; its action 0 was taken to be the first.": (
                np.any(getattr(actions, "start", 0))
            ),
        }
        self.notes = tuple(note for note, applies in notes.items() if applies)

    def __call__(self, obs: Observations, rng: np.random.Generator | None = None, allowed: Any = None) -> np.ndarray:
        masks = {"action_masks": self._allowed(obs) if self._masks else allowed} if self._maskable else {}
        obs = self._conformed(obs)
        if self.statistics:
            obs = self.statistics.normalise(obs)
        space = self.network.action_space
        with evaluating(self.network):
            if not self.samples:
                actions = self.network.predict(obs, deterministic=True, **masks)[0]
            else:
                distribution = self._distribution(self.network.obs_to_tensor(obs)[0], masks)
                if self.discrete:
                    return distribution.distribution.probs.cpu().numpy()
                draw = self._draw if isinstance(space, spaces.Box) else self._choose
                actions = draw(distribution, rng or np.random.default_rng())
        return actions + space.start if isinstance(space, spaces.MultiDiscrete) else actions

    def check(self, data: Transitions) -> None:
        if self._doubt and self._doubt.normalised() is None and self._doubt.looks_normalised_on(data):
            raise missing_statistics(self.path or "the model")

    def _allowed(self, obs: Observations) -> np.ndarray:
        if isinstance(self._masks, str) and self._masks not in parts(obs):
            raise InputError(f"masks is {self._masks!r}, which is neither module:function nor a key of the observation")
        masks = as_numbers(parts(obs)[self._masks] if isinstance(self._masks, str) else self._masks(obs))
        shape = count(obs), self.network.action_net.out_features
        if masks.shape != shape or not np.isin(masks, (0, 1)).all():
            raise InputError(f"the masks have shape {masks.shape}; give shape {shape}, true where an action is allowed")
        return masks.astype(bool)

    def _distribution(self, obs: Any, masks: dict[str, Any]) -> Any:
        if hasattr(self.network, "get_distribution"):
            return self.network.get_distribution(obs, **masks)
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

    def _choose(self, distribution: Any, rng: np.random.Generator) -> np.ndarray:
        """Samples each component of a `MultiDiscrete` or `MultiBinary` action."""
        components: Any = getattr(distribution, "distributions", None) or distribution.distribution
        if isinstance(components, list):
            inner: list[Any] = [getattr(each, "distribution", each) for each in components]
            tables = (each.probs.cpu().numpy() for each in inner)
            return np.stack([draw_actions(table, rng) for table in tables], axis=1)
        return (rng.random(tuple(components.probs.shape)) < components.probs.cpu().numpy()).astype(np.int64)

    def _conformed(self, obs: Observations) -> Observations:
        """The batch in the shapes of the model's observation space, which a table may have flattened."""
        arrays = {key: np.asarray(part) for key, part in parts(obs).items()}
        if isinstance(self._masks, str) and self._masks not in self._spaces:
            del arrays[self._masks]
            arrays = {"": arrays.popitem()[1]} if len(arrays) == 1 and "" in self._spaces else arrays
        if self._frames > 1 and "" in arrays and arrays[""].shape[1:-1] == (self._frames,):  # as Gymnasium stacks
            arrays[""] = arrays[""].reshape(len(arrays[""]), -1)
        if arrays.keys() != self._spaces.keys() or not all(_fits(arrays[key], s) for key, s in self._spaces.items()):
            wanted = {key: space.shape for key, space in self._spaces.items()}
            raise InputError(
                f"it takes observations of shape {wanted.get('', wanted)}, "
                f"but the log's have shape {observation_shape(arrays.get('', arrays))}"
                f"{_likely_wrapper(wanted.get('', ()), arrays[''].shape[1:] if '' in arrays else ())}"
            )
        for key, space in self._spaces.items():
            part = arrays[key]
            if isinstance(space, spaces.Discrete) and len(part) and not 0 <= part.min() <= part.max() < space.n:
                raise InputError(f"it takes observations 0 to {space.n - 1}, but got {part.min()} to {part.max()}")
            if not is_image_space(space):
                arrays[key] = part.reshape(len(part), *space.shape)
        return arrays.get("", arrays)


def _likely_wrapper(wanted: tuple[int, ...], logged: tuple[int, ...]) -> str:
    if len(wanted) != 1 or len(logged) != 1:
        return ""
    if wanted[0] == logged[0] + 1:
        return ". If it also takes the time left, as some of the RL Zoo's agents do, record under TimeFeatureWrapper"
    if wanted[0] % logged[0] == 0:
        wrapper = f"FlattenObservation(FrameStackObservation(env, {wanted[0] // logged[0]}, padding_type='zero'))"
        return f". If it stacks frames, the log must too: record Gymnasium's {wrapper}"
    return ""


def _fits(batch: np.ndarray, space: Any) -> bool:
    shape = batch.shape[1:]
    if is_image_space(space):  # SB3 moves the channels first
        return shape in (space.shape, (*space.shape[1:], space.shape[0]))
    return shape == space.shape or (len(shape) <= 1 and math.prod(shape) == math.prod(space.shape))
