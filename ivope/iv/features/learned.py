"""Features that networks learn, for several problems at once, and h as a linear function of them."""

from dataclasses import dataclass

import torch
from torch import Tensor

from ivope.iv.features.dense import Features
from ivope.iv.scaled import Part
from ivope.nn.networks import Networks, OuterProduct, affine, with_constant


def with_gates(networks: Networks, generator: torch.Generator) -> Networks:
    """Fills the last layer for `gated`: near 1, so that outputs start by sharing their features."""
    last = networks.layers[-1].data
    noise = torch.randn(last.shape[1:], generator=generator, device=generator.device)
    last.copy_(1 + 0.5 * noise * (last.shape[2] > 1))
    return networks


def gated(networks: Networks, part: Part) -> Tensor:
    """A term's features `[members, n, 1 + width]`: a constant and each hidden unit, times its weight to the outputs.

    Their number does not grow with the outputs.
    """
    return with_constant(networks.hidden(part.points)) * torch.bmm(part.coefficients, _gates(networks).mT)


def _gates(networks: Networks) -> Tensor:
    """The last layer, with its bias first."""
    return networks.layers[-1].roll(1, 1)


@dataclass(frozen=True, eq=False)
class Structural:
    """h = u' (psi(x) (x) xi(o)), the form of Xu et al. (2021). o is the points' last `covariates` columns.

    `psi` gives `gated` features, and `u` is `[members, psi's features, xi's features]`. With no covariates xi is 1.
    """

    psi: Networks
    xi: Networks | None
    covariates: int
    u: Tensor

    @property
    def layers(self) -> list[Tensor]:
        """What the features depend on."""
        return self.psi.layers + (self.xi.layers[:-1] if self.xi else [])

    def shrink(self, share: float) -> None:
        """Weight decay on psi's hidden layers, which straightens it where no moment holds it. A caller's are spared."""
        for layer in self.psi.layers[-3:-1] if share else ():
            layer.data.mul_(1 - min(share, 0.5))

    def treatments(self, points: Tensor) -> Tensor:
        return points[..., : points.shape[-1] - self.covariates]

    def treatment_features(self, part: Part) -> Tensor:
        return gated(self.psi, Part(self.treatments(part.points), part.coefficients))

    def covariate_features(self, points: Tensor) -> Tensor:
        if self.xi is None:
            return torch.ones_like(points[..., :1])
        return with_constant(self.xi.hidden(points[..., -self.covariates :]))

    def __call__(self, points: Tensor) -> Tensor:
        """`[members, n, d]` to `[members, n, outputs]`."""
        hidden = self.psi.hidden(self.treatments(points))
        values = affine(self.psi.layers[-1] * self.u.roll(-1, 1), hidden)
        return values if self.xi is None else (values * self.covariate_features(points)).sum(2, keepdim=True)

    def member(self, index: int) -> Features:
        """One problem's h as it is now, on points `[n, d]`."""
        hidden = self.psi.member(index).hidden
        weights = (self.u[index, :, :, None] * _gates(self.psi)[index, :, None]).detach().flatten(0, 1)
        if self.xi is None:
            return Features(hidden, weights[1:], weights[0])
        return Features(OuterProduct(hidden, self.xi.member(0).hidden, self.covariates), weights, 0 * weights[0])

    def first(self, points: Tensor) -> Tensor:
        return self.member(0)(points)
