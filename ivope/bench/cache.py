"""Files that are slow to make, and so are made once."""

import ast
import hashlib
import inspect
from collections.abc import Callable
from functools import cache
from pathlib import Path
from types import ModuleType

from filelock import FileLock

from ivope.files import cache_folder, check_writable, data_folder

REVISION = 1  # raise when a change to the code alters what a recipe yields
SIMULATORS = ("bench/tasks/*.py", "bench/agents/*.py")


def fingerprint(*ingredients: object) -> str:
    """A short name that changes with the text of any ingredient."""
    return hashlib.sha256(repr((REVISION, *ingredients)).encode()).hexdigest()[:16]


@cache
def source_digest(patterns: tuple[str, ...]) -> str:
    """Changes with the files that match: within the package, or within the shipped `agents` or `envs`."""
    digest = hashlib.sha256()
    for pattern in patterns:
        top = pattern.partition("/")[0]
        root = data_folder(top).parent if top in ("agents", "envs") else Path(__file__).parents[1]
        paths = sorted(root.glob(pattern))
        if not paths:
            raise FileNotFoundError(f"no source file matches {pattern}")
        for path in paths:
            digest.update(path.relative_to(root).as_posix().encode() + path.read_bytes())
    return digest.hexdigest()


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
