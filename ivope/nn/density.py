"""A conditional density: a linear prediction, plus a mixture from each of several networks."""

from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional

from ivope.nn.ensemble import Rows, train
from ivope.nn.mixture import Mixture, settled_logits, straighten_jumps
from ivope.nn.networks import Networks, affine
from ivope.numerics.chunks import chunks, in_chunks
from ivope.numerics.compiled import side_by_side
from ivope.numerics.kmeans import k_means
from ivope.numerics.sampling import spawned, spread_rows
from ivope.numerics.threads import threads_for
from ivope.numerics.whitening import MAX_DIMENSIONS

SETTLING_ROWS = 200_000


@dataclass(frozen=True, eq=False)
class Density:
    """targets = [1, inputs] @ linear + noise @ basis, with the noise drawn from each member's mixture.

    A mixture's parameters are a network's outputs, plus those of the layer `skips` on the inputs.
    """

    networks: Networks
    skips: Tensor
    residuals: Tensor
    mixture: Mixture
    linear: Tensor
    basis: Tensor

    @classmethod
    def fit(
        cls,
        rows: Rows,
        resolution: Tensor,
        label: str,
        *,
        members: int,
        hidden: tuple[int, ...],
        steps: int,
        least_spread: float,
        generator: torch.Generator,
        in_rounds: bool = False,
    ) -> "Density":
        """Fits the mean first, and then splits it into components, so that each keeps one role for all inputs.

        Args:
            resolution: for each target, a difference too small to matter.
            least_spread: of a component, relative to the spread that the linear prediction leaves.
        """
        sample = spread_rows(len(rows.inputs), min(50_000, 2**23 // rows.targets.shape[1]))
        linear = least_squares(functional.pad(rows.inputs[sample], (1, 0), value=1.0), rows.targets[sample])
        rows = replace(rows, targets=rows.targets - _trend(linear, rows.inputs))
        encoder, basis = _leading_axes(rows.targets[sample], resolution)
        rows = replace(rows, targets=rows.targets @ encoder)

        means = Networks.new(members, (rows.inputs.shape[1], *hidden, len(basis)), generator)
        means = train(means, _distance, rows, f"{label}: means", steps // 4, generator, in_rounds=in_rounds)
        # Along these axes, what is noise is apart from what the inputs determine.
        errors = rows.targets - in_chunks(means.member(0), rows.inputs)
        surprises, errors = errors.square().sum(1), errors[sample]
        axes = torch.linalg.eigh((errors.T @ errors).double()).eigenvectors.float()
        sizes = (rows.targets[sample] @ axes).square().mean(0).sqrt().clamp(min=0.2)
        turn, basis = axes / sizes, (axes * sizes).T @ basis
        # Rare large jumps, such as a bounce, are drawn more often.
        boost = 1 + 0.5 * (surprises / surprises.mean().clamp(min=1e-30)).clamp(max=100)
        rows = replace(rows, targets=rows.targets @ turn, boost=boost)

        mixture = Mixture(5 if len(basis) <= 12 else 3 if len(basis) <= 32 else 2, len(basis), least_spread)
        networks = Networks([*means.layers[:-1], _split(means.layers[-1] @ turn, errors @ turn, mixture, generator)])
        networks = train(
            networks.copy(),
            mixture.surprise,
            rows,
            f"{label}: spreads",
            steps - steps // 4,
            generator,
            rate=0.005,
            in_rounds=in_rounds,
        )
        finish = partial(_finish, networks, mixture, rows, spawned(generator, members))
        at_once = 2 if linear.is_cpu and len(rows.fold) <= 2 * SETTLING_ROWS else 1  # a long log leaves little memory
        skips, residuals = zip(*side_by_side(finish, range(members), at_once), strict=True)
        return cls(networks, torch.stack(skips), torch.stack(residuals), mixture, linear, basis)

    def draw(self, inputs: Tensor, generator: torch.Generator) -> Tensor:
        """`[members, n, inputs]` to `[members, n, targets]`."""
        noise = self.mixture.draw(self._outputs(inputs), self.residuals, generator)
        return _trend(self.linear, inputs) + noise @ self.basis

    def surprise(self, inputs: Tensor, targets: Tensor) -> Tensor:
        noise = (targets - _trend(self.linear, inputs)) @ torch.linalg.pinv(self.basis)
        return self.mixture.surprise(self._outputs(inputs), noise)

    def _outputs(self, inputs: Tensor) -> Tensor:
        return self.networks(inputs).add_(affine(self.skips, inputs))


def least_squares(inputs: Tensor, targets: Tensor) -> Tensor:
    """Coefficients `[inputs, targets]`, with only the ridge that collinear inputs need."""
    gram = 1e-4 * torch.eye(inputs.shape[1], dtype=torch.float64, device=inputs.device)
    products = gram.new_zeros(inputs.shape[1], targets.shape[1])
    for part in chunks(*inputs.shape):
        own = inputs[part].double()
        gram += own.T @ own
        products += own.T @ targets[part].double()
    return torch.cholesky_solve(products, torch.linalg.cholesky(gram)).float()


@threads_for(0)
def _finish(
    networks: Networks, mixture: Mixture, rows: Rows, streams: list[torch.Generator], member: int
) -> tuple[Tensor, Tensor]:
    """Refits a member's last layer on all its rows, in place, and returns its skip layer and its residuals."""
    last = networks.layers[-1][member]
    skip = last.new_zeros(rows.inputs.shape[1] + 1, last.shape[1])
    own = (~rows.held_out(member) | rows.held_out(member).all()).nonzero()[:, 0]
    own = own[spread_rows(len(own), min(SETTLING_ROWS, 2**25 // last.shape[1]))]
    inputs, targets = functional.pad(rows.inputs[own], (0, 1), value=1.0), rows.targets[own]
    hidden = functional.pad(in_chunks(networks.member(member).hidden, rows.inputs[own]), (0, 1), value=1.0)
    some = spread_rows(len(own), 60_000)
    straighten_jumps(mixture, hidden[some] @ last, inputs[some], targets[some], last, skip)
    parts = chunks(len(own), 8 * last.shape[1])
    misfits = torch.cat([mixture.misfits(hidden[part] @ last + inputs[part] @ skip, targets[part]) for part in parts])
    logits = mixture.parts(last)[0]
    logits.copy_(settled_logits(logits.clone(), hidden, misfits.T.contiguous(), rows.weight[own]))
    some = spread_rows(len(own), 30_000)
    outputs = hidden[some] @ last + inputs[some] @ skip
    return skip, mixture.residuals(outputs, targets[some], rows.weight[own][some], streams[member])


def _leading_axes(residual: Tensor, resolution: Tensor) -> tuple[Tensor, Tensor]:
    """Matrices from residuals to at most `MAX_DIMENSIONS` coordinates of about unit size, and back."""
    # A column that the linear prediction gets right, up to rounding, takes no part.
    scale = residual.square().mean(0).sqrt()
    varies = (scale > resolution) | (torch.arange(len(scale), device=scale.device) == (scale - resolution).argmax())
    scale = torch.maximum(scale, resolution).clamp(min=1e-20)
    axes = torch.eye(len(scale), device=scale.device)[:, varies] if varies.sum() <= MAX_DIMENSIONS else None
    if axes is None:
        standard = (residual / scale * varies)[spread_rows(len(residual), max(500, 2**21 // len(scale)))]
        _, sizes, directions = torch.linalg.svd(standard, full_matrices=False)
        sizes = (sizes[:MAX_DIMENSIONS] / len(standard) ** 0.5).clamp(min=0.2)
        axes = directions[:MAX_DIMENSIONS].T
        return axes / sizes / scale[:, None], (axes * sizes * scale[:, None]).T
    return axes / scale[:, None], (axes * scale[:, None]).T


def _distance(outputs: Tensor, targets: Tensor) -> Tensor:
    """Squared error for small errors, and less for jumps, which are left to a component of their own."""
    return (outputs - targets).square().sum(2).div(outputs.shape[2]).log1p()


def _trend(linear: Tensor, inputs: Tensor) -> Tensor:
    return inputs @ linear[1:] + linear[0]


def _split(mean_layer: Tensor, errors: Tensor, mixture: Mixture, generator: torch.Generator) -> Tensor:
    """A mixture's last layer, whose components are the mean moved to the centres of its errors."""
    layer = mean_layer.new_zeros(*mean_layer.shape[:2], mixture.components * (1 + 2 * mixture.size))
    _, means, spreads = mixture.parts(layer)
    means += mean_layer[:, :, None]
    spreads[:, -1] = (0.7 * errors.square().mean(0).sqrt() + mixture.least_spread).log()
    for biases in means[:, -1]:
        picks = torch.randint(len(errors), (400,), generator=generator, device=errors.device)
        centres = k_means(errors[picks], mixture.components)
        biases[: len(centres)] += centres
    return layer
