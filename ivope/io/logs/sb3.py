"""Stable-Baselines3 replay buffers, live or pickled. Their arrays are [step, env, ...]."""

from pathlib import Path
from typing import Any

import numpy as np

from ivope.errors import InputError
from ivope.io import pickles
from ivope.io.logs.columns import read_mapping
from ivope.io.logs.limits import Budget
from ivope.io.logs.options import Options, spelled
from ivope.io.logs.steps import Steps, ends_at
from ivope.io.pickles import Standin, is_a
from ivope.ope.data.observations import Observations
from ivope.ope.data.runs import chained

BUFFERS = ("ReplayBuffer", "DictReplayBuffer", "NStepReplayBuffer", "HerReplayBuffer")
ON_POLICY = ("RolloutBuffer", "DictRolloutBuffer", "OnPolicyAlgorithm")


def read_pickle(path: Path, options: Options) -> Steps:
    Budget(options).check(path.stat().st_size)
    content = pickles.load(path)
    return read_mapping(content, options) if isinstance(content, dict) else read_buffer(content, options)


def read_buffer(buffer: Any, options: Options) -> Steps:
    """Reads a buffer, or the buffer of a live model."""
    of_model = is_a(buffer, "OffPolicyAlgorithm")
    buffer = buffer.replay_buffer if of_model else buffer
    if is_a(buffer, *ON_POLICY):
        raise InputError("PPO and A2C keep no replay buffer; record a log while training with ivope.RecordTransitions")
    if not is_a(buffer, *BUFFERS):
        raise InputError(f"it holds a {type(buffer).__name__}, not a replay buffer; save one with save_replay_buffer")
    options.refuse_columns("a replay buffer")
    if not buffer.full and not buffer.pos:
        raise InputError("the replay buffer has no rows; train for some steps before saving it")
    size, envs = buffer.rewards.shape
    oldest, length = (buffer.pos, size) if buffer.full else (0, buffer.pos)
    shares_obs = getattr(buffer, "optimize_memory_usage", False)
    if shares_obs:
        # The slot at `pos` holds only the newest row's next observation: read it as a last, unfinished row.
        oldest, length = (oldest + 1, size) if buffer.full else (0, length + 1)

    def flat(name: str, space: Any = None) -> Any:
        # A pickled buffer is ours to empty, so each array is freed as soon as it is copied.
        stored = vars(buffer).pop(name) if isinstance(buffer, Standin) else getattr(buffer, name)
        return _env_by_env(stored, oldest, length, space)

    steps = Steps(flat("observations", buffer.observation_space), flat("actions"), flat("rewards"))
    steps.done = flat("dones") != 0
    steps.cut = ends_at(length * np.arange(1, envs + 1), length * envs)
    if getattr(buffer, "handle_timeout_termination", False):
        steps.truncated = steps.done & (flat("timeouts") != 0)
    if shares_obs:
        steps.done &= ~steps.cut
        steps.final_obs = steps.cut.copy()
    else:
        steps.next_obs = flat("next_observations", buffer.observation_space)
        _cut_at_resets(steps, options)
    if buffer.full:
        steps.mid_episode = length * np.arange(envs)
        steps.notes.append("The buffer is full, so the oldest row of each environment was not taken as a start state.")
    steps.declare_actions(buffer.action_space)
    if is_a(buffer.action_space, "Box") and options.rescale is None:
        _restore_actions(steps, buffer.action_space, of_model)
    return steps


def _env_by_env(stored: Any, oldest: int, length: int, space: Any) -> Observations:
    """A copy [env x step, ...] of `length` steps of a ring, oldest first."""
    if isinstance(stored, dict):
        return {key: np.asarray(_env_by_env(part, oldest, length, space.spaces[key])) for key, part in stored.items()}
    pieces = stored[oldest : oldest + length], stored[: max(0, oldest + length - len(stored))]
    result = np.empty((stored.shape[1], length, *stored.shape[2:]), stored.dtype)
    np.concatenate(pieces, out=result.swapaxes(0, 1))
    return result.reshape(-1) if is_a(space, "Discrete") else result.reshape(-1, *stored.shape[2:])


def _cut_at_resets(steps: Steps, options: Options) -> None:
    """A further call of `learn` resets the environment and sets no flag. So does a time-out, in CleanRL's loop."""
    resumed = ~chained(steps.obs, steps.next_obs)[1:] & ~(steps.done | steps.cut)[:-1]
    if resumed.sum() > max(10, len(resumed) / 4):
        return  # not in time order at all, which `Transitions.start_doubt` reports
    steps.cut[:-1] |= resumed
    stops = np.flatnonzero(steps.last_rows())
    longest = stops[np.diff(stops, prepend=-1) == np.diff(stops, prepend=-1).max()]
    if steps.truncated is None and not options.explains_ends and np.r_[resumed, False][longest].sum() > 1:
        steps.truncated = np.r_[resumed, False]
        steps.notes.append("The longest episodes end with no flag, so those timed out and `dones` marks terminations.")
    elif resumed.any():
        steps.notes.append(
            f"Rows after which the environment was reset with no flag, as when training resumes: {resumed.sum():,}. "
            "They were marked truncated."
        )


def _restore_actions(steps: Steps, space: Any, of_model: bool) -> None:
    """SB3's algorithms store actions rescaled to [-1, 1]. A buffer filled by hand holds the environment's own."""
    low, high = space.low.reshape(-1), space.high.reshape(-1)
    if np.allclose(low, -1) and np.allclose(high, 1):
        return
    stored = steps.action.reshape(len(steps.action), -1)
    ends, bounds = np.array([stored.min(0), stored.max(0)]), np.array([low, high])
    if np.abs(ends).max() > 1.0001 or not np.isfinite(bounds).all():
        rescaled = False
    elif of_model:
        rescaled = True
    else:
        # Actions press against the ends of the range that they were clipped to, or drawn from.
        at_unit = np.abs(ends - [[-1], [1]]) < 0.1
        at_bound = np.abs(ends - bounds) < 0.05 * (high - low)
        outside = (ends[0] < low - 0.25 * (high - low)) | (ends[1] > high + 0.25 * (high - low))
        rescaled = bool((at_unit & ~at_bound).any() or outside.any())
        if rescaled == (at_bound & ~at_unit).any() and not outside.any():
            raise InputError(
                f"its actions run from {ends.min():.3g} to {ends.max():.3g}, which does not show whether they were "
                f"rescaled to [-1, 1]. If an SB3 algorithm filled it, give the bounds, {low} and {high}, as "
                f"{spelled('rescale')}; if it was filled by hand with the environment's own actions, give -1 and 1"
            )
    if rescaled:
        steps.action = low + 0.5 * (steps.action + 1.0) * (high - low)
    else:
        steps.notes.append("The actions are in the environment's own range, as when a buffer is filled by hand.")
