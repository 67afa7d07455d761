"""Keeps a fit from depending on, or changing, the caller's global state."""

import random
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import threadpoolctl
import torch

# The networks are small, and more threads only add waiting.
MOST_THREADS = 8


@contextmanager
def isolated(seed: int, most_threads: int = MOST_THREADS) -> Iterator[None]:
    """Seeds the global generators, which a user's code may draw from, then restores them and the threads."""
    python_state, numpy_state, threads = random.getstate(), np.random.get_state(), torch.get_num_threads()  # noqa: NPY002
    # NumPy's idle threads would spin against torch's.
    numpy_pools = threadpoolctl.ThreadpoolController().select(internal_api="openblas")
    try:
        with (
            torch.random.fork_rng(_gpus()),
            numpy_pools.limit(limits=1),
            torch.inference_mode(False),
            torch.enable_grad(),
        ):
            seed_globals(seed)
            torch.set_num_threads(min(threads, most_threads))
            yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)  # noqa: NPY002
        torch.set_num_threads(threads)


def _gpus() -> range:
    return range(torch.cuda.device_count() if torch.cuda.is_initialized() else 0)


def seed_globals(seed: int) -> None:
    random.seed(seed)
    np.random.seed(seed)  # noqa: NPY002
    for generator in (torch.default_generator, *(torch.cuda.default_generators[gpu] for gpu in _gpus())):
        generator.manual_seed(seed)
