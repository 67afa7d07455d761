"""A trained network's last layer, to be refitted on all rows."""

from dataclasses import dataclass

import torch
from torch import Tensor

from ivope.iv.features.dense import Features, orthonormal
from ivope.iv.fit import Fit
from ivope.iv.scaled import Part, Scaled, Sum
from ivope.iv.solvers.two_stage import Moments, Solution, moments
from ivope.numerics.chunks import Function
from ivope.numerics.sampling import generator_for


@dataclass(frozen=True, eq=False)
class LastLayer:
    """Changes to `function` that are linear in `features`. Ridges therefore pull towards the function as trained."""

    scaled: Scaled
    function: Function
    features: Features
    residual: Tensor

    @classmethod
    def of(cls, scaled: Scaled, function: Function, hidden: Function, most: int, whiten: bool) -> "LastLayer":
        """On at most `most` principal components of `hidden`."""
        features = orthonormal(hidden, typical_points(scaled, scaled.stencil[0]), most, whiten=whiten)
        return cls(scaled, function, features, scaled.residual(function))

    @torch.no_grad()
    def extended(self, learned: Function, most: int, novelty: float) -> Features:
        """These features, then at most `most` directions that `learned` adds to them, at `novelty` times their size.

        A stage-1 ridge then gives the added moments less weight.
        """
        features, sample = self.features, typical_points(self.scaled, self.scaled.instrument)
        known = features.times(features(sample).T @ learned(sample) / len(sample))
        new = orthonormal(lambda z: learned(z) - known(z), sample, most, 1e-4)
        # Both as one map of the two hidden layers.
        matrix, offset = novelty * new.matrix[:, 1:], novelty * new.offset[1:]
        joint = torch.block_diag(features.matrix, matrix)
        joint[: len(features.matrix), features.matrix.shape[1] :] = -known.matrix @ matrix
        offsets = torch.cat([features.offset, offset - known.offset @ matrix])
        return Features(lambda z: torch.cat([features.raw(z), learned(z)], 1), joint, offsets)

    def moments(self, instruments: Features, gram_weight: Tensor | None = None) -> Moments:
        return moments(self.scaled, self.features, instruments, self.residual, gram_weight)

    def changed(self, solution: Solution) -> Sum:
        return Sum(self.function, self.features.times(solution.coefficients))

    def fit(self, solution: Solution, instruments: Features, losses: list[float]) -> Fit:
        function = self.scaled.in_caller_units(self.changed(solution))
        return Fit(function, tuple(losses), solution.adjoint(self.scaled, instruments))


def typical_points(scaled: Scaled, part: Part) -> Tensor:
    return scaled.sample(part, 10_000, generator_for(0, scaled.device))
