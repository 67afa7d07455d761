"""What differs by use. An estimator holds an objective, and asks a `Setup` for everything else."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import KW_ONLY, dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ivope.errors import InputError
from ivope.iv.features.dense import MAX_COLUMNS, Features
from ivope.iv.fit import Fit
from ivope.iv.problem import Problem
from ivope.iv.scaled import Scaled
from ivope.iv.solvers.last_layer import LastLayer
from ivope.iv.solvers.two_stage import Moments
from ivope.nn.networks import Networks
from ivope.numerics.chunks import Function

ROWS_PER_FEATURE = 10

Ridges = tuple[float | None, float | None]


class Schedule(NamedTuple):
    """How many steps to take, on how many rows each, and at what learning rate."""

    steps: int
    batch: int
    rate: float


@dataclass(frozen=True, eq=False)
class Setup(ABC):
    """A problem on a device, ready for any estimator. Keep it to share that work among them.

    Attributes:
        redraw: from row numbers to those rows, evenly weighted, with treatment and y drawn from their density given z.
        covariates: how many of the last columns x and z have in common.
    """

    problem: Problem
    device: torch.device
    _: KW_ONLY
    redraw: Callable[[np.ndarray, torch.Generator], Problem] | None = None
    covariates: int = 0

    @cached_property
    def scaled(self) -> Scaled:
        """Every row, with the weights that a fit uses."""
        return Scaled.of(self.problem, self.device)

    @property
    def training(self) -> Scaled:
        """The rows that gradient steps may see."""
        return self.scaled

    @property
    def group(self) -> Hashable:
        """Setups with one value here are trained as one batch of networks."""
        return self

    @property
    def effort(self) -> float:
        """The share of its usual number of steps that an estimator takes."""
        return 1.0

    @property
    def width(self) -> int:
        """Of a network's hidden layers."""
        return 64

    @property
    def weight_decay(self) -> float:
        """Of the treatment's features, over the learning rate."""
        return 0.0

    @property
    def step_ridge(self) -> float:
        """On a last layer that is solved within a step, in units of the mean squared error."""
        return 0.1

    @property
    def most_features(self) -> int:
        """For each output: as many as a dense solve affords, and the rows support."""
        return max(1, min(MAX_COLUMNS // 2, len(self.scaled) // ROWS_PER_FEATURE) // self.problem.outputs)

    def restored(self, fit: Fit) -> Fit:
        """A fit of `scaled.problem`, as a fit of `problem`."""
        return fit

    def redrawn(self, rows: Tensor, generator: torch.Generator) -> Scaled:
        """`redraw` of some rows of `scaled`, in its units."""
        if self.redraw is None:
            raise InputError("deepiv needs a problem that can draw new treatments, such as one from ivope.to_iv")
        return Scaled.of(self.redraw(rows.cpu().numpy(), generator), self.device, units=self.scaled)

    @abstractmethod
    def input_shapes(self) -> tuple[tuple[int, ...] | None, tuple[int, ...] | None] | None:
        """Of x and of z, as a caller's own networks take them. None if there can be no such networks."""

    @abstractmethod
    def warm_start(
        self, group: Sequence["Setup"], networks: Networks, schedule: Schedule, generator: torch.Generator
    ) -> None:
        """Trains `networks` towards h by other means than the estimator's objective."""

    @abstractmethod
    def steps(self, label: str, most: int, function: Function, state: Sequence[Tensor]) -> Iterator[int]:
        """The stopping rule: step numbers, after which `state` holds the best `function` found."""

    @abstractmethod
    def last_layer(self, function: Function, hidden: Function) -> LastLayer:
        """What a closing solve may change: `function`, plus anything linear in `hidden`."""

    @abstractmethod
    def instruments(self, last: LastLayer, learned: Function, novelty: float) -> Features:
        """The instruments of a closing solve, from `learned` features of z."""

    @abstractmethod
    def ridges(self, moments: Moments, residual: Tensor, given: Ridges) -> tuple[float, float]:
        """Each stage's ridge in a closing solve, where it is not `given`."""

    @abstractmethod
    def best_ridge(self, solved: Callable[[float], Function]) -> float:
        """The ridge of a closing solve that has only one stage."""

    @abstractmethod
    def kernels(
        self, centres: int | None, bandwidth: float | None, generator: torch.Generator
    ) -> tuple[Features, Features]:
        """Kernel features of x and of z."""

    @abstractmethod
    def kernel_ridges(self, moments: Moments, given: Ridges) -> tuple[float, float]:
        """Each stage's ridge on those features. Any that is `given` is for one row."""
