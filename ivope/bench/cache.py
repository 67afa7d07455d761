"""Files that are slow to make, and so are made once."""

import ast
import hashlib
import inspect
from collections.abc import Callable
from pathlib import Path
from types import ModuleType

from filelock import FileLock

from ivope.files import cache_folder, check_writable

REVISION = 1  # raise when a change to the code alters what a recipe yields
SIMULATORS = ("bench/tasks/*.py", "bench/agents/*.py")


def fingerprint(*ingredients: object) -> str:
    """A short name that changes with the text of any ingredient."""
    return hashlib.sha256(repr((REVISION, *ingredients)).encode()).hexdigest()[:16]


def code_digest(*modules: ModuleType) -> str:
    """Changes with the modules' code, but not with its layout or comments."""
    return fingerprint(*(ast.dump(ast.parse(inspect.getsource(module))) for module in modules))


def cached(name: str, make: Callable[[Path], object]) -> Path:
    """The cache's file `name`, which `make(path)` writes atomically if it is missing. Other processes wait for it."""
    path = cache_folder() / name
    if not path.exists():
        check_writable(path)
        path.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(f"{path}.lock"):
            if not path.exists():
                make(path)
    return path
