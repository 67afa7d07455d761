"""Policies named as `module:function`, which the user asks us to import."""

import functools
import importlib
import os
import sys
from typing import Any

from ivope.errors import InputError


def is_function_spec(source: Any) -> bool:
    """Whether `source` reads as `package.module:name`, and is not the name of a file."""
    if not isinstance(source, str) or source.endswith((".zip", ".onnx", ".pt", ".pth")) or os.path.exists(source):
        return False
    module, _, name = source.partition(":")
    return all(word.isidentifier() for word in (*module.split("."), *name.split(".")))


def import_object(spec: str) -> Any:
    """The object that `module:name` names, looking in the current folder first."""
    module_name, _, name = spec.partition(":")
    module_name = module_name.removesuffix(".py")
    folder = os.getcwd()
    sys.path.insert(0, folder)
    importlib.invalidate_caches()
    try:
        module = importlib.import_module(module_name)
    except Exception as error:
        raise InputError(
            f"cannot import {module_name!r} for the policy {spec}: {type(error).__name__}: {error}. "
            "The module must be installed, or in the current folder"
        ) from error
    finally:
        sys.path.remove(folder)
    try:
        return functools.reduce(getattr, name.split("."), module)
    except AttributeError:
        own = [key for key, value in vars(module).items() if callable(value) and not key.startswith("_")]
        raise InputError(f"{module_name} has no {name!r}; it offers {', '.join(own) or 'no callable'}") from None
