"""Batches of observations: one array [n, ...], or a dict of such arrays."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np

from ivope.errors import InputError
from ivope.numerics.hashing import fingerprints
from ivope.ope.data.schema import Schema, cast, is_frame

Observations: TypeAlias = np.ndarray | dict[str, np.ndarray]

_CHUNK_ELEMENTS = 1 << 20


def parts(obs: Observations) -> dict[str, np.ndarray]:
    """The arrays of a batch by key. A plain array has the key ""."""
    return obs if isinstance(obs, dict) else {"": obs}


def apply(function: Callable[..., np.ndarray], obs: Observations, *others: Observations) -> Observations:
    """Calls `function` on each array of `obs`, along with the matching arrays of `others`."""
    if isinstance(obs, dict):
        return {key: function(part, *(parts(other)[key] for other in others)) for key, part in obs.items()}
    return function(obs, *others)


def take(obs: Observations, rows: Any) -> Observations:
    """The observations at `rows`: indices, a mask or a slice."""
    return apply(lambda part: part[rows], obs)


def count(obs: Observations) -> int:
    """The number of observations in a batch."""
    return len(next(iter(parts(obs).values())))


def chunks(obs: Observations, rows: int | None = None) -> Iterator[slice]:
    """Slices that cover `rows` rows (by default the batch), each small enough to copy freely."""
    rows = count(obs) if rows is None else rows
    step = max(1, _CHUNK_ELEMENTS // max(1, Layout.of(obs).size))
    return (slice(start, min(start + step, rows)) for start in range(0, rows, step))


def same(left: Observations, right: Observations) -> np.ndarray:
    """Which rows [n] of two batches are equal, up to the rounding of a float32 copy."""
    equal = np.ones(count(left), dtype=bool)
    for key, part in parts(left).items():
        other = parts(right)[key]
        unequal = np.flatnonzero(part != other)  # usually few, and quicker than a reduction over short rows
        if part.dtype == np.float64:
            mine, theirs = part.take(unequal), other.take(unequal)
            with np.errstate(over="ignore"):
                unequal = unequal[(mine != theirs.astype(np.float32)) & (mine.astype(np.float32) != theirs)]
        equal[unequal // math.prod(part.shape[1:])] = False
    return equal


def row_hashes(*batches: Observations) -> np.ndarray:
    """uint64 [n]: a hash of what the batches hold in each row."""
    hashes = np.zeros(count(batches[0]), np.uint64)
    for part in (part for batch in batches for part in parts(batch).values()):
        hashes = hashes * np.uint64(0x9E3779B97F4A7C15) + fingerprints(
            part.reshape(len(part), math.prod(part.shape[1:]))
        )
    return hashes


@dataclass(frozen=True)
class Layout:
    """Maps an observation to a flat vector and back.

    The vector is the observation's own numbers, then a 0 or 1 for each action if only some are allowed, then the step
    if the state needs a clock, then the kept columns. A policy is shown only the first of these.

    Attributes:
        keys, shapes, dtypes: those of the observation's arrays. `keys` is None for a plain array.
        schema: the columns, if the observation is a row of a table.
        masked: the number of actions, if the log says which are allowed; else 0.
    """

    keys: tuple[str, ...] | None
    shapes: tuple[tuple[int, ...], ...]
    dtypes: tuple[np.dtype, ...]
    schema: Schema | None = None
    masked: int = 0
    clock: bool = False
    kept: Schema | None = None

    @classmethod
    def of(cls, obs: Observations) -> "Layout":
        arrays = parts(obs).values()
        keys = tuple(obs) if isinstance(obs, dict) else None
        return cls(keys, tuple(part.shape[1:] for part in arrays), tuple(part.dtype for part in arrays))

    @property
    def observed(self) -> int:
        """How many flat columns hold the observation itself."""
        return sum(math.prod(shape) for shape in self.shapes)

    @property
    def state_size(self) -> int:
        """How many flat columns describe the state. They come first."""
        return self.observed + self.masked + self.clock

    @property
    def size(self) -> int:
        """The length of a flat observation."""
        return self.state_size + (len(self.kept.levels) if self.kept else 0)

    @property
    def levels(self) -> np.ndarray:
        """For each flat column, how many category codes it holds. 0 is a number."""
        own = self.schema.levels if self.schema else np.zeros(self.observed, int)
        return np.r_[own, np.zeros(self.masked + self.clock, int), self.kept.levels if self.kept else own[:0]]

    @property
    def features(self) -> np.ndarray:
        """Which flat columns describe the state. The others only carry what a policy reads."""
        return np.arange(self.size) < self.state_size

    @property
    def hands_frames(self) -> bool:
        """Whether a policy gets a pandas frame, as it does where an array could not hold the table."""
        return self.schema is not None and not self.schema.numeric

    def flatten(self, obs: Observations, allowed: Any = 1, step: Any = 0, kept: np.ndarray | None = None) -> np.ndarray:
        """A new array [n, size]: float32 if that holds every value of the dtypes, else float64."""
        rows = count(obs)
        columns = [
            parts(obs)[key].reshape(rows, math.prod(shape))
            for key, shape in zip(self.keys or ("",), self.shapes, strict=True)
        ]
        columns += [np.broadcast_to(allowed, (rows, self.masked))] if self.masked else []
        columns += [np.broadcast_to(step, rows)[:, None]] if self.clock else []
        dtypes = list(self.dtypes)
        if self.kept:
            columns.append(np.zeros((rows, len(self.kept.levels)), np.float32) if kept is None else kept)
            dtypes.append(columns[-1].dtype)
        return np.concatenate(columns, axis=1, dtype=np.result_type(np.float32, *dtypes))

    def encode(self, obs: Any) -> np.ndarray:
        """A caller's batch, as arrays or a frame, made flat: at step 0, with every action allowed."""
        if self.schema and is_frame(obs) and (self.hands_frames or set(self.schema.names) <= set(obs.columns)):
            return self.flatten(self.schema.encode(obs))
        batch = {key: np.asarray(part) for key, part in obs.items()} if isinstance(obs, Mapping) else np.asarray(obs)
        if not all(
            part.ndim and part.dtype.kind in "biuf" and np.isfinite(part).all() for part in parts(batch).values()
        ):
            raise InputError(f"the observations must be a batch of {self.describe()}, with no NaN or infinity")
        given = Layout.of(batch)
        if set(given.keys or ()) != set(self.keys or ()) or given.size != self.observed:
            raise InputError(f"the observations must be a batch of {self.describe()}, and got {given.describe()}")
        return self.flatten(batch)

    def restore(self, flat: np.ndarray) -> Observations:
        """A copy of the observations in `flat`, as the log holds them. Integer and bool columns are rounded."""
        arrays, start = [], 0
        for shape, dtype in zip(self.shapes, self.dtypes, strict=True):
            stop = start + math.prod(shape)
            arrays.append(cast(flat[:, start:stop], dtype).reshape(len(flat), *shape))
            start = stop
        return arrays[0] if self.keys is None else dict(zip(self.keys, arrays, strict=True))

    def shown(self, flat: np.ndarray) -> Any:
        """What a policy is handed."""
        return self.frame(flat) if self.hands_frames else self.restore(flat)

    def frame(self, flat: np.ndarray, names: Sequence[str] | None = None) -> Any:
        """A pandas frame of the observation's columns, or of `names`, which may include kept ones."""
        import pandas as pd

        columns = self.schema.restore(flat, names) if self.schema else {}
        if names is not None:
            columns |= self.kept.restore(flat[:, self.state_size :], set(names) - set(columns)) if self.kept else {}
            columns = {name: columns[name] for name in names}
        return pd.DataFrame(columns, copy=False)

    def allowed(self, flat: np.ndarray) -> np.ndarray | None:
        """bool [n, actions], if the log says which are allowed. An invented state that allows none allows all."""
        if not self.masked:
            return None
        allowed = flat[:, self.observed : self.observed + self.masked] > 0.5
        return allowed | ~allowed.any(axis=1, keepdims=True)

    def describe(self) -> str:
        """Such as `float32 [4]`, `{goal: int64 scalar, image: uint8 [8, 8]}` or `a table of age, city (9 labels)`."""
        if self.schema and self.hands_frames:
            return f"a table of {self.schema.describe()}"
        kinds = [f"{dtype} {list(shape) or 'scalar'}" for shape, dtype in zip(self.shapes, self.dtypes, strict=True)]
        if self.keys is None:
            return kinds[0]
        return "{" + ", ".join(f"{key}: {kind}" for key, kind in zip(self.keys, kinds, strict=True)) + "}"
