"""Finds a user's own code by `module:name`."""

import functools
import importlib
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from ivope.errors import InputError


def is_function_spec(source: Any) -> bool:
    """Whether `source` reads as `package.module:name`, and is not the name of a file."""
    if not isinstance(source, str) or source.endswith((".zip", ".onnx", ".pt2")) or os.path.exists(source):
        return False
    module, _, name = source.partition(":")
    return all(word.isidentifier() for word in (*module.split("."), *name.split(".")))


@contextmanager
def importing_from_current_folder() -> Iterator[None]:
    """An installed command, unlike `python`, does not have the current folder on its path."""
    folder = os.getcwd()
    sys.path.insert(0, folder)
    importlib.invalidate_caches()
    try:
        yield
    finally:
        sys.path.remove(folder)


def import_object(spec: str) -> Any:
    """The object that `module:name` names, looking in the current folder first."""
    module_name, _, name = spec.partition(":")
    module_name = module_name.removesuffix(".py")
    try:
        with importing_from_current_folder():
            module = importlib.import_module(module_name)
    except (Exception, SystemExit) as error:
        raise InputError(
            f"cannot import {module_name!r} for {spec}: {type(error).__name__}: {error}. "
            "The module must be installed, or in the current folder"
        ) from error
    try:
        return functools.reduce(getattr, name.split("."), module)
    except AttributeError:
        own = [key for key, value in vars(module).items() if callable(value) and not key.startswith("_")]
        raise InputError(
            f"{module_name} (from {getattr(module, '__file__', 'Python itself')}) has no {name!r}; "
            f"it offers {', '.join(own[:20]) or 'no callable'}"
        ) from None
