"""The work that all policies on one log share."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Any, TypeVar

import torch

from ivope.numerics.background import Job
from ivope.ope.data.log import Log
from ivope.ope.data.transitions import Transitions
from ivope.ope.disk_cache import DiskCache, as_if_stored
from ivope.ope.model.dynamics import Dynamics
from ivope.ope.supervised.behaviour import Behaviour, Keep

T = TypeVar("T")


@dataclass(frozen=True, eq=False)
class Shared:
    """A log, and whatever has been learned from it alone. Nothing in `kept` refers back to this object."""

    log: Log
    seed: int
    device: torch.device
    kept: dict[Hashable, Any] = field(default_factory=dict, repr=False)
    known_behaviour: Behaviour | None = field(default=None, repr=False)
    on_disk: bool = False

    def once(self, key: Hashable, make: Callable[[], T]) -> T:
        """`make()`, computed the first time that `key` is asked for."""
        if key not in self.kept:
            self.kept[key] = make()
        return self.kept[key]

    @cached_property
    def behaviour(self) -> Behaviour:
        """The model of the logging policy."""
        return self.known_behaviour or Behaviour(self.log, self.seed, self._keep)

    def begin_dynamics(self) -> None:
        """Starts to learn the usual model, beside the caller's other work."""
        if (Dynamics, None) not in self.kept:
            self.once((Job, None), lambda: Job(self._learning(None)))

    def dynamics(self, steps: int | None = None) -> Dynamics:
        """The learned model."""
        job = self.kept.pop((Job, steps), None)
        return self.once((Dynamics, steps), job.result if job else self._learning(steps))

    def _learning(self, steps: int | None) -> Callable[[], Dynamics]:
        return partial(self._keep, f"model-{steps}", partial(Dynamics.fit, self.log, self.seed, self.device, steps))

    @cached_property
    def _keep(self) -> Keep:
        if self.on_disk:
            return DiskCache.of(self.log, self.seed, self.device).once
        return partial(as_if_stored, self.device)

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
    on_disk: bool = False
    latest: Shared | None = field(default=None, repr=False)

    def shared(self, log: Log, seed: int, device: torch.device) -> Shared:
        def settings(own: Shared) -> tuple:
            return own.log.returns, own.log.labels, own.seed, own.device

        new = Shared(log, seed, device, on_disk=self.on_disk)
        if self.latest is None or settings(self.latest) != settings(new):
            self.latest = new
        return self.latest
