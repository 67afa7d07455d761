"""The change of many continuous columns: a location and a scale from a residual network that grows while it pays."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from ivope import progress
from ivope.nn.density import least_squares
from ivope.nn.ensemble import Rows
from ivope.nn.optimizers import Soap
from ivope.numerics.sampling import row_sampler, spread_rows
from ivope.numerics.threads import threads_for

WIDTH = 128
RATE = 0.012
# The residual blocks of each round, and its share of the steps.
ROUNDS = (2, 1 / 60), (3, 3 / 60), (4, 11 / 60), (5, 45 / 60)
PAYING_GAIN = 0.03  # in held-out log-likelihood for each column, which is about the share by which errors fell
# A round leaves at most this share of the model's own squared error, and all of the real noise.
OWN_ERROR_LEFT = 0.7
BEST_PREDICTED = 0.15  # the share of rows whose scale bounds a noise that is the same everywhere
CHECK_ROWS = 6000
LOG_SCALES = -7.0, 3.0


@dataclass(frozen=True, eq=False)
class DeepChange:
    """change = [inputs, 1] @ linear + size * (location + scale * noise), the noise being a logged row's.

    Errors on held-out rows are real noise plus the model's own, and drawing its own would shake a robot off its feet.
    Real noise is shared by the members, and either outlasts more training or shows in the best-predicted rows.

    Attributes:
        layers: `[members, inputs, outputs]` each. The last gives the locations and the log scales.
        noise: `[rows, columns]`, held-out errors over their scales, shrunk to the part that members share.
        lasting, floor: for each column, draws use `lasting` times the scale, or up to `floor` if that is more.
    """

    linear: Tensor
    size: Tensor
    layers: list[Tensor]
    noise: Tensor
    lasting: Tensor
    floor: Tensor

    @classmethod
    def fit(cls, rows: Rows, resolution: Tensor, steps: int, batch: int, generator: torch.Generator) -> "DeepChange":
        """`resolution` is, for each column, a difference too small to matter."""
        inputs = functional.pad(rows.inputs, (0, 1), value=1.0)
        linear = least_squares(inputs, rows.targets)
        targets = rows.targets - inputs @ linear
        size = torch.maximum(targets.abs().mean(0), resolution).clamp(min=1e-20)
        targets /= size
        held = [rows.held_out(member) for member in range(rows.members)]
        draws = [row_sampler(rows.weight * (~mask | mask.all()) + 1e-30, generator) for mask in held]
        checks = [((own := rows.fold == member) | ~own.any()).nonzero()[:, 0] for member in range(rows.members)]
        count = min(CHECK_ROWS, *map(len, checks))
        check = torch.stack([own[spread_rows(len(own), count)] for own in checks])

        def judged(layers: list[Tensor]) -> tuple[Tensor, Tensor, Tensor]:
            """On held-out rows: each column's loss and mean absolute error, and the errors over their scales."""
            location, log_scale = _outputs(layers, inputs[check])
            errors = (targets[check] - location).flatten(0, 1)
            log_scale = log_scale.flatten(0, 1)
            scaled = errors / log_scale.exp()
            return (scaled.abs().clamp(max=20) + log_scale).mean(0), errors.abs().mean(0), scaled

        def layer(inputs: int, outputs: int, gain: float) -> Tensor:
            shape = rows.members, inputs, outputs
            return torch.randn(shape, generator=generator, device=generator.device) * gain / math.sqrt(inputs)

        layers = [layer(inputs.shape[1], WIDTH, 1), layer(WIDTH, 2 * targets.shape[1], 0)]
        loss, error, noise = judged(layers)
        plain, real = (loss, noise), torch.ones_like(loss)
        for index, (blocks, share) in enumerate(ROUNDS):
            added = [layer(WIDTH, WIDTH, 0.1 if index else 0.5) for _ in range(blocks + 2 - len(layers))]
            grown = [own.clone() for own in (*layers[:-1], *added, layers[-1])]
            _train(grown, inputs, targets, draws, max(4, round(steps * share)), batch)
            new_loss, new_error, new_noise = judged(grown)
            gain = (loss - new_loss).nan_to_num(-1.0)
            if gain.mean() > 0 or not index:
                left = (error / new_error.clamp(min=1e-30)).square()
                real = ((1 - OWN_ERROR_LEFT * left) / (1 - OWN_ERROR_LEFT)).clamp(0, 1)
                layers, loss, error, noise = grown, new_loss, new_error, new_noise
            if index and not gain.clamp(min=0).mean() > PAYING_GAIN:
                real = torch.ones_like(loss)
                break
        helped = loss < plain[0]  # any other column is left linear
        layers[-1] *= helped.repeat(2)
        noise = torch.where(helped, noise, plain[1])
        # Member m - 1 was kept from the same rows, unless the log is long enough for that not to matter.
        location, log_scale = _outputs(layers, inputs[check])
        other = _outputs([layer.roll(1, 0) for layer in layers], inputs[check])[0]
        one, two = (((targets[check] - own) / log_scale.exp()).flatten(0, 1).clamp(-5, 5) for own in (location, other))
        shared = (2 * (one * two).mean(0) / (one**2 + two**2).mean(0).clamp(min=1e-30)).clamp(0, 1)
        floor = log_scale.flatten(0, 1).quantile(BEST_PREDICTED, 0).exp()
        return cls(linear, size, layers, noise * shared.sqrt(), real.sqrt(), floor)

    def draw(self, inputs: Tensor, generator: torch.Generator) -> Tensor:
        """`[members, n, inputs]` to `[members, n, columns]`."""
        inputs = functional.pad(inputs, (0, 1), value=1.0)
        location, log_scale = _outputs(self.layers, inputs)
        donors = torch.randint(len(self.noise), inputs.shape[:2], generator=generator, device=inputs.device)
        scale = torch.maximum(self.lasting * log_scale.exp(), torch.minimum(log_scale.exp(), self.floor))
        return inputs @ self.linear + self.size * (location + scale * self.noise[donors])


