"""Checks on the settings that every fit takes."""

import numbers

import torch

from ivope.errors import InputError, unknown


def device_named(name: str | torch.device) -> torch.device:
    """`auto` is the GPU if there is one."""
    name = str(name)
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "cpu"
    kind, colon, index = name.partition(":")
    if name != "cpu" and (kind != "cuda" or (colon and not index.isdecimal())):
        raise unknown("device", name, ["auto", "cpu", "cuda", "cuda:N"])
    if kind == "cuda" and int(index or 0) >= (found := torch.cuda.device_count()):
        raise InputError(f"device {name!r} is not available: torch finds {found or 'no'} CUDA GPU; choose cpu or auto")
    return torch.device("cuda", torch.cuda.current_device()) if name == "cuda" else torch.device(name)


def checked_seed(seed: object) -> int:
    if not isinstance(seed, numbers.Integral) or not 0 <= int(seed) < 2**32:
        raise InputError(f"seed is {seed!r}; give a whole number from 0 to 2**32 - 1")
    return int(seed)
