"""Where ivope keeps files, and how it writes them."""

import os
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from ivope.errors import InputError

PathLike = str | os.PathLike[str]


def cache_folder() -> Path:
    """`IVOPE_CACHE` if set, else the user's cache folder."""
    import platformdirs

    return Path(os.environ.get("IVOPE_CACHE") or platformdirs.user_cache_dir("ivope"))


def data_folder(name: str) -> Path:
    """The shipped `envs` or `agents` folder: inside the package in a wheel, beside it in a checkout."""
    package = Path(__file__).parent
    installed = package / "data" / name
    return installed if installed.is_dir() else package.parent / name


def check_writable(path: PathLike) -> None:
    """Refuses an output path before any work is spent on filling it."""
    target = Path(path)
    if target.is_dir():
        raise InputError(f"cannot write {target}: it is a folder; give a file name")
    folder = next(parent for parent in target.absolute().parents if parent.exists())
    if not folder.is_dir() or not os.access(folder, os.W_OK):
        raise InputError(f"cannot write {target}: {folder} is not a writable folder; give another path")


@contextmanager
def atomic_path(path: PathLike) -> Iterator[Path]:
    """Yields a scratch path with the same suffix, which replaces `path` only if the block succeeds."""
    check_writable(path)
    target = Path(path)
    target.parent.mkdir(parents=True, exist_ok=True)
    scratch = target.with_name(f".{uuid.uuid4().hex}{target.suffix}")
    try:
        yield scratch
        scratch.replace(target)
    finally:
        scratch.unlink(missing_ok=True)