def _outputs(layers: list[Tensor], inputs: Tensor) -> tuple[Tensor, Tensor]:
    hidden = functional.silu(torch.bmm(inputs, layers[0]))
    for layer in layers[1:-1]:
        hidden = hidden + functional.silu(torch.bmm(hidden, layer))
    location, log_scale = torch.bmm(hidden, layers[-1]).float().chunk(2, 2)
    return location, log_scale.clamp(*LOG_SCALES)


def _train(
    layers: list[Tensor], inputs: Tensor, targets: Tensor, draws: list[Callable[[int], Tensor]], steps: int, batch: int
) -> None:
    """Steps on the Laplace likelihood, in place.

    Each term is weighted by the root of its scale (Seitzer et al. 2022). Otherwise the network calls hard rows, such
    as a foot's landing, noise, and stops learning them.
    """
    precision = torch.bfloat16 if _has_bfloat16(inputs.device) else torch.float32
    optimizer = Soap([layer.requires_grad_() for layer in layers], RATE, steps, refresh=100)
    waiting: list[Tensor] = []
    with threads_for(len(layers[0]) * batch * WIDTH**2):
        for _ in progress.steps("learning the transitions", steps):
            waiting = waiting or list(torch.stack([draw(64 * batch) for draw in draws]).split(batch, 1))
            rows = waiting.pop()
            location, log_scale = _outputs([layer.to(precision) for layer in layers], inputs[rows].to(precision))
            loss = (targets[rows] - location).abs() * (-log_scale).exp() + log_scale
            optimizer.descend((loss * (log_scale.detach() / 2).exp()).mean())
    for layer in layers:
        layer.requires_grad_(False)


def _has_bfloat16(device: torch.device) -> bool:
    if device.type == "cuda":
        return False  # products this small take no longer than their launch
    return torch.cpu._is_avx512_bf16_supported() or torch.cpu._is_amx_tile_supported()
