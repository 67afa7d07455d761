"""Keeps a fit from depending on, or changing, the caller's global state."""

import random
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress

import numpy as np
import torch

from ivope.numerics.threads import MOST_THREADS, polite_threads


@contextmanager
def isolated(seed: int, most_threads: int = MOST_THREADS) -> Iterator[None]:
    """Seeds the global generators, which a user's code may draw from, and sets torch's modes. All are restored."""
    python_state, numpy_state = random.getstate(), np.random.get_state()  # noqa: NPY002
    try:
        with torch.random.fork_rng(_gpus()), polite_threads(most_threads), default_modes():
            seed_globals(seed)
            yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)  # noqa: NPY002


@contextmanager
def default_modes() -> Iterator[None]:
    """Gradients on, float32 as the default type, and products in full float32: TF32 wrecks the closed-form solves."""
    with ExitStack() as stack:
        stack.enter_context(torch.inference_mode(False))
        stack.enter_context(torch.enable_grad())
        for device in filter(torch.is_autocast_enabled, ("cpu", "cuda")):
            stack.enter_context(torch.autocast(device, enabled=False))
        stack.callback(torch.set_default_dtype, torch.get_default_dtype())
        torch.set_default_dtype(torch.float32)
        # Since 2.9 torch also has a setting for each backend, and refuses to read the common one if they disagree.
        for backend in (torch.backends.cuda, torch.backends.mkldnn):
            with suppress(AttributeError):
                stack.callback(setattr, backend.matmul, "fp32_precision", backend.matmul.fp32_precision)
        with suppress(RuntimeError):
            stack.callback(torch.set_float32_matmul_precision, torch.get_float32_matmul_precision())
        torch.set_float32_matmul_precision("highest")
        yield


def _gpus() -> range:
    return range(torch.cuda.device_count() if torch.cuda.is_initialized() else 0)


def seed_globals(seed: int) -> None:
    random.seed(seed)
    np.random.seed(seed)  # noqa: NPY002
    for generator in (torch.default_generator, *(torch.cuda.default_generators[gpu] for gpu in _gpus())):
        generator.manual_seed(seed)
