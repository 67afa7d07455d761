"""A fitted Q-function, on observations as the caller knows them."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from ivope.errors import InputError
from ivope.ope.data import fields
from ivope.ope.data.observations import Layout
from ivope.ope.data.schema import is_frame


@dataclass(frozen=True, eq=False)
class QFunction:
    """`q(obs)` is `[n, actions]` for discrete actions, and `q(obs, action)` is `[n]` for either kind."""

    function: Callable[[np.ndarray], np.ndarray] = field(repr=False)
    layout: Layout
    n_actions: int | None
    action_shape: tuple[int, ...]

    def __call__(self, obs: Any, action: Any = None) -> np.ndarray:
        flat = self.layout.encode(obs if is_frame(obs) else fields.observations("obs", obs))
        if action is None:
            if self.n_actions is None:
                raise InputError("the actions are continuous; call q(obs, action)")
            return self.function(flat)
        action, size = np.asarray(action), int(np.prod(self.action_shape))
        if action.size != len(flat) * size:
            raise InputError(f"action has shape {action.shape}; give shape {(len(flat), *self.action_shape)}")
        if self.n_actions is None:
            return self.function(np.concatenate([flat, action.reshape(-1, size)], 1, dtype=flat.dtype))[:, 0]
        if not np.isin(action, np.arange(self.n_actions)).all():
            raise InputError(f"actions must be whole numbers from 0 to {self.n_actions - 1}")
        return self.function(flat)[np.arange(len(flat)), action.ravel().astype(int)]
