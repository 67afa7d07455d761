"""A user's own estimator, policy or environment: known by its code and data, and able to reach a worker."""

import contextlib
import dis
import hashlib
import importlib.util
import sys
import sysconfig
from collections.abc import Iterable, Iterator
from pathlib import Path
from types import CodeType, FunctionType, ModuleType
from typing import Any

import numpy as np

from ivope.shipping import Parcel

_INSTALLED = tuple({sysconfig.get_path("stdlib"), str(Path(__file__).parents[1]) + "/", "<frozen"})
# What Python itself adds to a class. Some of it appears only once the class has been used.
_BOOKKEEPING = {
    "__dict__",
    "__weakref__",
    "__slotnames__",
    "__firstlineno__",
    "__annotations__",
    "__doc__",
    "_abc_impl",
}


class Own:
    """Equal to another, and named in a cache key, by the digest of its content."""

    def __init__(self, content: Any) -> None:
        self.digest, self._content = digest(content), content

    def __repr__(self) -> str:
        return f"Own({self.digest})"

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Own) and self.digest == other.digest

    def __hash__(self) -> int:
        return hash(self.digest)

    def __getstate__(self) -> dict[str, Any]:
        packed = isinstance(self._content, Parcel)
        parcel = self._content if packed else Parcel(self._content, "your estimator, policy or environment")
        return {"digest": self.digest, "_content": parcel}

    def open(self) -> Any:
        return self._content.open() if isinstance(self._content, Parcel) else self._content


def digest(content: Any) -> str:
    """Changes with the object's data and code, and with the user's code and data that those refer to.

    An installed package's code counts by its name and version. Files that the code reads are not seen.
    """
    total, waiting = hashlib.sha256(), [content]
    seen: dict[int, tuple[int, Any]] = {}  # holds each object, so that its id is not reused
    while waiting:
        item = waiting.pop()
        if item is None or type(item) in (str, int, float, bool, complex):
            total.update(ascii(item).encode() + b";")
        elif type(item) is bytes:
            total.update(hashlib.sha256(item).digest())
        elif type(item) is tuple:  # whether two equal tuples are one object is an accident
            waiting += [*item, len(item), "tuple"]
        elif id(item) in seen:
            waiting += [seen[id(item)][0], "again"]
        else:
            seen[id(item)] = len(seen), item
            waiting += [tuple(_parts(item)), type(item).__name__]
    return total.hexdigest()[:16]


def _parts(item: Any) -> Iterable[Any]:
    """What an object is made of."""
    if type(item) is list:
        return item
    if isinstance(item, dict | type(int.__dict__)):
        return *item.items(), getattr(item, "__dict__", None)
    if type(item) in (set, frozenset):
        return sorted(each if isinstance(each, str) else digest(each) for each in item)
    if isinstance(item, np.ndarray):
        return str(item.dtype), item.shape, item.tolist() if item.dtype.hasobject else item.tobytes()
    if "torch" in sys.modules and isinstance(item, sys.modules["torch"].Tensor):
        return [item.detach().cpu().to_dense().double().numpy()]
    if isinstance(item, CodeType):
        return item.co_code, item.co_consts, item.co_names, item.co_varnames
    if isinstance(item, FunctionType):
        return _function_parts(item)
    if isinstance(item, ModuleType):
        return _release(item.__name__) if _is_installed(item) else [Path(str(item.__file__)).read_bytes()]
    if isinstance(item, type):
        if item.__module__ != "__main__" and _is_installed(sys.modules.get(item.__module__)):
            return item.__qualname__, *_release(item.__module__)
        return *item.__bases__, *(pair for pair in vars(item).items() if pair[0] not in _BOOKKEEPING)
    if isinstance(item, property):
        return item.fget, item.fset
    if hasattr(type(item), "__get__") and hasattr(item, "__wrapped__"):  # a static method, or a cached function
        return [item.__wrapped__]
    if hasattr(item, "__func__"):
        return item.__func__, getattr(item, "__self__", None)
    try:
        pieces = item.__reduce_ex__(4)
        return [list(piece) if isinstance(piece, Iterator) else piece for piece in pieces]
    except Exception:  # a lock, a file or a session
        return type(item), getattr(item, "__dict__", None)


def _function_parts(function: FunctionType) -> Iterator[Any]:
    yield function.__defaults__, function.__kwdefaults__
    for cell in function.__closure__ or ():
        with contextlib.suppress(ValueError):  # not yet assigned
            yield cell.cell_contents
    if _is_installed_file(function.__code__.co_filename):
        yield function.__qualname__, *_release(function.__module__ or "")
        return
    yield function.__code__, function.__dict__
    codes = [function.__code__]
    for code in codes:
        codes += [constant for constant in code.co_consts if isinstance(constant, CodeType)]
    steps = [step for code in codes for step in dis.get_instructions(code)]
    for name in dict.fromkeys(step.argval for step in steps if step.opname in ("LOAD_GLOBAL", "LOAD_NAME")):
        yield (value := function.__globals__.get(name))
        if isinstance(value, ModuleType) and not _is_installed(value):
            yield [vars(value).get(attribute) for code in codes for attribute in code.co_names]
    for name in dict.fromkeys(step.argval for step in steps if step.opname == "IMPORT_NAME"):
        with contextlib.suppress(ImportError, ValueError, OSError, AttributeError):
            origin = str(importlib.util.find_spec(name).origin)  # type: ignore[union-attr]
            yield name if _is_installed_file(origin) else Path(origin).read_bytes()


def _is_installed(module: ModuleType | None) -> bool:
    """A module with no file is built in. One that is not loaded is a user's script."""
    return module is not None and _is_installed_file(getattr(module, "__file__", None) or "<frozen")


def _is_installed_file(path: str) -> bool:
    return path.startswith(_INSTALLED) or bool({"site-packages", "dist-packages"} & set(Path(path).parts))


def _release(module: str) -> tuple[str, str]:
    return module, str(vars(sys.modules.get(module.partition(".")[0], sys)).get("__version__"))
