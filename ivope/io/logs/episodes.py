"""Joins episodes that are stored one by one."""

from collections.abc import Iterable
from typing import Any

import numpy as np

from ivope.errors import InputError
from ivope.io.logs.steps import Steps, ends_at
from ivope.ope.observations import apply, parts


def join(episodes: Iterable[dict[str, Any]], final_obs: bool) -> Steps:
    """Each episode has arrays under the names of `Steps`. With `final_obs`, its obs has one more row than the rest."""
    pieces: dict[str, list] = {}
    for number, episode in enumerate(episodes):
        rows = len(episode["reward"])
        if isinstance(episode["action"], dict):
            raise InputError("its actions are a dict or a tuple; only discrete and vector actions are supported")
        for name, value in episode.items() if rows else ():
            expected = rows + (final_obs and name == "obs")
            for length in {len(part) for part in parts(value).values()} - {expected}:
                raise InputError(
                    f"episode {number} has {rows:,} rewards, so {name} needs {expected:,} rows, not {length:,}"
                )
            pieces.setdefault(name, []).append(value)
    if not pieces:
        raise InputError("the log has no rows")
    stops = np.cumsum([len(reward) for reward in pieces["reward"]])
    steps = Steps(**{name: apply(lambda *arrays: np.concatenate(arrays), *pieces.pop(name)) for name in list(pieces)})
    steps.cut = ends_at(stops, stops[-1])
    if final_obs:
        steps.split_observations(steps.cut)
    return steps


def flat_keys(value: Any, prefix: str = "") -> Any:
    """A nested dict or tuple of arrays as one dict, with keys such as "arm/0". Anything else is returned as it is."""
    if not isinstance(value, dict | tuple):
        return {prefix: value} if prefix else value
    items = value.items() if isinstance(value, dict) else enumerate(value)
    return {path: leaf for key, item in items for path, leaf in flat_keys(item, f"{prefix}/{key}".lstrip("/")).items()}
