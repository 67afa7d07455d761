"""Where ivope keeps files, and how it writes them."""

import errno
import functools
import hashlib
import os
import tempfile
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from ivope.errors import InputError

PathLike = str | os.PathLike[str]


class WriteError(InputError, OSError):
    """A file could not be written. Whatever had its name is unchanged."""


def cache_folder() -> Path:
    """`IVOPE_CACHE` if set, else the user's cache folder; or if that is read-only, one that lasts for this run."""
    import platformdirs

    if named := os.environ.get("IVOPE_CACHE"):
        return Path(named)
    usual = Path(platformdirs.user_cache_dir("ivope"))
    with suppress(OSError):
        usual.mkdir(parents=True, exist_ok=True)
    return usual if os.access(usual, os.W_OK) else Path(_temporary_cache().name)


@functools.cache
def _temporary_cache() -> tempfile.TemporaryDirectory:
    return tempfile.TemporaryDirectory(prefix="ivope-cache-")


def readable_name(name: str) -> str:
    """A file's name as text that can be printed and saved: bytes that are not UTF-8 become escapes such as \\xe9."""
    return os.fsencode(name).decode(errors="backslashreplace")


def data_folder(name: str) -> Path:
    """The shipped `envs` or `agents` folder: inside the package in a wheel, beside it in a checkout."""
    package = Path(__file__).parent
    installed = package / "data" / name
    return installed if installed.is_dir() else package.parent / name


@functools.cache
def source_digest(patterns: tuple[str, ...]) -> str:
    """Changes with the files that match: within the package, or within the shipped `agents` or `envs`."""
    digest = hashlib.sha256()
    for pattern in patterns:
        top = pattern.partition("/")[0]
        root = data_folder(top).parent if top in ("agents", "envs") else Path(__file__).parent
        paths = sorted(root.glob(pattern))
        if not paths:
            raise FileNotFoundError(f"no source file matches {pattern}")
        for path in paths:
            digest.update(path.relative_to(root).as_posix().encode() + path.read_bytes())
    return digest.hexdigest()


def check_writable(path: PathLike) -> None:
    """Refuses an output path before any work is spent on filling it."""
    target = Path(path)
    if os.path.exists(target) and not target.is_file():
        kind = "folder" if target.is_dir() else "device"
        raise WriteError(f"cannot write {target}: it is a {kind}; give a file name")
    folder = next(parent for parent in Path(os.path.realpath(target)).parents if os.path.exists(parent))
    if not folder.is_dir() or not os.access(folder, os.W_OK):
        raise WriteError(f"cannot write {target}: {folder} is not a writable folder; give another path")


@contextmanager
def atomic_path(path: PathLike) -> Iterator[Path]:
    """Yields a scratch path with the same suffix, which replaces `path` only if the block succeeds."""
    check_writable(path)
    target = Path(os.path.realpath(path))  # a link stays a link
    scratch = target.with_name(f".{uuid.uuid4().hex}{Path(path).suffix}")
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        yield scratch
        scratch.replace(target)
    except OSError as error:
        remedy = "give a shorter name" if error.errno == errno.ENAMETOOLONG else "free some space or give another path"
        raise WriteError(f"cannot write {path}: {error.strerror or error}; {remedy}") from error
    finally:
        with suppress(OSError):
            scratch.unlink()
