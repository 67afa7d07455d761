"""A conditional density: a linear prediction, plus a mixture of Gaussians from a network (Bishop 1994)."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor
from torch.nn import functional

from ivope.iv.centres import k_means
from ivope.iv.ensemble import Rows, train
from ivope.iv.networks import Networks
from ivope.iv.whitening import MAX_DIMENSIONS, chunks, spread_rows


@dataclass(frozen=True)
class Mixture:
    """Reads a network's outputs `[.., components * (1 + 2 size)]` as a mixture with diagonal covariances."""

    components: int
    size: int
    least_spread: float

    def parts(self, outputs: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Logits `[.., components]`, then means and raw spreads `[.., components, size]`."""
        block = self.components * self.size
        logits, means, spreads = outputs.split((self.components, block, block), -1)
        return logits, means.unflatten(-1, (self.components, -1)), spreads.unflatten(-1, (self.components, -1))

    def spread(self, raw: Tensor) -> Tensor:
        return raw.clamp(-20, 3).exp() + self.least_spread

    def surprise(self, outputs: Tensor, targets: Tensor) -> Tensor:
        """The negative log density, up to a constant."""
        logits, means, raw = self.parts(outputs)
        spreads = self.spread(raw)
        each = (0.5 * ((targets[..., None, :] - means) / spreads).square() + spreads.log()).sum(-1)
        return logits.logsumexp(-1) - (logits - each).logsumexp(-1)

    def draw(self, outputs: Tensor, generator: torch.Generator) -> Tensor:
        logits, means, raw = self.parts(outputs)
        running = (logits - logits.amax(-1, keepdim=True)).exp_().cumsum(-1)
        place = torch.rand(running[..., :1].shape, generator=generator, device=outputs.device) * running[..., -1:]
        chosen = torch.searchsorted(running, place).clamp_(max=self.components - 1)
        index = chosen[..., None].expand(*chosen.shape, self.size)
        mean, spread = means.gather(-2, index)[..., 0, :], self.spread(raw.gather(-2, index)[..., 0, :])
        return mean + spread * torch.randn(mean.shape, generator=generator, device=outputs.device)


@dataclass(frozen=True, eq=False)
class Density:
    """targets = [1, leading inputs] @ linear + noise @ basis, with the noise drawn from each member's mixture."""

    networks: Networks
    mixture: Mixture
    linear: Tensor
    basis: Tensor

    @classmethod
    def fit(
        cls,
        rows: Rows,
        linear_inputs: int,
        label: str,
        *,
        members: int,
        hidden: tuple[int, ...],
        steps: int,
        least_spread: float,
        generator: torch.Generator,
        components: int = 4,
    ) -> "Density":
        """`least_spread` is relative to the spread that the linear prediction leaves."""
        sample = spread_rows(len(rows.inputs), min(50_000, 2**24 // rows.targets.shape[1]))
        inputs = functional.pad(rows.inputs[sample, :linear_inputs], (1, 0), value=1.0).double()
        targets = rows.targets[sample].double()
        ridge = 1e-9 * len(inputs) * torch.eye(inputs.shape[1], device=inputs.device)
        linear = torch.cholesky_solve(inputs.T @ targets, torch.linalg.cholesky(inputs.T @ inputs + ridge))
        encoder, basis = _noise_axes(targets - inputs @ linear, targets.std(0, correction=0))

        mixture = Mixture(components, len(basis), least_spread)
        unfitted = cls(Networks([]), mixture, linear.float(), basis.float())
        parts = chunks(len(rows.inputs), rows.targets.shape[1])
        noise = torch.cat([(rows.targets[p] - unfitted.trend(rows.inputs[p])) @ encoder.float() for p in parts])
        sizes = rows.inputs.shape[1], *hidden, components * (1 + 2 * len(basis))
        networks = Networks.new(members, sizes, generator)
        _, means, spreads = mixture.parts(networks.layers[-1].data[:, -1])
        for start in means:
            centres = k_means(noise[torch.randint(len(noise), (400,), generator=generator, device=noise.device)], components)
            start[: len(centres)] = centres
        spreads.fill_(-0.5)
        trained = train(networks, mixture.surprise, replace(rows, targets=noise), label, steps, generator)
        return replace(unfitted, networks=trained)

    def trend(self, inputs: Tensor) -> Tensor:
        return inputs[..., : len(self.linear) - 1] @ self.linear[1:] + self.linear[0]

    def draw(self, inputs: Tensor, generator: torch.Generator) -> Tensor:
        """`[members, n, inputs]` to `[members, n, targets]`."""
        return self.trend(inputs) + self.mixture.draw(self.networks(inputs), generator) @ self.basis

    def surprise(self, inputs: Tensor, targets: Tensor) -> Tensor:
        noise = (targets - self.trend(inputs)) @ torch.linalg.pinv(self.basis)
        return self.mixture.surprise(self.networks(inputs), noise)


def _noise_axes(residual: Tensor, spread: Tensor) -> tuple[Tensor, Tensor]:
    """Matrices from residuals to uncorrelated noise of about unit size, and back."""
    # The floor leaves alone a column that the linear prediction gets right up to rounding.
    scale = torch.maximum(residual.square().mean(0).sqrt(), 1e-3 * spread).clamp(min=1e-12)
    standard = (residual / scale)[: max(2000, 2**22 // residual.shape[1])]
    if residual.shape[1] > MAX_DIMENSIONS:
        _, sizes, axes = torch.svd_lowrank(standard, min(MAX_DIMENSIONS, len(standard)))
        variance = sizes.square() / len(standard)
    else:
        variance, axes = torch.linalg.eigh(standard.T @ standard / len(standard))
    keep = variance >= min(1e-4, float(variance.max()))
    axes, sizes = axes[:, keep], variance[keep].clamp(min=0.05).sqrt()
    return axes / sizes / scale[:, None], (axes * sizes * scale[:, None]).T
