"""Sends objects to an executor's workers: closures and lambdas too, and a large object only once to each."""

import os
import pickle
import sys
import tempfile
import uuid
import warnings
from collections.abc import Callable, Iterator
from concurrent.futures import Executor, ProcessPoolExecutor
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from ivope.errors import InputError
from ivope.executors import DaskCluster, LocalPool

_latest: dict[str, Any] = {}  # in a worker: what it last received, by name


class Parcel:
    """An object in a form that plain `pickle` can carry. `what` names it in messages."""

    def __init__(self, content: Any, what: str) -> None:
        import cloudpickle

        self.what, self.folder = what, os.getcwd()
        try:
            self.packed = cloudpickle.dumps(content)
        except Exception as error:  # an object's own pickling may raise anything
            raise self._refusal(error, "Open files, locks and sessions cannot be pickled") from error

    def open(self) -> Any:
        # The command finds a user's module in the current folder, which is not on a worker's path.
        sys.path.append(self.folder)
        try:
            return pickle.loads(self.packed)
        except (ImportError, AttributeError) as error:
            raise self._refusal(error, "Install its module on the workers") from error
        finally:
            sys.path.remove(self.folder)

    def _refusal(self, error: Exception, remedy: str) -> InputError:
        return InputError(
            f"{self.what} cannot be sent to another process ({type(error).__name__}: {error}). "
            f"{remedy}; or run without an executor, --jobs or --scheduler"
        )


@contextmanager
def shared(executor: Executor, content: Any) -> Iterator[tuple[str, Any]]:
    """Yields a name and a source. A task takes them as two arguments, and passes them to `received`.

    Local processes read the content from a file, and a Dask client hands it to each worker that needs it. With any
    other executor it goes with each task.
    """
    name = uuid.uuid4().hex
    source: Any = pickle.dumps(content, pickle.HIGHEST_PROTOCOL)
    with ExitStack() as stack:
        if isinstance(executor, DaskCluster):
            # Scattered data dies with its worker. The scheduler can run a task again.
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", "Sending large graph")
                source = executor.client.submit(bytes, source, key=f"ivope-shared-{name}")
            stack.callback(source.release)
        elif isinstance(executor, LocalPool | ProcessPoolExecutor):
            path = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="ivope-")), name)
            try:
                path.write_bytes(source)
            except OSError as error:
                raise InputError(f"cannot write {path} for the workers: {error}. Free space, or set TMPDIR") from None
            source = path
        try:
            yield name, source
        finally:
            _latest.pop(name, None)  # threads receive in this process


def received(name: str, source: bytes | Path, prepare: Callable[[Any], Any]) -> Any:
    """`prepare` of the shared content, which a worker keeps until it is sent another."""
    if name not in _latest:
        _latest.clear()
        _latest[name] = prepare(pickle.loads(source.read_bytes() if isinstance(source, Path) else source))
    return _latest[name]
