"""Checks that turn a caller's values into the arrays of a log. An error names the field and the first bad row."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from ivope.errors import InputError
from ivope.ope.data.observations import Layout, Observations, apply, chunks, parts


def first_bad_row(array: np.ndarray, is_bad: Callable[[np.ndarray], np.ndarray]) -> int | None:
    """The first row with an element for which `is_bad` holds. Works in chunks, to bound memory."""
    for rows in chunks(array):
        bad = is_bad(array[rows])
        if bad.any():
            return rows.start + int(np.argwhere(bad)[0, 0])
    return None


def as_array(name: str, value: Any) -> np.ndarray:
    """`value` as an array [n, ...] of bools, integers or floats, which may still hold NaN."""
    if value is None:
        raise InputError(f"{name} is missing; give an array with one entry a row")
    if isinstance(value, np.ma.MaskedArray):
        value = np.ma.filled(value.astype(float), np.nan) if np.ma.is_masked(value) else value.data
    if hasattr(value, "detach"):
        value = value.detach().cpu()
    try:
        array = np.asarray(value)
        if array.dtype == object:
            array = np.array(array.tolist())
        if array.dtype == object:
            array = array.astype(float)  # None becomes NaN, and is then reported by row
    except (TypeError, ValueError) as error:
        raise InputError(f"{name} must be an array of numbers whose rows all have one shape: {error}") from None
    if array.dtype.kind not in "biuf":
        raise InputError(f"{name} must hold real numbers, not {array.dtype.name} values; encode them as numbers")
    if array.ndim == 0:
        raise InputError(f"{name} is a single value; give an array with one entry a row")
    if len(array) and not array.size:
        raise InputError(f"{name} has shape {array.shape}, so its rows are empty")
    native = np.float64 if array.dtype.itemsize > 8 else array.dtype.newbyteorder("=")
    return array.astype(native, copy=False)


def numbers(name: str, value: Any) -> np.ndarray:
    """`value` as an array [n, ...] of finite numbers."""
    array = as_array(name, value)
    if array.dtype.kind == "f" and (row := first_bad_row(array, lambda part: ~np.isfinite(part))) is not None:
        raise InputError(f"{name} holds NaN or infinity, first at row {row} (counting from 0); fix or drop such rows")
    return array


def column(name: str, value: Any) -> np.ndarray:
    """One finite number a row, [n]."""
    array = numbers(name, value)
    if array.size != len(array):
        raise InputError(f"{name} must hold one number a row, but has shape {array.shape}")
    return array.reshape(len(array))


def floats(array: np.ndarray) -> np.ndarray:
    return array if array.dtype in (np.float32, np.float64) else array.astype(np.float64)


def flags(name: str, value: Any) -> np.ndarray:
    """One bool a row, from bools or from 0 and 1 in any dtype."""
    array = column(name, value)
    if array.dtype != bool and (row := first_bad_row(array, lambda part: (part != 0) & (part != 1))) is not None:
        raise InputError(f"{name} must be true or false (1 or 0), but row {row} holds {array[row]}")
    return array.astype(bool, copy=False)


def masks(name: str, value: Any) -> np.ndarray:
    """bool [n, actions]."""
    array = numbers(name, value)
    if array.ndim != 2 or first_bad_row(array, lambda part: (part != 0) & (part != 1)) is not None:
        raise InputError(f"{name} must hold true or false (1 or 0) for each row and action, but has {array[:1]}")
    return array.astype(bool, copy=False)


def weights(value: Any) -> np.ndarray:
    array = floats(column("weight", value))
    if (row := first_bad_row(array, lambda part: part < 0)) is not None:
        raise InputError(f"weight must not be negative, but row {row} holds {array[row]}")
    if len(array) and not array.any():
        raise InputError("weight is zero on every row; give some row a positive weight")
    return array


def propensities(value: Any, discrete: bool) -> np.ndarray:
    """The logging policy's chance of each row's action, or its density for continuous actions."""
    array, most = floats(column("propensity", value)), 1 + 1e-6 if discrete else np.inf
    if (row := first_bad_row(array, lambda part: (part <= 0) | (part > most))) is not None:
        rule = "chance of the logged action, above 0 and at most 1" if discrete else "density of the action, above 0"
        hint = "; if these are log-probabilities, apply exp" if array.max() <= 0 else ""
        raise InputError(f"propensity must be the logging policy's {rule}, but row {row} holds {array[row]}{hint}")
    return array


def outcomes(value: Any) -> dict[str, np.ndarray]:
    """Named columns of numbers."""
    if not (isinstance(value, Mapping) and all(isinstance(name, str) and name for name in value)):
        raise InputError("outcomes must be a dict from each outcome's name to its values, such as {'crash': crashed}")
    return {name: floats(column(f"outcomes[{name!r}]", values)) for name, values in value.items()}


def labels(name: str, value: Any) -> np.ndarray:
    """One id a row, as numbers or text."""
    array = np.asarray(value)
    if array.dtype.kind in "biuf" or array.ndim == 0:
        return column(name, value)
    if array.size != len(array):
        raise InputError(f"{name} must hold one id a row, but has shape {array.shape}")
    import pandas as pd

    array = array.reshape(len(array))
    if (missing := pd.isna(array)).any():
        raise InputError(f"{name} is missing at row {missing.argmax()} (counting from 0); give every row an id")
    return array.astype(object).astype(str) if array.dtype.kind in "OT" else array


def observations(name: str, value: Any, check: Callable[[str, Any], np.ndarray] = numbers) -> Observations:
    """An array, or a dict of arrays. A sequence of dicts, one a row, is read as a dict of arrays."""
    if (isinstance(value, list | tuple) or (isinstance(value, np.ndarray) and value.ndim == 1)) and len(value):
        value = _by_key(name, value) if isinstance(value[0], Mapping) else value
    if not isinstance(value, Mapping):
        return check(name, value)
    if not value or not all(isinstance(key, str) for key in value):
        raise InputError(f"{name} is a dict, so it needs at least one key, and its keys must be text")
    return {key: check(f"{name}[{key!r}]", part) for key, part in value.items()}


def _by_key(name: str, rows: Any) -> dict[str, list]:
    for index, row in enumerate(rows):
        if not isinstance(row, Mapping) or row.keys() != rows[0].keys():
            raise InputError(f"{name} must have the keys {list(rows[0])} on every row, but row {index} differs")
    return {key: [row[key] for row in rows] for key in rows[0]}


def check_same_shapes(name: str, other: Observations, obs: Observations) -> None:
    def shapes(batch: Observations) -> dict[str, tuple[int, ...]]:
        return {key: part.shape[1:] for key, part in parts(batch).items()}

    if shapes(other) != shapes(obs):
        raise InputError(
            f"each {name} is {Layout.of(other).describe()}, but each obs is {Layout.of(obs).describe()}; "
            "they must have the same keys and shapes"
        )


def start_states(value: Any, obs: Observations) -> Observations:
    """`initial_obs` in the shapes and dtypes of `obs`. A single observation is a batch of one."""

    def batch(like: np.ndarray, part: np.ndarray) -> np.ndarray:
        if like.ndim > 1 and part.shape == like.shape[1:]:
            return part[None]
        one_number_each = like.size == len(like) and part.size == len(part)
        return part.reshape(len(part), *like.shape[1:]) if one_number_each else part

    def cast(like: np.ndarray, part: np.ndarray) -> np.ndarray:
        with np.errstate(invalid="ignore", over="ignore"):
            result = part.astype(like.dtype, copy=False)
        if not (np.isfinite(result).all() if like.dtype.kind == "f" else np.array_equal(result, part)):
            raise InputError(f"initial_obs holds values that the dtype of obs, {like.dtype}, cannot")
        return result

    starts = observations("initial_obs", value, lambda name, part: numbers(name, [part] if np.isscalar(part) else part))
    if parts(starts).keys() == parts(obs).keys():
        starts = apply(batch, obs, starts)
    check_same_shapes("initial_obs", starts, obs)
    lengths = {len(part) for part in parts(starts).values()}
    if len(lengths) > 1 or lengths == {0}:
        raise InputError("initial_obs must hold at least one start state, and as many under each key")
    return apply(cast, obs, starts)
