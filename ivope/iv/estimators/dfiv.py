"""Deep feature IV (Xu et al. 2021): two-stage ridge regression on learned features.

Both stages' weights have closed forms, and each network's gradient is taken through them.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor
from torch.nn import functional

from ivope.iv.features.last_layer import LastLayer
from ivope.iv.fit import Fit
from ivope.iv.scaled import Batch, Scaled, batches
from ivope.iv.solvers.temporal import loss_curves
from ivope.iv.solvers.training import NetworkEstimator
from ivope.iv.solvers.two_stage import solve
from ivope.nn.networks import Networks
from ivope.nn.optimizers import Soap

# A training step works on this many directions among the outputs. The closing solve works on all.
OUTPUT_RANK = 3


@dataclass(frozen=True, kw_only=True)
class DFIV(NetworkEstimator):
    """A warm start, two-stage steps on both networks, then both stages solved on all rows.

    Attributes:
        stage_batch, stage_rate: for two-stage steps.
        stage1_updates: updates of the instrument network for each two-stage update of the treatment network.
        ridge1, ridge2: each stage's penalty in the closing solve, on standardised features.
        novelty: the size of the instrument network's further features there, beside the treatment network's own.
        instrument_network: as `treatment_network`, for z.
    """

    name: ClassVar[str] = "dfiv"

    stage_batch: int = 2048
    stage_rate: float = 3e-4
    stage1_updates: int = 2
    ridge1: float | None = None
    ridge2: float | None = None
    novelty: float = 0.01
    instrument_network: torch.nn.Module | None = None

    def _fit_scaled(self, problems: Sequence[Scaled], generator: torch.Generator, seed: int) -> list[Fit]:
        start = self.started(problems, generator)
        treatment, instrument = start.networks, start.second(self.width, generator, self.instrument_network)
        stage1 = Soap(instrument.layers[:-1], self.rate / 3, start.rounds * self.stage1_updates)
        stage2, losses = Soap(treatment.layers, self.stage_rate if start.warm else self.rate / 3, start.rounds), []
        stream = batches(
            start.problems, min(self.stage_batch, len(problems[0]) // (2 if start.plain else 1)), generator
        )
        for _ in start.steps("two-stage steps"):
            batch = next(stream)
            x = _treatment_features(treatment, batch)
            for _ in range(self.stage1_updates):
                stage1.descend(_ridge(_instrument_features(instrument, batch), x.detach())[1].sum())
            with torch.no_grad():
                z = _instrument_features(instrument, batch)
            predicted, _ = _ridge(z, x)
            # Column 0 is the network's own residual, so the ridge pulls towards its last layer.
            _, loss = _ridge(predicted[..., 1:], predicted[..., :1])
            stage2.descend(loss.sum())
            losses.append(loss.detach())

        fits = []
        for index, (scaled, curve) in enumerate(zip(problems, loss_curves(losses, len(problems)), strict=True)):
            last = LastLayer.of(scaled, treatment.member(index))
            instruments = last.instruments(instrument.member(index), self.novelty)
            sums = last.moments(instruments)
            solution = solve(sums, scaled.problem.outputs, *start.ridges(sums, last.residual, self.ridge1, self.ridge2))
            fits.append(last.fit(solution, instruments, [*curve, solution.losses[-1]]))
        return fits


def _ridge(inputs: Tensor, outputs: Tensor, penalty: float = 1e-4) -> tuple[Tensor, Tensor]:
    """For `[members, n, ..]`: the ridge regression's predictions, and each member's loss at its optimum."""
    gram, cross = (inputs.mT @ inputs).double(), (inputs.mT @ outputs).double()
    # Relative to each column's size, since a Cholesky factor of float32 products needs that.
    diagonal = penalty * gram.diagonal(dim1=1, dim2=2).detach() + 1e-7 * inputs.shape[1]
    weights = torch.cholesky_solve(cross, torch.linalg.cholesky_ex(gram + torch.diag_embed(diagonal)).L)
    loss = outputs.square().sum((1, 2)) - (weights * cross).sum((1, 2))
    return inputs @ weights.float(), loss / inputs.shape[1]


def _by_output(hidden: Tensor, coefficients: Tensor) -> Tensor:
    """Each feature, and a constant, times each coefficient: `[members, n, rank * (width + 1)]`."""
    outputs = coefficients.shape[2]
    if outputs > OUTPUT_RANK:
        places = (torch.arange(outputs, device=hidden.device)[:, None] + 0.5) * (torch.pi / outputs)
        coefficients = coefficients @ torch.cos(places * torch.arange(OUTPUT_RANK, device=hidden.device))
    return (coefficients[..., None] * functional.pad(hidden, (1, 0), value=1.0)[:, :, None]).flatten(2)


def _instrument_features(instrument: Networks, batch: Batch) -> Tensor:
    return _by_output(instrument.hidden(batch.instrument.points), batch.instrument.coefficients)


def _treatment_features(treatment: Networks, batch: Batch) -> Tensor:
    """The residual, then the stencil of the last hidden layer."""
    hidden = [treatment.hidden(part.points) for part in batch.stencil]
    terms = list(zip(hidden, batch.stencil, strict=True))
    residual = batch.y - sum((treatment.head(h) * part.coefficients).sum(2) for h, part in terms)
    features = torch.stack([_by_output(h, part.coefficients) for h, part in terms]).sum(0)
    return torch.cat([residual[..., None], features], 2)
