"""Loops that numba compiles. It is imported at the first call, since many fits need none of them."""

import functools
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextvars import copy_context
from typing import Any, TypeVar

import torch

T = TypeVar("T")


def kernel(loop: Callable[..., Any]) -> Callable[..., Any]:
    """Sums may be reordered, but infinities and NaNs survive. Unsigned indices spare a test for negative ones."""

    @functools.cache
    def compiled() -> Any:
        import numba

        jit = functools.partial(numba.njit, loop, nogil=True, fastmath={"reassoc", "contract"})
        try:
            return jit(cache=True)
        except RuntimeError:  # no folder is writable
            return jit()

    return functools.wraps(loop)(lambda *arguments: compiled()(*arguments))


def side_by_side(work: Callable[[Any], T], items: Sequence[Any], at_once: int | None = None) -> list[T]:
    """`work` on each item, on as many threads as torch may use. Compiled loops let other threads run.

    If that is several, `at_once` overrides it: large items take memory, and a few long ones leave a core waiting.
    """
    threads = min(torch.get_num_threads(), len(items))
    if threads == 1 or at_once == 1:
        return list(map(work, items))
    with ThreadPoolExecutor(at_once or threads) as pool:
        return [future.result() for future in [pool.submit(copy_context().run, work, item) for item in items]]
