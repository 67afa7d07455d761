"""One policy on one log, and what an estimator finds about it."""

from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import torch

from ivope.iv import Fit, Problem, Remembers, Table
from ivope.ope.bellman import bellman_problem
from ivope.ope.data.log import Log
from ivope.ope.data.policies import Policy
from ivope.ope.trust.intervals import Uncertainty


@dataclass(frozen=True, eq=False)
class Study(Remembers):
    log: Log
    policy: Policy
    seed: int
    device: torch.device

    @cached_property
    def problem(self) -> Problem:
        return bellman_problem(self.log, self.policy, self.seed)

    @cached_property
    def table(self) -> Table | None:
        return Table.of(self.problem)


@dataclass(frozen=True, eq=False)
class Finding:
    """An unclipped value. Any flag makes it unreliable."""

    value: float
    fit: Fit | None = None
    uncertainty: Uncertainty | None = None
    flags: list[str] = field(default_factory=list)
    diagnostics: dict[str, Any] = field(default_factory=dict)
    chosen: str | None = None
    why: str | None = None
