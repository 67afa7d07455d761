"""Checks on the settings that every fit takes."""

from numbers import Integral

import torch

from ivope.errors import InputError, unknown

# On less data than this, steps are bound by the time to start each operation, which is longer on a GPU.
GPU_NUMBERS = 5 * 10**7
OUT_OF_MEMORY = "the GPU ran out of memory. Use device cpu, fewer rows or policies at a time, or a GPU with more free"


def device_named(name: str | torch.device, numbers: int = 0) -> torch.device:
    """`auto` is a GPU only if there is one and the data hold enough `numbers`."""
    name = str(name)
    if name == "auto":
        name = "cuda" if numbers >= GPU_NUMBERS and torch.cuda.is_available() else "cpu"
    kind, colon, index = name.partition(":")
    if name != "cpu" and (kind != "cuda" or (colon and not index.isdecimal())):
        raise unknown("device", name, ["auto", "cpu", "cuda", "cuda:N"])
    if kind == "cuda" and int(index or 0) >= (found := torch.cuda.device_count()):
        raise InputError(f"device {name!r} is not available: torch finds {found or 'no'} CUDA GPU; choose cpu or auto")
    return torch.device("cuda", torch.cuda.current_device()) if name == "cuda" else torch.device(name)


def checked_seed(seed: object) -> int:
    if not isinstance(seed, Integral) or not 0 <= int(seed) < 2**32:
        raise InputError(f"seed is {seed!r}; give a whole number from 0 to 2**32 - 1")
    return int(seed)
