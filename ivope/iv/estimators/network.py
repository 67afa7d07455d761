"""What the estimators with a network for h share: their common settings, the warm start and the closing solve."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor

from ivope.errors import InputError
from ivope.iv.estimator import Estimator
from ivope.iv.features.dense import Features
from ivope.iv.features.learned import Structural, with_gates
from ivope.iv.fit import Fit
from ivope.iv.setups.setup import Ridges, Schedule, Setup
from ivope.iv.solvers.last_layer import LastLayer
from ivope.iv.solvers.two_stage import solve
from ivope.nn.networks import Encoder, Networks
from ivope.numerics.chunks import Function

# Where there are covariates, h is linear in the products of these.
MOST_TREATMENT_FEATURES = 8
COVARIATE_FEATURES = 16
RATE = 0.01


@dataclass(frozen=True, kw_only=True)
class NetworkEstimator(Estimator):
    """An estimator with a network for h. By default its steps and width follow from the size of the problem.

    Attributes:
        steps: updates of h.
        batch, rate: the rows in a step of plain regression or of temporal differences, and its learning rate.
        width: of the hidden layers.
    """

    usual_steps: ClassVar[int]

    steps: int | None = None
    batch: int = 256
    rate: float | None = None
    width: int | None = None

    def schedule(self, setup: Setup) -> Schedule:
        rate = self.rate or RATE * min(1.0, 64 / (self.width or setup.width)) ** 2  # or a wide network's fit wanders
        return Schedule(self.steps or round(self.usual_steps * setup.effort), self.batch, rate)

    def networks(
        self,
        setups: Sequence[Setup],
        generator: torch.Generator,
        of_z: bool = False,
        without: int = 0,
        features: int | None = None,
    ) -> Networks:
        """A new network on x for each setup, or on z, `without` the last few columns. It has `features` last units."""
        setup, scaled = setups[0], setups[0].scaled
        points, coefficients = scaled.instrument if of_z else scaled.stencil[0]
        width, points = self.width or setup.width, points[:2, : points.shape[1] - without]
        sizes = width, features or width, coefficients.shape[1]
        module = getattr(self, "instrument_network" if of_z else "treatment_network", None)
        if module is None:
            return Networks.new(len(setups), (points.shape[1], *sizes), generator, alike=True)
        if (shapes := setup.input_shapes()) is None:
            raise InputError(f"{type(self).__name__}'s own networks are for ivope.regress; leave them out here")
        encoder = Encoder.of(module, shapes[of_z] or points.shape[1:], generator.device)
        layers = encoder.layers()
        rest = Networks.new(1, (encoder(layers, points[None]).shape[2], *sizes), generator)
        return Networks(layers + rest.layers, encoder)


@dataclass(frozen=True, kw_only=True)
class ObjectiveEstimator(NetworkEstimator):
    """One that descends an IV objective of its own.

    Attributes:
        warm_share: the share of `steps` given instead to the setup's warm start, at `batch` and `rate`.
        treatment_network: in a regression, a torch module that turns x into features. A copy is trained.
    """

    warm_share: float = 0.0
    treatment_network: torch.nn.Module | None = None

    def started(self, setups: Sequence[Setup], generator: torch.Generator) -> tuple[Structural, int]:
        """h, and the steps that are left. A warm start is one network, which takes the covariates too."""
        setup, schedule = setups[0], self.schedule(setups[0])
        steps = self.steps or round(schedule.steps * (1 + 7 * self.warm_share))  # a warm start's steps are cheap
        if warm := round(steps * self.warm_share):
            psi = self.networks(setups, generator)
            setup.warm_start(setups, psi, schedule._replace(steps=warm), generator)
            if psi.layers[-1].any():
                u = torch.ones_like(psi.layers[-1][..., :1])
                return Structural(psi, None, 0, u.requires_grad_()), steps - warm
        covariates, width, xi = setup.covariates, self.width or setup.width, None
        few = min(setup.scaled.stencil[0].points.shape[1] - covariates + 2, MOST_TREATMENT_FEATURES)
        psi = self.networks(setups, generator, without=covariates, features=few if covariates else None)
        if covariates:
            xi = Networks.new(1, (covariates, width, width, COVARIATE_FEATURES, 1), generator)
        u = psi.layers[-1].new_zeros(len(setups), psi.layers[-1].shape[1], xi.layers[-1].shape[1] if xi else 1)
        return Structural(with_gates(psi, generator), xi, covariates, u.requires_grad_()), schedule.steps

    def own_rate(self, h: Structural, given: float | None, usual: float) -> float:
        """Wider networks take smaller steps, and steps after a warm start only refine it."""
        return given or usual * min(1.0, 64 / h.psi.layers[-3].shape[2]) * (0.02 if h.u.any() else 1)


def closing_solve(
    setup: Setup,
    last: LastLayer,
    instruments: Features,
    ridges: Ridges,
    losses: list[float],
    variance: Tensor | None = None,
) -> Fit:
    """Minimises m' (E[z z' variance] + ridge)^-1 m over the last layer, where m = E[z d] on all rows."""
    moments = last.moments(instruments, variance)
    solution = solve(moments, setup.problem.outputs, *setup.ridges(moments, last.residual, ridges))
    return last.fit(solution, instruments, [*losses, solution.losses[-1]])


def ridge_regression(inputs: Tensor, ridge: Tensor | float, variance: Tensor | None = None) -> Function:
    """From outputs y to the weights (E[x x' variance] + ridge)^-1 E[x y'], for each member and with no gradient."""
    inputs = inputs.detach()
    gram = torch.bmm((inputs if variance is None else inputs * variance[..., None]).mT, inputs).double()
    # The relative part is above the rounding of float32 products, which a Cholesky factor needs.
    gram.diagonal(dim1=1, dim2=2).mul_(1 + 1e-5).add_(ridge * inputs.shape[1])
    factor = torch.linalg.cholesky_ex(gram).L
    return lambda outputs: torch.cholesky_solve(torch.bmm(inputs.mT, outputs.detach()).double(), factor).float()
