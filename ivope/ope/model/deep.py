"""The change of many continuous columns: a location and a scale from a residual network that grows while it pays."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from ivope import progress
from ivope.nn.density import least_squares
from ivope.nn.ensemble import Rows
from ivope.nn.optimizers import Soap
from ivope.numerics.sampling import row_sampler, spread_rows
from ivope.numerics.threads import threads_for

WIDTHS, WIDE_ROWS = (64, 128), 20_000  # of a network, below and from so many rows
RATE = 0.012
# The residual blocks of each round, and its share of the steps.
ROUNDS = (2, 0.025), (3, 0.06), (4, 0.18), (5, 0.735)
PAYING_GAIN = 0.03  # in held-out log-likelihood for each column, which is about the share by which errors fell
SETTLED_STEPS = 200  # a shorter round need only gain in proportion
# A round leaves at most this share of the model's own squared error, and all of the real noise.
OWN_ERROR_LEFT = 0.7
BEST_PREDICTED = 0.15  # the share of rows whose scale bounds a noise that is the same everywhere
CHECK_ROWS = 6000
LOG_SCALES = -7.0, 3.0


class Round(NamedTuple):
    """The networks after a round of training, and how they do on held-out rows, column by column.

    Attributes:
        layers: `[members, inputs, outputs]` each. The last gives the locations and the log scales.
        loss, error: the mean negative log-likelihood and absolute error.
        noise: `[rows, columns]`, the errors over their scales, shrunk to the part that members share.
        floor: the scale of the best-predicted rows.
    """

    layers: list[Tensor]
    loss: Tensor
    error: Tensor
    noise: Tensor
    floor: Tensor

    @classmethod
    def of(cls, layers: list[Tensor], inputs: Tensor, targets: Tensor) -> "Round":
        location, log_scale = _outputs(layers, inputs)
        # Member m - 1 was kept from the same rows, unless the log is long enough for that not to matter.
        other = _outputs([layer.roll(1, 0) for layer in layers], inputs)[0]
        one, two = (((targets - own) / log_scale.exp()).flatten(0, 1).nan_to_num(1e3) for own in (location, other))
        log_scale, first, second = log_scale.flatten(0, 1), one.clamp(-5, 5), two.clamp(-5, 5)
        shared = (2 * (first * second).mean(0) / (first**2 + second**2).mean(0).clamp(min=1e-30)).clamp(0, 1)
        loss = (one.abs().clamp(max=20) + log_scale).mean(0).nan_to_num(1e3)
        floor = log_scale.quantile(BEST_PREDICTED, 0).exp()
        return cls(layers, loss, (targets - location).abs().mean((0, 1)), one * shared.sqrt(), floor)


@dataclass(frozen=True, eq=False)
class DeepChange:
    """change = [inputs, 1] @ linear + size * (location + scale * noise), the noise being a held-out row's.

    Held-out errors are real noise plus the model's own, and drawing its own would shake a robot off its feet. Real
    noise is shared by the members, and either outlasts more training or shows in the best-predicted rows.

    Attributes:
        networks: the layers of a round, and a mask of the columns for which it was the best. Other columns are linear.
        lasting, floor: for each column, draws use `lasting` times the scale, or up to `floor` if that is more.
    """

    linear: Tensor
    size: Tensor
    networks: list[tuple[list[Tensor], Tensor]]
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
        rounds = _grow(replace(rows, inputs=inputs, targets=targets.div_(size)), steps, batch, generator)

        _, *judged = zip(*rounds, strict=True)
        loss, error, noise, floor = map(torch.stack, judged)
        best, columns = loss.argmin(0), torch.arange(len(size), device=size.device)
        fall = (error[-2] / error[-1].clamp(min=1e-30)).square()
        lasting = ((1 - OWN_ERROR_LEFT * fall) / (1 - OWN_ERROR_LEFT)).clamp(0, 1).sqrt()
        networks = [(own.layers, best == index) for index, own in enumerate(rounds) if index and (best == index).any()]
        lasting = lasting.where(best == len(rounds) - 1, 1.0)
        return cls(linear, size, networks, noise[best, :, columns].T.contiguous(), lasting, floor[best, columns])

    def draw(self, inputs: Tensor, generator: torch.Generator) -> Tensor:
        """`[members, n, inputs]` to `[members, n, columns]`."""
        inputs = functional.pad(inputs, (0, 1), value=1.0)
        noise = self.noise[torch.randint(len(self.noise), inputs.shape[:2], generator=generator, device=inputs.device)]
        for layers, columns in self.networks:
            location, log_scale = _outputs(layers, inputs)
            scale = torch.maximum(self.lasting * log_scale.exp(), torch.minimum(log_scale.exp(), self.floor))
            noise = torch.where(columns, location + scale * noise, noise)
        return inputs @ self.linear + self.size * noise


def _grow(rows: Rows, steps: int, batch: int, generator: torch.Generator) -> list[Round]:
    """Rounds, each deeper and longer than the last, until one does not pay. The first predicts nothing."""
    held = [rows.held_out(member) for member in range(rows.members)]
    draws = [row_sampler(rows.weight * (~mask | mask.all()) + 1e-30, generator) for mask in held]
    checks = [((own := rows.fold == member) | ~own.any()).nonzero()[:, 0] for member in range(rows.members)]
    count = min(CHECK_ROWS, *map(len, checks))
    check = torch.stack([own[spread_rows(len(own), count)] for own in checks])

    width = WIDTHS[len(rows.fold) >= WIDE_ROWS]

    def layer(inputs: int, outputs: int, gain: float) -> Tensor:
        shape = rows.members, inputs, outputs
        return torch.randn(shape, generator=generator, device=generator.device) * gain / math.sqrt(inputs)

    layers = [layer(rows.inputs.shape[1], width, 1), layer(width, 2 * rows.targets.shape[1], 0)]
    rounds = [Round.of(layers, rows.inputs[check], rows.targets[check])]
    for index, (blocks, share) in enumerate(ROUNDS):
        added = [layer(width, width, 0.1 if index else 0.5) for _ in range(blocks + 2 - len(layers))]
        layers, length = [own.clone() for own in (*layers[:-1], *added, layers[-1])], max(2, round(steps * share))
        _train(layers, rows.inputs, rows.targets, draws, length, batch)
        least = torch.stack([own.loss for own in rounds]).amin(0)
        rounds.append(Round.of(layers, rows.inputs[check], rows.targets[check]))
        if index and not (least - rounds[-1].loss).clamp(min=0).mean() > PAYING_GAIN * min(1, length / SETTLED_STEPS):
            break
    return rounds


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
    with threads_for(len(layers[0]) * batch * layers[1][0].numel()):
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
