"""Keeps idle threads from spinning, which makes a fit many times slower beside other busy processes."""

import ctypes
import os
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch

# The networks are small, and more threads only add waiting.
MOST_THREADS = 8
MULTIPLIES_PER_THREAD = 10**7


@contextmanager
def polite_threads(most: int = MOST_THREADS) -> Iterator[None]:
    """At most `most` threads for torch and one for NumPy's BLAS. OpenMP's threads sleep while they wait."""
    import threadpoolctl

    libraries, threads = threadpoolctl.ThreadpoolController(), torch.get_num_threads()
    with ExitStack() as stack:
        stack.enter_context(libraries.select(internal_api="openblas").limit(limits=1))
        stack.callback(torch.set_num_threads, threads)
        torch.set_num_threads(min(threads, most))
        if "OMP_WAIT_POLICY" not in os.environ:
            # A runtime reads this only as it loads, so those already loaded need other means.
            os.environ["OMP_WAIT_POLICY"] = "PASSIVE"
            stack.callback(os.environ.pop, "OMP_WAIT_POLICY", None)
            for runtime in (library.dynlib for library in libraries.select(user_api="openmp").lib_controllers):
                if hasattr(runtime, "kmp_set_blocktime"):  # LLVM's and Intel's
                    stack.callback(runtime.kmp_set_blocktime, runtime.kmp_get_blocktime())
                    runtime.kmp_set_blocktime(0)
                elif hasattr(runtime, "GOMP_parallel"):
                    stack.enter_context(_oversubscribed(runtime))
        yield


@contextmanager
def _oversubscribed(runtime: Any) -> Iterator[None]:
    """GNU OpenMP all but stops spinning while it holds more threads than there are cores, so park a team that large."""
    parked, done = threading.Event(), threading.Event()

    def park() -> None:
        try:
            nothing = ctypes.cast(runtime.omp_get_thread_num, ctypes.c_void_p)
            runtime.GOMP_parallel(nothing, None, runtime.omp_get_num_procs() + 1, 0)
        finally:
            parked.set()
        done.wait()  # the team lives as long as this thread

    owner = threading.Thread(target=park, daemon=True)
    owner.start()
    try:
        parked.wait()
        yield
    finally:
        done.set()
        owner.join()


@contextmanager
def threads_for(multiplies: float) -> Iterator[None]:
    """For a loop whose largest matrix product takes so many `multiplies`: only the threads that repay their waking."""
    threads = torch.get_num_threads()
    torch.set_num_threads(max(1, min(threads, int(multiplies / MULTIPLIES_PER_THREAD))))
    try:
        yield
    finally:
        torch.set_num_threads(threads)
