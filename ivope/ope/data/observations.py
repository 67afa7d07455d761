"""Batches of observations: one array [n, ...], or a dict of such arrays."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np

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
        matches = part == other
        if part.dtype == np.float64 and not matches.all():
            with np.errstate(over="ignore"):
                matches |= (part == other.astype(np.float32)) | (part.astype(np.float32) == other)
        equal &= matches.all(axis=tuple(range(1, matches.ndim)))
    return equal


def row_codes(*batches: Observations) -> np.ndarray:
    """A number for each row of the batches in turn, the same for equal rows."""
    flat = np.concatenate([Layout.of(batches[0]).flatten(batch) for batch in batches]) + 0.0  # -0.0 has other bytes
    return np.unique(np.ascontiguousarray(flat).view(f"V{flat[0].nbytes}").ravel(), return_inverse=True)[1]


@dataclass(frozen=True)
class Layout:
    """The keys, shapes and dtypes of one observation, which map it to a flat vector and back."""

    keys: tuple[str, ...] | None  # None for a plain array
    shapes: tuple[tuple[int, ...], ...]
    dtypes: tuple[np.dtype, ...]

    @classmethod
    def of(cls, obs: Observations) -> "Layout":
        arrays = parts(obs).values()
        keys = tuple(obs) if isinstance(obs, dict) else None
        return cls(keys, tuple(part.shape[1:] for part in arrays), tuple(part.dtype for part in arrays))

    @property
    def size(self) -> int:
        """The length of a flat observation."""
        return sum(math.prod(shape) for shape in self.shapes)

    @property
    def levels(self) -> np.ndarray:
        """For each flat column, how many category codes it holds. 0 is a number."""
        return np.zeros(self.size, int)

    @property
    def features(self) -> np.ndarray:
        """Which flat columns describe the state. The others only carry what a policy reads."""
        return np.ones(self.size, bool)

    def flatten(self, obs: Observations) -> np.ndarray:
        """A new array [n, size]: float32 if that holds every value of the dtypes, else float64."""
        columns = [
            parts(obs)[key].reshape(count(obs), math.prod(shape))
            for key, shape in zip(self.keys or ("",), self.shapes, strict=True)
        ]
        return np.concatenate(columns, axis=1, dtype=np.result_type(np.float32, *self.dtypes))

    def restore(self, flat: np.ndarray) -> Observations:
        """Undoes `flatten`. Integer and bool columns are rounded, and clipped to their dtype."""
        arrays, start = [], 0
        for shape, dtype in zip(self.shapes, self.dtypes, strict=True):
            stop = start + math.prod(shape)
            arrays.append(_cast(flat[:, start:stop], dtype).reshape(len(flat), *shape))
            start = stop
        return arrays[0] if self.keys is None else dict(zip(self.keys, arrays, strict=True))

    def describe(self) -> str:
        """Such as `float32 [4]`, or `{goal: int64 scalar, image: uint8 [8, 8]}`."""
        kinds = [f"{dtype} {list(shape) or 'scalar'}" for shape, dtype in zip(self.shapes, self.dtypes, strict=True)]
        if self.keys is None:
            return kinds[0]
        return "{" + ", ".join(f"{key}: {kind}" for key, kind in zip(self.keys, kinds, strict=True)) + "}"


def _cast(values: np.ndarray, dtype: np.dtype) -> np.ndarray:
    if dtype.kind == "b":
        return values > 0.5
    if dtype.kind == "f":
        return values.astype(dtype, order="C")
    limits = np.iinfo(dtype)
    # The largest 64-bit integers round up as floats, and would overflow the cast.
    top = limits.max if dtype.itemsize < 8 else np.nextafter(float(limits.max), 0)
    return np.rint(values, dtype=np.float64).clip(limits.min, top).astype(dtype, order="C")
