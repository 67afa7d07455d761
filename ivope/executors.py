"""Where work runs: local processes or a Dask cluster, both as `concurrent.futures` executors."""

import multiprocessing
import os
import signal
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Executor, Future, ProcessPoolExecutor, ThreadPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from contextlib import contextmanager, suppress
from typing import Any

from ivope.errors import InputError

CONNECT_SECONDS = 10
THREAD_VARIABLES = ("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS", "NUMBA_NUM_THREADS")

_turn = threading.RLock()


class WorkerDied(RuntimeError):
    """A task took its process down twice."""


def cores() -> int:
    """How many cores this process may use."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


class LocalPool(Executor):
    """Spawned processes, started as needed, that divide the cores among them.

    In a `ProcessPoolExecutor`, or in loky's, one death fails every task. Here each process is a pool of its own, so a
    death costs only the task that it was running, and that task is tried once more.
    """

    def __init__(self, workers: int) -> None:
        asked = os.environ.get("OMP_NUM_THREADS", "")
        self.workers = workers
        self._threads = max(1, (int(asked) if asked.isdecimal() else cores()) // workers)
        self._drivers = ThreadPoolExecutor(workers)
        self._pools: dict[int, tuple[ProcessPoolExecutor, int]] = {}  # with its process id, by driving thread
        self._stopped = False

    def submit(self, fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Future:
        return self._drivers.submit(self._run, fn, args, kwargs)

    def _run(self, fn: Callable[..., Any], args: tuple, kwargs: dict[str, Any]) -> Any:
        driver = threading.get_ident()
        for _ in range(2):
            try:
                if driver not in self._pools and not self._stopped:
                    pool = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), _start_worker, (self._threads,))
                    self._pools[driver] = pool, pool.submit(os.getpid).result()
                if not self._stopped:
                    return self._pools[driver][0].submit(fn, *args, **kwargs).result()
            except BrokenProcessPool:
                self._pools.pop(driver, None)
        raise WorkerDied("a worker process died twice on this task; if memory ran out, use fewer --jobs")

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = False) -> None:
        """With `cancel_futures`, running tasks are stopped too. Always waits until the processes are gone."""
        if cancel_futures:
            self._stopped = True
            for _, process in list(self._pools.values()):
                with suppress(OSError):
                    os.kill(process, signal.SIGTERM)
        self._drivers.shutdown(cancel_futures=cancel_futures)
        while self._pools:
            self._pools.popitem()[1][0].shutdown()

    def __exit__(self, kind: Any, error: Any, trace: Any) -> None:
        self.shutdown(cancel_futures=kind is not None)


def _start_worker(threads: int) -> None:
    # A task may ask for more threads than its share, and idle ones must then not spin.
    os.environ.update(dict.fromkeys(THREAD_VARIABLES, str(threads)), OMP_WAIT_POLICY="PASSIVE")
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent handles Ctrl-C
    os.dup2(2, 1)  # standard output is for the parent's result
    threading.Thread(target=_exit_with_parent, daemon=True).start()


def _exit_with_parent() -> None:
    parent = multiprocessing.parent_process()
    assert parent is not None
    parent.join()
    os._exit(1)


class DaskCluster(Executor):
    """A Dask client's executor, with the client kept in view."""

    def __init__(self, client: Any) -> None:
        self.client, self._executor = client, client.get_executor(pure=False)

    @property
    def workers(self) -> int:
        return len(self.client.nthreads())

    def submit(self, fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Future:
        return self._executor.submit(fn, *args, **kwargs)


@contextmanager
def dask_executor(address: str) -> Iterator[Executor]:
    """An executor on the running Dask scheduler at `address`."""
    try:
        from distributed import Client
        from distributed.comm import get_address_host
    except ImportError:
        raise InputError("--scheduler needs Dask: pip install 'ivope[dask]'") from None
    try:
        get_address_host(address)  # a client that is given a malformed address hangs as it closes
        client = Client(address, timeout=CONNECT_SECONDS, set_as_default=False)
    except (OSError, ValueError) as error:
        raise InputError(
            f"cannot reach a Dask scheduler at {address!r}: {error}. Give the address that `dask scheduler` prints"
        ) from None
    with client:
        yield DaskCluster(client)


def capacity(executor: Executor) -> int | None:
    """How many tasks the executor can run at this moment, if it says."""
    return executor.workers if isinstance(executor, LocalPool | DaskCluster) else None


def checked_executor(executor: Any) -> Executor | None:
    if hasattr(executor, "get_executor"):
        return DaskCluster(executor)
    if executor is not None and not hasattr(executor, "submit"):
        raise InputError(f"executor is {executor!r}; give a concurrent.futures executor, a Dask client or None")
    return executor


@contextmanager
def alone(threads: int) -> Iterator[None]:
    """Runs the block on `threads` threads, while other such blocks in this process wait.

    The thread count changes how sums are rounded, and both it and the global generators belong to the whole process.
    """
    import threadpoolctl
    import torch

    with _turn:
        before = torch.get_num_threads()
        try:
            with threadpoolctl.threadpool_limits(threads, "blas"):
                torch.set_num_threads(threads)
                yield
        finally:
            torch.set_num_threads(before)
