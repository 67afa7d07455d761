"""Records a log from a Gymnasium environment, during any training run or from a given policy."""

import math
from collections.abc import Callable, Sequence
from contextlib import closing
from typing import Any, NamedTuple

import gymnasium
import numpy as np
from gymnasium import spaces

from ivope import progress
from ivope.errors import InputError
from ivope.files import PathLike
from ivope.io.pickles import is_a
from ivope.io.policies import named_policies
from ivope.io.spaces import action_arguments
from ivope.io.tables.names import listed
from ivope.ope.data.actions import Labels
from ivope.ope.data.observations import Layout, Observations, apply
from ivope.ope.data.policies import Policy, draw_actions
from ivope.ope.data.transitions import Transitions

_ARRAY_SPACES = spaces.Box, spaces.Discrete, spaces.MultiDiscrete, spaces.MultiBinary
_BLOCK_ROWS = 1024


class Recording(NamedTuple):
    space: spaces.Space  # of the actions
    blocks: list[dict[str, Any]]  # of rows
    info_keys: set[str]


class RecordTransitions(gymnasium.Wrapper, gymnasium.utils.RecordConstructorArgs):
    """Keeps every step of one environment in memory, and changes nothing that passes through it.

    A reset in mid-episode marks the row before it as truncated.

    Args:
        outcomes: keys of `info` to record as outcomes, such as "is_success". One that a step lacks counts as 0.
        allowed: the key of `info` that holds the actions allowed at the next step, such as "action_mask".
    """

    def __init__(self, env: gymnasium.Env, outcomes: str | Sequence[str] = (), allowed: str | None = None) -> None:
        if is_a(env, "VectorEnv", "VecEnv"):
            raise InputError(
                "RecordTransitions wraps one environment, not a vector of them. Wrap each, with SB3's "
                "make_vec_env(id, n, wrapper_class=RecordTransitions) or gymnasium.make_vec(id, n, "
                "vectorization_mode='sync', wrappers=[RecordTransitions]), then call RecordTransitions.merge(envs)"
            )
        if not isinstance(env.action_space, _ARRAY_SPACES):
            raise InputError(f"cannot record actions in {env.action_space}; wrap the environment to take an array")
        _arrays(env.observation_space, None)
        gymnasium.utils.RecordConstructorArgs.__init__(self, outcomes=outcomes, allowed=allowed)
        super().__init__(env)
        self._blocks: list[dict[str, Observations]] = []
        self._rows: list[dict[str, Any]] = []  # the latest steps, not yet packed into a block
        self._current: Observations | None = None  # None between an episode's end and the next start
        self._outcomes, self._allowed = [outcomes] if isinstance(outcomes, str) else list(outcomes), allowed
        self._keys: set[str] = set()  # those that `info` has held
        self._mask: dict[str, np.ndarray] = {}  # the actions allowed in `_current`, if they are recorded
        self._resets_itself = _has_autoreset(env)

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        obs, info = self.env.reset(seed=seed, options=options)
        if self._rows:
            self._rows[-1] = _ended(self._rows[-1])
        self._current, self._mask = as_batch(self.observation_space, obs), self._mask_in(info)
        return obs, info

    def step(self, action: Any) -> tuple[Any, Any, bool, bool, dict[str, Any]]:
        taken = np.array(action).reshape(1, -1)
        obs, reward, terminated, truncated, info = self.env.step(action)
        after = as_batch(self.observation_space, obs)
        if self._current is not None:
            if len(self._rows) == _BLOCK_ROWS:
                self._blocks.append(_joined(self._rows))
                self._rows = []
            outcome = {"reward": np.array(reward, float).ravel(), "terminated": [terminated], "truncated": [truncated]}
            if self._outcomes:
                self._keys.update(info)
                outcome["outcomes"] = {key: np.array(info.get(key) or 0, float).ravel() for key in self._outcomes}
            self._rows.append({"obs": self._current, "action": taken, "next_obs": after} | outcome | self._mask)
            self._current = None if terminated or truncated else after
        elif self._resets_itself:
            self._current = after
        if self._current is not None:
            self._mask = self._mask_in(info)
        return obs, reward, terminated, truncated, info

    def _mask_in(self, info: dict[str, Any]) -> dict[str, np.ndarray]:
        if self._allowed is not None and self._allowed not in info:
            raise InputError(f"allowed names {self._allowed!r}, but info holds {listed(map(str, info))}")
        return {} if self._allowed is None else {"allowed": np.array(info[self._allowed]).reshape(1, -1)}

    def transitions(self) -> Transitions:
        """The log so far. An unfinished episode ends in it as truncated, and its recording goes on."""
        return self.merge([self])

    def save(self, path: PathLike) -> None:
        """Writes the log so far as an .npz file."""
        self.transitions().save(path)

    def recording(self) -> Recording:
        """It is public so that a vector environment can ask its workers."""
        latest = [_joined([*self._rows[:-1], _ended(self._rows[-1])])] if self._rows else []
        return Recording(self.action_space, self._blocks + latest, self._keys)

    @staticmethod
    def merge(envs: Any) -> Transitions:
        """One log from a list of wrapped environments, or from an SB3 or Gymnasium vector of them.

        Call it before closing a vector that runs in other processes.
        """
        recordings = _recordings(envs)
        blocks = [block for each in recordings for block in each.blocks]
        if not blocks:
            raise InputError("nothing has been recorded yet; step the environment first")
        space = recordings[0].space
        kinds = {(Layout.of(block["obs"]), *block, *block.get("outcomes", ())) for block in blocks}
        if any(each.space != space for each in recordings) or len(kinds) > 1:
            raise InputError("cannot merge environments with different observations or actions; save each one alone")
        rows, keys = _joined(blocks), {key for each in recordings for key in each.info_keys}
        notes = [
            f"No step's info held {key!r}, so that outcome is 0 throughout. It held {listed(sorted(map(str, keys)))}."
            for key in rows.get("outcomes", ())
            if key not in keys
        ]
        arguments = action_arguments(space)
        notes += arguments.pop("notes", [])
        return Transitions(**rows, **arguments, notes=notes, checked=True)  # type: ignore[arg-type]


