"""Joins episodes that are stored one by one."""

from collections.abc import Iterable
from typing import Any

import numpy as np

from ivope.errors import InputError
from ivope.io.logs.steps import Steps, ends_at
from ivope.ope.data.observations import parts, take


class _Growing:
    """An array that grows in place. Keeping the pieces to join at the end would hold the log twice."""

    def __init__(self, first: np.ndarray) -> None:
        self._bytes, self._dtype, self._shape = bytearray(), first.dtype, first.shape[1:]

    def append(self, piece: np.ndarray) -> None:
        if piece.shape[1:] != self._shape:
            raise InputError(f"its episodes differ in shape: {list(self._shape)} and {list(piece.shape[1:])}")
        if (wider := np.result_type(self._dtype, piece.dtype)) != self._dtype:
            self._bytes, self._dtype = bytearray(self.array().astype(wider).tobytes()), wider
        self._bytes += piece.astype(self._dtype, copy=False).tobytes()

    def array(self) -> np.ndarray:
        return np.frombuffer(self._bytes, self._dtype).reshape(-1, *self._shape)


def join(episodes: Iterable[dict[str, Any]], final_obs: bool) -> Steps:
    """Each episode has arrays under the names of `Steps`. With `final_obs`, its obs has one more row than the rest."""
    columns: dict[str, dict[str, _Growing]] = {}
    lengths = []
    for number, episode in enumerate(episodes):
        if not (rows := len(episode["reward"])):
            continue
        if isinstance(episode["action"], dict):
            raise InputError("its actions are a dict or a tuple; only discrete and vector actions are supported")
        if final_obs:
            episode["obs"], episode["next_obs"] = take(episode["obs"], np.s_[:-1]), take(episode["obs"], np.s_[1:])
        for name, value in episode.items():
            if name not in columns:
                columns[name] = {key: _Growing(part) for key, part in parts(value).items()}
            for key, column in columns[name].items():
                if len(part := parts(value)[key]) != rows:
                    raise InputError(f"episode {number} has {rows:,} rewards, but {name} covers {len(part):,} steps")
                column.append(part)
        lengths.append(rows)
    if not lengths:
        raise InputError("the log has no rows")
    arrays: dict[str, Any] = {}
    for name, growing in columns.items():
        by_key = {key: column.array() for key, column in growing.items()}
        arrays[name] = by_key.get("", by_key)
    return Steps(**arrays, cut=ends_at(np.cumsum(lengths), sum(lengths)))


def flat_keys(value: Any, prefix: str = "") -> Any:
    """A nested dict or tuple of arrays as one dict, with keys such as "arm/0". Anything else is returned as it is."""
    if not isinstance(value, dict | tuple):
        return {prefix: value} if prefix else value
    items = value.items() if isinstance(value, dict) else enumerate(value)
    return {path: leaf for key, item in items for path, leaf in flat_keys(item, f"{prefix}/{key}".lstrip("/")).items()}
