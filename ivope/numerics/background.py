"""Work that runs on other threads while the caller's goes on. A user's own code is never run on them."""

import threading
from collections.abc import Callable, Iterator
from concurrent.futures import CancelledError, ThreadPoolExecutor
from contextlib import contextmanager, suppress
from contextvars import ContextVar, copy_context
from typing import Generic, TypeVar

import torch

from ivope import progress

T = TypeVar("T")

THREADS = 2  # each holds a solve's arrays, and can use all of torch's threads itself

_pool: ContextVar[tuple[ThreadPoolExecutor, threading.Event] | None] = ContextVar("background", default=None)


@contextmanager
def background() -> Iterator[None]:
    """Lets the jobs that are made in the block start at once, unless torch has one thread. None outlives the block."""
    over = threading.Event()
    with ThreadPoolExecutor(THREADS, "ivope") as pool:
        token = _pool.set((pool, over) if torch.get_num_threads() > 1 else None)
        try:
            yield
        finally:
            _pool.reset(token)
            over.set()
            pool.shutdown(cancel_futures=True)


def is_open() -> bool:
    """Whether a job made now would start by itself."""
    return _pool.get() is not None


class Job(Generic[T]):
    """`work()`, whose result is the same on whichever thread it runs. It must not draw from the global generators."""

    def __init__(self, work: Callable[[], T]) -> None:
        self._work, self._future = work, None
        if found := _pool.get():
            self._future = found[0].submit(copy_context().run, _run, work, found[1], torch.get_num_threads())

    def result(self) -> T:
        """Waits for the work, or does it here if no thread was given it or could finish it. Ask only once."""
        future, self._future = self._future, None
        if future:
            with suppress(CancelledError):
                return future.result()
        return self._work()


def _run(work: Callable[[], T], over: threading.Event, threads: int) -> T:
    torch.get_num_threads()  # a thread's first call takes the count that any thread last set, so make it now
    torch.set_num_threads(threads)
    progress.stop_at(over)
    return work()
