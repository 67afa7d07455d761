"""Sequences of dm-env timesteps. A timestep holds no action, so the actions come with them."""

from collections.abc import Iterable
from typing import Any

import numpy as np

from ivope.errors import InputError
from ivope.io.logs.episodes import flat_keys
from ivope.io.logs.options import Options
from ivope.io.logs.steps import Steps
from ivope.ope.data import fields
from ivope.ope.data.observations import take

_FIRST, _LAST = 0, 2  # the values of dm_env.StepType


def is_timestep(item: Any) -> bool:
    return hasattr(item, "step_type")


def read_timesteps(items: list[Any], options: Options) -> Steps:
    """Reads timesteps, (timestep, action) pairs or (action, timestep) pairs."""
    options.refuse_columns("a sequence of timesteps")
    timesteps, actions = _with_actions(items, options.actions)
    kinds = np.array([int(each.step_type) for each in timesteps])
    if kinds[0] != _FIRST or (kinds[1:][kinds[:-1] == _LAST] != _FIRST).any():
        raise InputError("each episode must begin with the timestep that reset() returned; record those too")
    arrivals = np.flatnonzero(kinds != _FIRST)
    discount = fields.column("discount", [timesteps[index].discount for index in arrivals])
    last = kinds[arrivals] == _LAST
    if (odd := (discount != 1) & ~(last & (discount == 0))).any():
        raise InputError(
            f"timestep {arrivals[odd.argmax()]} has discount {discount[odd.argmax()]}; only 1, or 0 on an episode's "
            "last step, can be read, since the discount is set by gamma"
        )
    obs = fields.observations("observation", [_observed(each.observation) for each in timesteps])
    return Steps(
        obs=take(obs, arrivals - 1),
        action=actions,
        reward=[timesteps[index].reward for index in arrivals],
        next_obs=take(obs, arrivals),
        terminated=discount == 0,
        done=last,
        cut=np.r_[np.diff(arrivals) > 1, False],
        used={"actions"} if is_timestep(items[0]) else set(),
    )


def _observed(observation: Any) -> Any:
    return flat_keys(observation) if isinstance(observation, dict) else observation


def _with_actions(items: list[Any], given: Iterable[Any] | None) -> tuple[list[Any], list[Any]]:
    """The timesteps, and the action that led to each one that is not an episode's first."""
    if is_timestep(items[0]):
        timesteps, leads_in = items, None
        if given is not None:
            actions = list(given)
        elif hasattr(items[0], "action"):
            actions, leads_in = [each.action for each in items], True
        else:
            raise InputError("timesteps hold no actions; pass actions=, or a sequence of (timestep, action) pairs")
    else:
        leads_in = not is_timestep(items[0][0])
        timesteps, actions = [pair[leads_in] for pair in items], [pair[not leads_in] for pair in items]
    arrivals = [index for index, each in enumerate(timesteps) if each.step_type != _FIRST]
    if len(actions) == len(arrivals):
        return timesteps, actions
    if len(actions) == len(timesteps) and any(action is None for action in actions):
        leads_in = actions[0] is None  # the gaps show which way the actions are aligned
    if len(actions) != len(timesteps) or leads_in is None:
        raise InputError(
            f"actions= has {len(actions):,} entries; give one for each of the {len(arrivals):,} steps taken"
        )
    return timesteps, [actions[index if leads_in else index - 1] for index in arrivals]
