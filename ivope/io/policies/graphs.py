"""An exported network as a policy: what ONNX and `torch.export` files share."""

import re
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np

from ivope.errors import InputError
from ivope.ope.data.observations import Observations, count, take
from ivope.ope.data.policies import observation_shape
from ivope.ope.data.transitions import Transitions

_SAMPLE_ROWS = 2000
_SB3_ACTION_LAYER = re.compile(r"(^|[./])action_net\.")


class Input(NamedTuple):
    name: str
    shape: list[int | None]  # the batch axis first; None is any size
    dtype: str


class Graph:
    """Feeds the graph's input, or one input for each key of a dict, and returns its first output.

    Exported actors often stop short of the environment's units: SB3's end in tanh, or in a Gaussian's unclipped mean.
    With `bounds` [2, k], the first kind is rescaled to them and any other is clipped.
    """

    def __init__(self, path: str, inputs: list[Input], last_operation: str, weight_names: Iterable[str]) -> None:
        if not inputs or not all(each.shape for each in inputs):
            raise InputError(f"{path} has no input with a batch axis; export it on a batch of observations")
        self.path, self._inputs = path, inputs
        self.bounds: np.ndarray | None = None
        self._squashed = last_operation == "tanh"
        linear = last_operation in ("gemm", "matmul", "add", "linear", "addmm")
        self._unclipped = linear and any(map(_SB3_ACTION_LAYER.search, weight_names))

    def run(self, feed: dict[str, np.ndarray]) -> np.ndarray:
        raise NotImplementedError

    def __call__(self, obs: Observations) -> np.ndarray:
        feed, total, batch = self._feed(obs), count(obs), self._inputs[0].shape[0]
        if batch is None:
            output = self.run(feed)
        else:
            batches = (np.arange(start, start + batch) % total for start in range(0, total, batch))
            output = np.concatenate([self.run({key: part[rows] for key, part in feed.items()}) for rows in batches])
        return output[:total] if self.bounds is None else self._bounded(output[:total], *self.bounds)

    def _bounded(self, output: np.ndarray, low: np.ndarray, high: np.ndarray) -> np.ndarray:
        actions = output.reshape(len(output), -1)
        if low.size not in (1, actions.shape[1]):
            raise InputError(f"action_bounds has {low.size} pairs, but the actions have size {actions.shape[1]}")
        return low + (actions + 1) * (high - low) / 2 if self._squashed else actions.clip(low, high)

    def check_units(self, data: Transitions, act: Any) -> None:
        """Refuses an actor whose output may not be in the log's units. `act` calls it on raw observations."""
        if data.discrete or self.bounds is not None or not (self._squashed or self._unclipped):
            return
        low, high = float(data.action.min()), float(data.action.max())
        if self._squashed:
            doubtful = not (-1.05 <= low <= -0.9 and 0.9 <= high <= 1.05)
            cause = "ends in tanh, so its output lies in [-1, 1]"
        else:
            output = act(take(data.obs, slice(None, None, len(data) // _SAMPLE_ROWS + 1)))
            beyond = np.abs(output.reshape(len(output), -1) - (low + high) / 2) > 0.51 * (high - low)
            doubtful = beyond.any(axis=1).mean() > 0.01
            cause = f"is an SB3 actor whose output is not clipped, and reaches {output.min():.3g} to {output.max():.3g}"
        if doubtful:
            raise InputError(
                f"{self.path} {cause}, while the log's actions run from {low:.3g} to {high:.3g}. Give the bounds of "
                "the environment's actions with --action-bounds LOW HIGH (in Python, ivope.load_policy(path, "
                f"action_bounds=(low, high))), and its output is {'rescaled' if self._squashed else 'clipped'} to them"
            )

    def _feed(self, obs: Observations) -> dict[str, np.ndarray]:
        named = obs if isinstance(obs, dict) else {self._inputs[0].name: np.asarray(obs)}
        feed = {}
        for name, (_, *shape), dtype in self._inputs:
            part = named.get(name)
            if part is not None and part.ndim == 1 and shape == [1]:
                part = part[:, None]
            if part is None or not _fits(part.shape[1:], shape):
                wanted = {each.name: tuple(each.shape[1:]) for each in self._inputs}
                raise InputError(f"it takes inputs of shape {wanted}, but the log's are {observation_shape(obs)}")
            feed[name] = part.astype(dtype)
        return feed


def _fits(shape: tuple[int, ...], wanted: list[int | None]) -> bool:
    return len(shape) == len(wanted) and all(want in (None, size) for size, want in zip(shape, wanted, strict=True))
