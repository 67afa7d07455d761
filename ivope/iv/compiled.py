"""Loops that numba compiles. It is imported at the first call, since many fits need none of them."""

import functools
from collections.abc import Callable
from typing import Any


def kernel(loop: Callable[..., Any]) -> Callable[..., Any]:
    """Sums may be reordered, but infinities and NaNs survive. Unsigned indices spare a test for negative ones."""

    @functools.cache
    def compiled() -> Any:
        import numba

        return numba.njit(loop, nogil=True, cache=True, fastmath={"reassoc", "contract"})

    return functools.wraps(loop)(lambda *arguments: compiled()(*arguments))
