"""A user's function as an evaluator."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from ivope.ope.study import Study


@dataclass(frozen=True)
class Calling:
    """`function(data, policy, *, gamma, horizon)` returns a value, or `(value, low, high)`."""

    function: Callable[..., Any]

    @property
    def name(self) -> str:
        named = getattr(self.function, "func", self.function)  # a partial has no name of its own
        return getattr(self.function, "__name__", None) or getattr(named, "__name__", type(named).__name__)

    def find(self, studies: Sequence[Study]) -> list[Any]:
        return [self.function(study.data, study.act, gamma=study.gamma, horizon=study.horizon) for study in studies]
