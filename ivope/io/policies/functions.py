"""Policies that are the user's own code: found by `module:function`, and adapted to the loading options."""

from typing import Any

import numpy as np

from ivope.errors import InputError
from ivope.io.policies.graphs import Graph
from ivope.io.policies.normalisation import Statistics
from ivope.ope.data.observations import Observations
from ivope.ope.data.outputs import as_numbers
from ivope.ope.data.policies import Act, Declared, takes_rng
from ivope.ope.data.transitions import Transitions


class Adapted(Declared):
    """`act` on normalised observations, with its output read as scores if the user says that they are."""

    def __init__(self, act: Act, statistics: Statistics | None, scores: bool, softmax: bool, path: str | None) -> None:
        self.act, self.statistics, self.scores, self.softmax, self.path = act, statistics, scores, softmax, path
        self._takes_rng = takes_rng(act)

    def __call__(self, obs: Observations, rng: np.random.Generator | None = None, allowed: Any = None) -> Any:
        if self.statistics:
            obs = self.statistics.normalise(obs)
        output = self.act(obs, rng=rng or np.random.default_rng()) if self._takes_rng else self.act(obs)
        return self._probabilities(as_numbers(output).astype(np.float64), allowed) if self.scores else output

    def check(self, data: Transitions) -> None:
        if isinstance(self.act, Graph) and not self.scores:
            self.act.check_units(data, self)

    def _probabilities(self, scores: np.ndarray, allowed: np.ndarray | None) -> np.ndarray:
        if scores.ndim != 2 or scores.shape[1] < 2:
            raise InputError(f"scores need one column for each action, but the output has shape {scores.shape}")
        if allowed is not None and allowed.shape == scores.shape:
            scores = np.where(allowed, scores, -np.inf)
        best = scores.max(axis=1, keepdims=True)
        if not np.isfinite(best).all():  # a lower score may be -inf, which masks its action
            raise InputError(f"the scores hold NaN or infinity at row {int(np.isfinite(best).argmin())}")
        weights = np.exp(scores - best) if self.softmax else np.arange(scores.shape[1]) == scores.argmax(1)[:, None]
        return weights / weights.sum(axis=1, keepdims=True)
