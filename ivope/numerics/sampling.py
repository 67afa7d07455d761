"""Seeded draws of rows."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor


def generator_for(seed: int, device: torch.device) -> torch.Generator:
    return torch.Generator(device).manual_seed(seed)


def spawned(generator: torch.Generator, count: int) -> list[torch.Generator]:
    """Independent generators, so that work on several threads draws the same in any order."""
    seeds = torch.randint(2**62, (count,), generator=generator, device=generator.device).tolist()
    return [generator_for(seed, generator.device) for seed in seeds]


def spread_rows(n: int, most: int) -> np.ndarray:
    """At most `most` row numbers, in order. They are scattered, so that periodic logs do not alias."""
    return np.arange(n) if n <= most else np.sort(np.random.default_rng(0).choice(n, most, replace=False))


def taken(values: Tensor, rows: Tensor) -> Tensor:
    """`values[rows]`, by a faster kernel."""
    return values.index_select(0, rows.flatten()).unflatten(0, rows.shape)


def row_sampler(weight: Tensor, generator: torch.Generator) -> Callable[[int], Tensor]:
    """Draws row numbers in proportion to `weight`, in random order. Draws are evenly spaced, which lowers variance."""
    total = weight.cpu().double().cumsum(0).to(weight.device)  # a GPU's running sums are not deterministic

    def draw(count: int) -> Tensor:
        jitter = torch.rand(count, generator=generator, device=weight.device, dtype=torch.float64)
        places = (torch.arange(count, device=weight.device) + jitter) * (total[-1] / count)
        rows = torch.searchsorted(total, places, right=True).clamp_(max=len(weight) - 1)
        return rows[torch.randperm(count, generator=generator, device=weight.device)]

    return draw
