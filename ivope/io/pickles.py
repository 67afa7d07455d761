"""Reads the pickles that Stable-Baselines3 writes, without running anything that they name.

A replay buffer, a `VecNormalize` or a Gymnasium or gym space comes back as a `Standin`, which has the object's
attributes and none of its code. Arrays are rebuilt here too, since NumPy's own constructors trust their arguments.
"""

import io
import pickle
import re
from collections import OrderedDict
from collections.abc import Callable
from typing import IO, Any

import numpy as np

from ivope.errors import InputError
from ivope.files import PathLike


class Standin:
    """The attributes of a pickled object. `kind` is the name of its class, such as "Box" or "VecNormalize"."""

    kind = ""

    def __init__(self, *args: Any) -> None:
        pass

    def __setstate__(self, state: Any) -> None:
        if isinstance(state, dict):
            vars(self).update({key: _plain(value) for key, value in state.items()})
            if "_shape" in state:  # newer spaces expose it through a property
                self.shape = state["_shape"]

    def __getattr__(self, name: str) -> Any:
        raise AttributeError(f"the saved {self.kind} has no {name!r}")

    def __repr__(self) -> str:
        return f"<saved {self.kind}>"


def is_a(value: Any, *kinds: str) -> bool:
    """Whether `value`, live or a stand-in, is of a class with one of these names."""
    return any(base.__name__ in kinds for base in type(value).__mro__)


def load(path: PathLike) -> Any:
    """The object in a pickle file. Raises `InputError` if it is damaged or names anything outside the allow-list."""
    try:
        with open(path, "rb") as file:
            return _read(file, str(path))
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from None


def loads(data: bytes, name: str) -> Any:
    """As `load`, for bytes that errors call `name`."""
    return _read(io.BytesIO(data), name)


def _read(file: IO[bytes], name: str) -> Any:
    try:
        return _plain(_Unpickler(file).load())
    except InputError as error:
        raise InputError(f"cannot read {name}: {error}") from None
    except MemoryError:
        raise InputError(f"cannot read {name}: memory ran out, or the file is damaged") from None
    except Exception as error:  # a damaged pickle can raise nearly anything
        raise InputError(f"cannot read {name}: it is cut off, damaged or not a pickle ({error!r:.200})") from None


class _Dtype:
    """A dtype of plain numbers. `real` is None for any other, and such arrays are left empty."""

    def __init__(self, code: str, *options: Any) -> None:
        self.real = np.dtype(code) if re.fullmatch(r"[biuf]\d+", code) else None

    def __setstate__(self, state: tuple) -> None:
        if self.real is not None and state[1] in ("<", ">"):
            self.real = self.real.newbyteorder(state[1])


class _Array(np.ndarray):
    def __setstate__(self, state: Any) -> None:
        _, shape, dtype, fortran, data = state
        if dtype.real is not None:
            super().__setstate__((1, shape, np.dtype(dtype.real.str), fortran, data))


def _from_buffer(data: Any, dtype: _Dtype, shape: tuple, order: Any, axes: Any = None) -> np.ndarray:
    if dtype.real is None:
        return _Array(0)
    flat = np.frombuffer(data, dtype.real).view(_Array)
    return flat.reshape(shape, order=order) if axes is None else flat.reshape(shape).transpose(axes)


def _scalar(dtype: _Dtype, data: bytes) -> Any:
    return None if dtype.real is None else np.frombuffer(data, dtype.real)[0]


def _plain(value: Any, depth: int = 2) -> Any:
    """Swaps this module's arrays and dtypes for NumPy's own."""
    if isinstance(value, _Array):
        return np.asarray(value)
    if isinstance(value, _Dtype):
        return value.real
    if isinstance(value, dict) and depth:
        return {key: _plain(item, depth - 1) for key, item in value.items()}
    return value


_REBUILT: dict[str, Callable[..., Any]] = {
    "numpy.dtype": _Dtype,
    "numpy.core.multiarray._reconstruct": lambda *args: _Array(0),
    "numpy.core.multiarray.scalar": _scalar,
    "numpy.core.numeric._frombuffer": _from_buffer,
    "collections.OrderedDict": lambda items=(): OrderedDict(items),
    "_codecs.encode": lambda text, encoding: text.encode("latin1"),  # how protocol 2 spells bytes
}

_INERT = re.compile(
    r"""stable_baselines3\.common\.buffers\.(Dict|NStep)?(Replay|Rollout)Buffer
      | stable_baselines3\.her\.(her_replay_buffer\.HerReplayBuffer|goal_selection_strategy\.GoalSelectionStrategy)
      | stable_baselines3\.common\.(vec_env\.vec_normalize\.VecNormalize|running_mean_std\.RunningMeanStd)
      | gym(nasium)?\.spaces\.\w+\.(Box|Discrete|MultiDiscrete|MultiBinary|Dict|Tuple)
      | gym\.utils\.seeding\.RandomNumberGenerator(\._generator_ctor)?
      | numpy\.random\._pickle\.__(randomstate|generator|bit_generator)_ctor
      | numpy\.random\.(_pcg64\.PCG64|_mt19937\.MT19937|bit_generator\.(SeedSequence|__pyx_unpickle_SeedSequence))
      | numpy\.(ndarray|float(16|32|64)|u?int(8|16|32|64))
      | torch\.device""",
    re.VERBOSE,
)


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        # Each answer is a new object, so that a pickle which sets attributes on it alters nothing shared.
        full_name = f"{module}.{name}".replace("numpy._core.", "numpy.core.")
        if full_name in _REBUILT:
            return lambda *args: _REBUILT[full_name](*args)
        if _INERT.fullmatch(full_name):
            return type(name, (Standin,), {"kind": name})
        raise InputError(
            f"the pickle names {full_name!r:.200}, which is outside the allow-list, so nothing was run; "
            "if you trust the file, open it in Python yourself and pass the object"
        )
