"""A mixture whose parameters are a network's outputs (Bishop 1994), and exact updates of its last layer."""

from dataclasses import dataclass

import torch
from torch import Tensor

from ivope.numerics.sampling import row_sampler, spread_rows

# Components are fitted as Student's t, so that one surprising row cannot wreck a sharp fit.
FREEDOM = 12
RESIDUALS = 4096  # kept for each component
LARGEST_RESIDUAL = 12


@dataclass(frozen=True)
class Mixture:
    """Reads outputs `[.., components * (1 + 2 size)]` as a mixture with diagonal scales."""

    components: int
    size: int
    least_spread: float

    def parts(self, outputs: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Views of the logits `[.., components]`, and of the means and log spreads `[.., components, size]`."""
        block = self.components * self.size
        logits, means, spreads = outputs.split((self.components, block, block), -1)
        return logits, means.unflatten(-1, (self.components, -1)), spreads.unflatten(-1, (self.components, -1))

    def spread(self, raw: Tensor) -> Tensor:
        return raw.clamp(-20, 3).exp() + self.least_spread

    def misfits(self, outputs: Tensor, targets: Tensor) -> Tensor:
        """Each component's negative log density, up to a constant."""
        return self._across(outputs, targets)[1].mT

    def surprise(self, outputs: Tensor, targets: Tensor) -> Tensor:
        """The mixture's negative log density, up to a constant."""
        logits, misfits = self._across(outputs, targets)
        return -(logits.log_softmax(-2) - misfits).logsumexp(-2)

    def _across(self, outputs: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
        """Logits and misfits `[.., components, n]`. With the rows last, the arithmetic is several times as fast."""
        block = self.components * self.size
        logits, *others = outputs.mT.contiguous().split((self.components, block, block), -2)
        means, raw = (part.unflatten(-2, (self.components, -1)) for part in others)
        spreads = self.spread(raw)
        distance = ((targets.mT.contiguous()[..., None, :, :] - means) / spreads).square().sum(-2)
        return logits, (FREEDOM + self.size) / 2 * (distance / FREEDOM).log1p() + spreads.log().sum(-2)

    def draw(self, outputs: Tensor, residuals: Tensor, generator: torch.Generator) -> Tensor:
        """Draws for `[members, n, outputs]`: a component's mean, plus its spread times one of its `residuals`."""
        logits, means, raw = self.parts(outputs)
        running = (logits - logits.amax(-1, keepdim=True)).exp_().cumsum(-1)
        place = torch.rand(running[..., :1].shape, generator=generator, device=outputs.device) * running[..., -1:]
        chosen = torch.searchsorted(running, place).clamp_(max=self.components - 1)
        index = chosen[..., None].expand(*chosen.shape, self.size)
        mean, raw = (part.gather(-2, index)[..., 0, :] for part in (means, raw))
        donor = torch.randint(RESIDUALS, chosen.shape[:2], generator=generator, device=outputs.device)
        member = torch.arange(len(outputs), device=outputs.device)[:, None]
        return mean + self.spread(raw) * residuals[member, chosen[..., 0], donor]

    def residuals(self, outputs: Tensor, targets: Tensor, weight: Tensor, generator: torch.Generator) -> Tensor:
        """A sample of each component's own rows, standardised and sorted, `[components, RESIDUALS, size]`.

        Unlike Gaussian draws these keep the mean, the skew and the tails of the rows.
        """
        logits, means, raw = self.parts(outputs)
        shares = (logits - self.misfits(outputs, targets)).softmax(1) * weight[:, None] + 1e-30
        standard = ((targets[:, None] - means) / self.spread(raw)).clamp(-LARGEST_RESIDUAL, LARGEST_RESIDUAL)
        pools = []
        for share, own in zip(shares.T, standard.transpose(0, 1), strict=True):
            pool = own[row_sampler(share, generator)(RESIDUALS)]
            pool += share @ own / share.sum() - pool.mean(0)
            pools.append(pool[pool[:, -1].argsort()])
        return torch.stack(pools)


def straighten_jumps(
    mixture: Mixture, outputs: Tensor, inputs: Tensor, targets: Tensor, last: Tensor, skip: Tensor
) -> None:
    """Makes a component linear in `inputs`, where that fits its rows far better. Changes `last` and `skip` in place.

    A bounce or a reset is often linear, but too steep and too rare for gradient steps to learn.
    """
    owner = (outputs[:, : mixture.components] - mixture.misfits(outputs, targets)).argmax(1)
    for component in range(mixture.components):
        rows = (owner == component).nonzero()[:, 0]
        rows = rows[spread_rows(len(rows), 4000)]
        if len(rows) < 4 * inputs.shape[1]:
            continue
        x, y = inputs[rows].double(), targets[rows].double()
        weight = torch.ones_like(y[:, :1])
        for _ in range(6):  # reweighted, as a few rows belong to other components
            gram = x.T @ (weight * x) + 1e-8 * torch.eye(x.shape[1], device=x.device)
            linear = torch.linalg.solve(gram, x.T @ (weight * y))
            errors = (y - x @ linear).norm(dim=1, keepdim=True)
            weight = 1 / (1 + (errors / (2 * errors.median() + 1e-9)) ** 2)
        before = (y - mixture.parts(outputs[rows])[1][:, component]).norm(dim=1).median()
        if errors.median() + 4 * mixture.least_spread < 0.2 * before:
            for part in mixture.parts(last)[1:]:
                part[:, component] = 0
            _, means, spreads = mixture.parts(skip)
            means[:, component] = linear
            spreads[-1, component] = (1.5 * (y - x @ linear).abs().median(0).values + 1e-6).log()


def settled_logits(layer: Tensor, hidden: Tensor, misfits: Tensor, weight: Tensor, ridge: float = 3.0) -> Tensor:
    """Newton steps on the logits' layer `[width, K]`, for `hidden` `[n, width]` and `misfits` `[K, n]`.

    Sharp components take nearly all of the gradient, which leaves their weights noisy. Long rollouts add that noise up.
    """

    def loss(layer: Tensor) -> float:
        logits = layer.T @ hidden.T
        return float(weight.double() @ (logits.logsumexp(0) - (logits - misfits).logsumexp(0)).double())

    start, some, least = layer, spread_rows(len(hidden), 10_000), loss(layer)
    for _ in range(3):
        logits = layer.T @ hidden.T
        chance = logits.softmax(0)
        gradient = ((chance - (logits - misfits).softmax(0)) * weight) @ hidden + ridge * (layer - start).T
        sample = hidden[some] * (weight[some, None] * len(hidden) / len(some)).sqrt()
        # The floor keeps products from becoming denormal, which is slow.
        spread = (chance.T[some, :, None].clamp(min=1e-10) * sample[:, None]).flatten(1)
        hessian = (torch.block_diag(*(spread.T @ sample).split(sample.shape[1])) - spread.T @ spread).double()
        hessian.diagonal().add_(ridge + 1e-6 * hessian.diagonal().sum())
        step = torch.linalg.solve(hessian, gradient.double().flatten()).view(len(chance), -1).T.float()
        for size in (1.0, 0.3, 0.1):
            if (value := loss(layer - size * step)) < least:
                layer, least = layer - size * step, value
                break
    return layer
