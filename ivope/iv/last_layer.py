"""A trained network's last layer, refitted on all rows."""

from dataclasses import dataclass

import torch
from torch import Tensor

from ivope.iv.fit import Fit
from ivope.iv.networks import Network, generator_for
from ivope.iv.scaled import Function, Part, Scaled
from ivope.iv.two_stage import MAX_COLUMNS, Moments, Solution, moments, orthonormal


@dataclass(frozen=True, eq=False)
class LastLayer:
    """Changes to `network` that are linear in its last hidden layer. Ridges therefore pull towards the network."""

    scaled: Scaled
    network: Network
    features: Function
    residual: Tensor

    @classmethod
    def of(cls, scaled: Scaled, network: Network) -> "LastLayer":
        features = orthonormal(network.hidden, _typical(scaled, scaled.stencil[0]), features_per_output(scaled))
        return cls(scaled, network, features, scaled.residual(network))

    def instruments(self, learned: Network, novelty: float) -> Function:
        """Another network's features at z.

        Where these features are themselves functions of z they come first, and the other network adds only what is
        new, at `novelty` times their size. A stage-1 ridge then gives those moments less weight.
        """
        scaled, features = self.scaled, self.features
        sample = _typical(scaled, scaled.instrument)
        if not scaled.problem.anchored:
            return orthonormal(learned.hidden, sample, 2 * features_per_output(scaled))
        overlap = features(sample).T @ learned.hidden(sample) / len(sample)
        new = orthonormal(
            lambda z: learned.hidden(z) - features(z) @ overlap, sample, features_per_output(scaled), 1e-4
        )

        def both(points: Tensor) -> Tensor:
            return torch.cat([features(points), novelty * new(points)[:, 1:]], 1)

        return both

    def moments(self, instruments: Function, gram_weight: Tensor | None = None) -> Moments:
        return moments(self.scaled, self.features, instruments, self.residual, gram_weight)

    def fit(self, solution: Solution, instruments: Function, losses: list[float]) -> Fit:
        network, features, change = self.network, self.features, solution.coefficients
        function = self.scaled.in_caller_units(lambda points: network(points) + features(points) @ change)
        return Fit(function, tuple(losses), solution.adjoint(self.scaled, instruments))


def _typical(scaled: Scaled, part: Part) -> Tensor:
    return scaled.sample(part, 10_000, generator_for(0, scaled.device))


def features_per_output(scaled: Scaled) -> int:
    """As many as a dense solve affords, and the rows support."""
    return max(1, min(MAX_COLUMNS // 2, len(scaled) // 10) // scaled.problem.outputs)
