"""The work that all policies on one log share."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, TypeVar

import torch

from ivope.ope.data.log import Log
from ivope.ope.data.transitions import Transitions
from ivope.ope.model.dynamics import Dynamics
from ivope.ope.supervised.behaviour import Behaviour

T = TypeVar("T")


@dataclass(frozen=True, eq=False)
class Shared:
    """A log, and whatever has been learned from it alone. Nothing in `kept` refers back to this object."""

    log: Log
    seed: int
    device: torch.device
    kept: dict[Hashable, Any] = field(default_factory=dict, repr=False)
    known_behaviour: Behaviour | None = field(default=None, repr=False)

    def once(self, key: Hashable, make: Callable[[], T]) -> T:
        """`make()`, computed the first time that `key` is asked for."""
        if key not in self.kept:
            self.kept[key] = make()
        return self.kept[key]

    @cached_property
    def behaviour(self) -> Behaviour:
        """The model of the logging policy."""
        return self.known_behaviour or Behaviour.fit(self.log, self.seed)

    def dynamics(self, steps: int | None = None) -> Dynamics:
        """The learned model."""
        return self.once((Dynamics, steps), lambda: Dynamics.fit(self.log, self.seed, self.device, steps))

    def for_outcome(self, name: str) -> "Shared":
        """For the log with that outcome as its reward."""
        return self.once(
            ("outcome", name), lambda: Shared(self.log.with_reward(name), self.seed, self.device, {}, self.behaviour)
        )


@dataclass(eq=False)
class PreparedLog:
    """A log that keeps what was learned from it, so that a later call pays only for its new policies.

    It holds the work for the latest discount, horizon, seed and device. Its arrays must not be changed.
    """

    data: Transitions
    latest: Shared | None = field(default=None, repr=False)

    def shared(self, log: Log, seed: int, device: torch.device) -> Shared:
        def settings(own: Shared) -> tuple:
            return own.log.returns, own.log.labels, own.seed, own.device

        new = Shared(log, seed, device)
        if self.latest is None or settings(self.latest) != settings(new):
            self.latest = new
        return self.latest
