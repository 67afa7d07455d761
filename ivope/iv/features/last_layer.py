"""A trained network's last layer, refitted on all rows."""

from dataclasses import dataclass

import torch
from torch import Tensor

from ivope.iv.features.dense import Features, orthonormal
from ivope.iv.fit import Fit
from ivope.iv.scaled import Part, Scaled, Sum
from ivope.iv.solvers.two_stage import MAX_COLUMNS, Moments, Solution, moments
from ivope.nn.networks import Network
from ivope.numerics.sampling import generator_for


@dataclass(frozen=True, eq=False)
class LastLayer:
    """Changes to `network` that are linear in its last hidden layer. Ridges therefore pull towards the network."""

    scaled: Scaled
    network: Network
    features: Features
    residual: Tensor

    @classmethod
    def of(cls, scaled: Scaled, network: Network) -> "LastLayer":
        sample, count = _typical(scaled, scaled.stencil[0]), features_per_output(scaled)
        features = orthonormal(network.hidden, sample, count, white=scaled.problem.anchored)
        return cls(scaled, network, features, scaled.residual(network))

    def instruments(self, learned: Network, novelty: float) -> Features:
        """Another network's features at z.

        Where these features are themselves functions of z they come first, and the other network adds only what is
        new, at `novelty` times their size. A stage-1 ridge then gives those moments less weight.
        """
        scaled, features = self.scaled, self.features
        sample = _typical(scaled, scaled.instrument)
        if not scaled.problem.anchored:
            return orthonormal(learned.hidden, sample, 2 * features_per_output(scaled), white=False)
        overlap = features(sample).T @ learned.hidden(sample) / len(sample)
        known = features.times(overlap)
        new = orthonormal(lambda z: learned.hidden(z) - known(z), sample, features_per_output(scaled), 1e-4)
        # Both as one map of the two hidden layers.
        matrix, offset = novelty * new.matrix[:, 1:], novelty * new.offset[1:]
        joint = torch.block_diag(features.matrix, matrix)
        joint[: len(features.matrix), features.matrix.shape[1] :] = -known.matrix @ matrix
        offsets = torch.cat([features.offset, offset - known.offset @ matrix])
        return Features(lambda z: torch.cat([features.raw(z), learned.hidden(z)], 1), joint, offsets)

    def moments(self, instruments: Features, gram_weight: Tensor | None = None) -> Moments:
        return moments(self.scaled, self.features, instruments, self.residual, gram_weight)

    def changed(self, solution: Solution) -> Sum:
        return Sum(self.network, self.features.times(solution.coefficients))

    def fit(self, solution: Solution, instruments: Features, losses: list[float]) -> Fit:
        function = self.scaled.in_caller_units(self.changed(solution))
        return Fit(function, tuple(losses), solution.adjoint(self.scaled, instruments))


def _typical(scaled: Scaled, part: Part) -> Tensor:
    return scaled.sample(part, 10_000, generator_for(0, scaled.device))


def features_per_output(scaled: Scaled) -> int:
    """As many as a dense solve affords, and the rows support."""
    return max(1, min(MAX_COLUMNS // 2, len(scaled) // 10) // scaled.problem.outputs)
