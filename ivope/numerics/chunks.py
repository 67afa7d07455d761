"""Work on many rows in pieces that stay near the processor's cache."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

Function = Callable[[Tensor], Tensor]


def chunks(n: int, width: int) -> list[slice]:
    """Slices of `n` rows, each small enough that an array `width` wide stays near the processor's cache."""
    size = max(256, 2**20 // max(width, 1))
    return [slice(start, start + size) for start in range(0, max(n, 1), size)]


def floats(array: np.ndarray, device: torch.device) -> Tensor:
    return torch.from_numpy(np.require(array, np.float32, ["C", "W"])).to(device)


@torch.no_grad()
def in_chunks(function: Function, points: Tensor) -> Tensor:
    # Filled in place: small results kept between large temporaries would fragment the heap.
    first, *others = chunks(len(points), 256)
    start = function(points[first])
    if not others:
        return start
    whole = start.new_empty(len(points), *start.shape[1:])
    whole[first] = start
    for part in others:
        whole[part] = function(points[part])
    return whole
