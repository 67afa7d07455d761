"""A torch module as a policy."""

from collections.abc import Iterator
from contextlib import contextmanager
from itertools import chain
from typing import Any

import numpy as np
import torch

from ivope.errors import InputError
from ivope.ope.data.observations import Observations


@contextmanager
def evaluating(module: torch.nn.Module) -> Iterator[None]:
    """Evaluation mode without gradients. Afterwards each submodule is in the mode in which it was found."""
    training = [part for part in module.modules() if part.training]
    for part in training:
        part.training = False
    try:
        with torch.no_grad():
            yield
    finally:
        for part in training:
            part.training = True


class TorchModule:
    """Calls a module on its own device and in its own precision. Its output is read as any callable's is."""

    def __init__(self, module: torch.nn.Module) -> None:
        self.module = module
        self._takes_indices = any(isinstance(part, torch.nn.Embedding) for part in module.modules())

    def __call__(self, obs: Observations) -> Any:
        batch = {key: self._tensor(part) for key, part in obs.items()} if isinstance(obs, dict) else self._tensor(obs)
        with evaluating(self.module):
            output = self.module(batch)
        if isinstance(output, torch.distributions.Categorical):
            output = output.probs
        if not isinstance(output, torch.Tensor):
            raise InputError(
                f"the module returned a {type(output).__name__}; it must return one tensor or a Categorical, "
                "so wrap it in a function that picks out the actions"
            )
        return output

    def _tensor(self, array: np.ndarray) -> torch.Tensor:
        tensor = torch.from_numpy(np.array(array))
        owned = chain(self.module.parameters(), self.module.buffers())
        like = next((weight for weight in owned if weight.is_floating_point()), None)
        if like is None:
            return tensor
        return tensor.to(
            like.device, torch.int64 if self._takes_indices and not tensor.is_floating_point() else like.dtype
        )