def collect(
    env_id: str, policy: Any, rows: int, seed: int = 0, rescue: Callable[[Transitions], None] | None = None
) -> Transitions:
    """`rows` steps of a Gymnasium environment under `policy`, of any supported kind. With None, actions are random.

    If an error or Ctrl-C stops it partway, `rescue` is first given the rows so far.
    """
    if rows < 1 or seed < 0:
        raise InputError(f"rows is {rows} and seed is {seed}; give at least 1 row, and a seed of 0 or more")
    actor = None if policy is None else named_policies([policy])[0]
    try:
        made = gymnasium.make(env_id)
    except (gymnasium.error.Error, ImportError) as error:
        raise InputError(f"cannot make the environment {env_id!r}: {error}") from None
    with closing(made):
        env = RecordTransitions(made)
        rng = np.random.default_rng([seed, 1])  # not `seed` itself, which would repeat the environment's draws
        env.action_space.seed(int(rng.integers(2**31)))
        obs, _ = env.reset(seed=seed)
        try:
            for _ in progress.steps(f"recording {env_id}", rows):
                action = _action(actor, env, obs, rng) if actor else env.action_space.sample()
                obs, _, terminated, truncated, _ = env.step(action)
                if terminated or truncated:
                    obs, _ = env.reset()
        except BaseException:
            if rescue and env.recording()[1]:
                rescue(env.transitions())
            raise
        return env.transitions()


def as_batch(space: spaces.Space, obs: Any) -> Observations:
    """A copy of one observation as a batch of one. Nested dicts and tuples become one dict, with keys like `a.0`."""
    arrays = _arrays(space, obs)
    return arrays.get("", arrays)


def _arrays(space: spaces.Space, obs: Any, name: str = "") -> dict[str, np.ndarray]:
    """With None for `obs`, this only checks that the space can be recorded."""
    if isinstance(space, _ARRAY_SPACES):
        return {} if obs is None else {name: np.array(obs, space.dtype).reshape(1, *space.shape or ())}
    if not isinstance(space, spaces.Dict | spaces.Tuple):
        raise InputError(f"cannot record observations in {space}; wrap the environment so that it gives arrays")
    arrays: dict[str, np.ndarray] = {}
    for key, part in space.items() if isinstance(space, spaces.Dict) else enumerate(space):
        arrays |= _arrays(part, None if obs is None else obs[key], f"{name}.{key}" if name else str(key))
    return arrays


def _action(policy: Policy, env: gymnasium.Env, obs: Any, rng: np.random.Generator) -> Any:
    space, batch = env.action_space, as_batch(env.observation_space, obs)
    if isinstance(space, spaces.Discrete):
        labels = Labels(tuple(range(space.start, space.start + space.n)), int(space.n))
        return labels.names[draw_actions(policy.probabilities(batch, int(space.n), rng, None, labels), rng)[0]]
    shape = space.shape or ()
    return policy.actions(batch, math.prod(shape), rng).reshape(shape).astype(space.dtype)


def _recordings(envs: Any) -> Sequence[Recording]:
    # Each asks first, since a failed call would kill a worker process.
    if is_a(envs, "VecEnv"):
        if envs.has_attr("recording"):
            return envs.env_method("recording")
    elif is_a(envs, "VectorEnv"):
        if hasattr(envs.unwrapped, "call") and all(envs.unwrapped.call("has_wrapper_attr", "recording")):
            return envs.unwrapped.call("recording")
    else:
        each = [envs] if isinstance(envs, gymnasium.Env) else list(envs)
        if all(env.has_wrapper_attr("recording") for env in each):
            return [env.get_wrapper_attr("recording")() for env in each]
    raise InputError("not every environment is being recorded; wrap each one in RecordTransitions")


def _has_autoreset(env: gymnasium.Env) -> bool:
    return isinstance(env, gymnasium.Wrapper) and (
        isinstance(env, gymnasium.wrappers.Autoreset) or _has_autoreset(env.env)
    )


def _ended(row: dict[str, Any]) -> dict[str, Any]:
    return row if row["terminated"][0] else row | {"truncated": [True]}


def _joined(blocks: list[dict[str, Any]]) -> dict[str, Observations]:
    return {
        name: apply(lambda *pieces: np.concatenate(pieces), *(block[name] for block in blocks)) for name in blocks[0]
    }
