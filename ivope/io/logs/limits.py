"""Refuses a file that declares more data than can be held, before reading it."""

import math
import os
from contextlib import suppress
from pathlib import Path

from ivope.errors import InputError
from ivope.io.logs.options import Options, spelled

MAX_MODEL_BYTES = 2e9
_CONTAINER_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")


def machine_memory() -> float:
    """Bytes of memory, or the container's or this process's limit if lower. Infinite where none can be found."""
    limits = [math.inf]
    with suppress(AttributeError, ValueError, OSError):
        limits.append(os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"))
    for path in _CONTAINER_LIMITS:
        with suppress(ValueError, OSError):
            limits.append(int(Path(path).read_text()))
    with suppress(ImportError):
        import resource

        caps = (resource.getrlimit(kind)[0] for kind in (resource.RLIMIT_AS, resource.RLIMIT_DATA))
        limits += [cap for cap in caps if cap != resource.RLIM_INFINITY]
    return min(limits)


def check_model_size(size: int, subject: str) -> None:
    limit = min(MAX_MODEL_BYTES, machine_memory() / 4)  # the bytes, the tensors and the network are held at once
    if size > limit:
        raise InputError(f"{subject} {size / 1e9:.3g} GB, and the limit is {limit / 1e9:.3g} GB")


class Budget:
    """A running total of the bytes that a file declares."""

    def __init__(self, options: Options) -> None:
        self._limit, self._memory, self._spent = options.max_gb * 1e9, machine_memory(), 0

    def check(self, size: int) -> None:
        """Refuses a log of `size` bytes in all."""
        if size <= min(self._limit, self._memory / 2):
            return
        declared = f"it declares at least {size / 1e9:,.3g} GB of data"
        if 2 * size > self._memory:
            raise InputError(
                f"{declared}, loading needs twice that, and this machine has {self._memory / 1e9:.3g} GB for it; "
                "export fewer episodes"
            )
        raise InputError(
            f"{declared}, and the limit is {self._limit / 1e9:g} GB; export fewer episodes or raise {spelled('max_gb')}"
        )

    def spend(self, size: int) -> None:
        """Call before reading `size` more bytes."""
        self._spent += size
        self.check(self._spent)
