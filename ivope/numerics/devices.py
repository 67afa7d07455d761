"""Checks on the settings that every fit takes."""

from collections.abc import Callable
from contextlib import suppress
from numbers import Integral
from typing import TypeVar

import torch

from ivope.errors import InputError, unknown

T = TypeVar("T")

# On less data than this, steps are bound by the time to start each operation, which is longer on a GPU.
GPU_NUMBERS = 5 * 10**7
OUT_OF_MEMORY = "the GPU ran out of memory. Use device cpu, fewer rows or policies at a time, or a GPU with more free"


def checked_name(name: str | torch.device) -> str:
    """Checks only the spelling, as the device may be a worker's."""
    kind, colon, index = str(name).partition(":")
    if str(name) not in ("auto", "cpu") and (kind != "cuda" or (colon and not index.isdecimal())):
        raise unknown("device", str(name), ["auto", "cpu", "cuda", "cuda:N"])
    return str(name)


def device_named(name: str | torch.device, numbers: int = 0) -> torch.device:
    """`auto` is a GPU only if the data hold enough `numbers` and one works. Only that trial initialises CUDA."""
    name = checked_name(name)
    if name == "auto":
        name = "cuda" if numbers >= GPU_NUMBERS and _gpu_works() else "cpu"
    kind, _, index = name.partition(":")
    if kind == "cuda" and int(index or 0) >= (found := torch.cuda.device_count()):
        raise InputError(f"device {name!r} is not available: torch finds {found or 'no'} CUDA GPU; choose cpu or auto")
    if name == "cuda":
        return torch.device("cuda", torch.cuda.current_device() if torch.cuda.is_initialized() else 0)
    return torch.device(name)


def on_device(
    name: str | torch.device,
    numbers: int,
    work: Callable[[torch.device], T],
    failed: Callable[[T], bool] = lambda result: False,
) -> T:
    """`work` on the device named. If `auto` took a GPU and the work fails there, it is done again on the CPU."""
    device = device_named(name, numbers)
    if str(name) == "auto" and device.type == "cuda":
        with suppress(RuntimeError):  # which running out of memory, and every other CUDA error, is
            if not failed(result := work(device)):
                return result
        device = torch.device("cpu")
    return work(device)


def _gpu_works() -> bool:
    """A GPU that torch lists may be full, too old for its build, or out of reach in a forked process."""
    try:
        return torch.cuda.device_count() > 0 and float(torch.eye(2, device=torch.device("cuda")).square().sum()) == 2
    except (RuntimeError, AssertionError):
        return False


def checked_seed(seed: object) -> int:
    if not isinstance(seed, Integral) or not 0 <= int(seed) < 2**32:
        raise InputError(f"seed is {seed!r}; give a whole number from 0 to 2**32 - 1")
    return int(seed)
