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
from ivope.numerics.compiled import side_by_side
from ivope.numerics.sampling import row_sampler, spawned, spread_rows, taken
from ivope.numerics.threads import threads_for

WIDTHS, WIDE_ROWS = (64, 128), 20_000  # of a network, below and from so many rows
RATE = 0.012
APART_BATCH = 1024
# The residual blocks of each round, and its share of the steps.
ROUNDS = (2, 0.025), (3, 0.06), (4, 0.18), (5, 0.735)
PAYING_GAIN = 0.03  # in held-out log-likelihood for each column, which is about the share by which errors fell
SETTLED_STEPS = 200  # a shorter round need only gain in proportion
OWN_ERROR_LEFT = 0.85  # a round leaves at most this share of the model's own squared error, and all of the real noise
CHECK_ROWS = 6000
LOG_SCALES = -7.0, 3.0
RESTING_SHARE = 0.3  # a column that is exactly at rest in so many rows has a chance of that, beside its density


class Hurdle(NamedTuple):
    """The columns that are often exactly at rest, such as a contact force, and their log odds of moving."""

    columns: Tensor
    prior: Tensor

    def moved(self, targets: Tensor) -> Tensor:
        """1 or 0, from targets that are NaN at rest."""
        return 1.0 - targets.index_select(-1, self.columns).isnan().float()


class Outputs(NamedTuple):
    """`[members, n, columns]` each, but `logit` is for the columns of a `Hurdle` alone."""

    location: Tensor
    log_scale: Tensor
    logit: Tensor

    @classmethod
    def of(cls, layers: list[Tensor], inputs: Tensor, hurdle: Hurdle) -> "Outputs":
        hidden = functional.silu(torch.bmm(inputs, layers[0]))
        for layer in layers[1:-1]:
            hidden = hidden + functional.silu(torch.bmm(hidden, layer))
        columns = (layers[-1].shape[2] - len(hurdle.prior)) // 2
        location, log_scale, logit = torch.bmm(hidden, layers[-1]).split((columns, columns, len(hurdle.prior)), 2)
        return cls(location.float(), log_scale.float().clamp(*LOG_SCALES), logit + hurdle.prior)

    @torch.no_grad()
    def slopes(self, targets: Tensor, hurdle: Hurdle) -> "Outputs":
        """Of the negative log-likelihood. Autograd would take three times as many passes over these arrays.

        Each Laplace term is weighted by the root of its scale (Seitzer et al. 2022). Otherwise the network calls hard
        rows, such as a foot's landing, noise, and stops learning them.
        """
        error, root = self.location - targets, self.log_scale.mul(0.5).exp_()
        for_scale = root.sub(error.abs().div_(root)).nan_to_num_(0, 0, 0)
        for_location = error.nan_to_num_().sign_().div_(root)
        return Outputs(for_location, for_scale, self.logit.sigmoid() - hurdle.moved(targets))


class Round(NamedTuple):
    """The networks after a round of training, and how they do on held-out rows, column by column.

    Attributes:
        layers: `[members, inputs, outputs]` each.
        loss, error: the mean negative log-likelihood and absolute error.
        noise: `[rows, columns]`, the errors over their scales, shrunk to the part that members share.
    """

    layers: list[Tensor]
    loss: Tensor
    error: Tensor
    noise: Tensor

    @classmethod
    def of(cls, layers: list[Tensor], inputs: Tensor, targets: Tensor, hurdle: Hurdle) -> "Round":
        own = Outputs.of(layers, inputs, hurdle)
        # Member m - 1 was kept from the same rows, unless the log is long enough for that not to matter.
        other = Outputs.of([layer.roll(1, 0) for layer in layers], inputs, hurdle)
        moved, log_scale = ~targets.isnan().flatten(0, 1), own.log_scale.flatten(0, 1)
        one, two = (
            ((targets - each.location).flatten(0, 1) / log_scale.exp()).nan_to_num(1e3) * moved for each in (own, other)
        )
        first, second = one.clamp(-5, 5), two.clamp(-5, 5)
        shared = (2 * (first * second).mean(0) / (first**2 + second**2).mean(0).clamp(min=1e-30)).clamp(0, 1)
        loss = (one.abs().clamp(max=20) + log_scale * moved).mean(0)
        resting = functional.binary_cross_entropy_with_logits(own.logit, hurdle.moved(targets), reduction="none")
        loss[hurdle.columns] += resting.mean((0, 1))
        for column in hurdle.columns.tolist():  # rows at rest take the noise of those that moved
            if len(known := one[moved[:, column], column]):
                filler = known[torch.arange(len(one), device=one.device) % len(known)]
                one[:, column] = one[:, column].where(moved[:, column], filler)
        error = (targets - own.location).abs().nanmean((0, 1)).nan_to_num()
        return cls(layers, loss.nan_to_num(1e3), error, one * shared.sqrt())


@dataclass(frozen=True, eq=False)
class DeepChange:
    """change = [inputs, 1] @ linear + size * (location + scale * noise), the noise being a held-out row's.

    Only the error that members share is drawn. The rest shows as their disagreement, and would be counted twice.

    Attributes:
        networks: the layers of a round, and a mask of the columns for which it was the best. Other columns are linear.
        real: for each column, the least share of its error that can be real noise, given how it still fell. Drawing
            the rest trips up one robot, and leaving it out flatters another. So members draw from this share to all,
            and their disagreement shows how much a value depends on it.
        improving: whether most of the error may be the model's own.
    """

    linear: Tensor
    size: Tensor
    hurdle: Hurdle
    networks: list[tuple[list[Tensor], Tensor]]
    noise: Tensor
    real: Tensor
    improving: bool

    @classmethod
    def fit(cls, rows: Rows, resolution: Tensor, steps: int, batch: int, generator: torch.Generator) -> "DeepChange":
        """`resolution` is, for each column, a difference too small to matter. The targets are overwritten."""
        inputs = functional.pad(rows.inputs, (0, 1), value=1.0)
        linear, at_rest = least_squares(inputs, rows.targets), rows.targets == 0
        share = at_rest.sum(0) / len(at_rest)
        at_rest &= (resting := (share > RESTING_SHARE) & (share < 1))
        hurdle = Hurdle(resting.nonzero()[:, 0], -share[resting].logit())
        for column in hurdle.columns.tolist():
            moved = ~at_rest[:, column]
            first = 0 if moved.sum() > 20 * inputs.shape[1] else -1  # few rows give only a mean
            linear[:, column] = 0
            linear[first:, column] = least_squares(inputs[moved, first:], rows.targets[moved, column, None])[:, 0]
        targets = rows.targets.addmm_(inputs, linear, alpha=-1).masked_fill_(at_rest, math.nan)
        size = torch.maximum(targets.abs().nanmean(0), resolution).clamp(min=1e-20)
        rounds = _grow(replace(rows, inputs=inputs, targets=targets.div_(size)), hurdle, steps, batch, generator)

        _, *judged = zip(*rounds, strict=True)
        loss, error, noise = map(torch.stack, judged)
        best, columns = loss.argmin(0), torch.arange(len(size), device=size.device)
        fall = (error[-2] / error[-1].clamp(min=1e-30)).square()
        real = ((1 - OWN_ERROR_LEFT * fall) / (1 - OWN_ERROR_LEFT)).clamp(0, 1).where(best == len(rounds) - 1, 1.0)
        improving = bool(real[share <= share.min() + RESTING_SHARE].median() < 0.5)
        networks = [(own.layers, best == index) for index, own in enumerate(rounds) if index and (best == index).any()]
        return cls(linear, size, hurdle, networks, noise[best, :, columns].T.contiguous(), real.sqrt(), improving)

    def draw(self, inputs: Tensor, generator: torch.Generator) -> Tensor:
        """`[members, n, inputs]` to `[members, n, columns]`."""
        inputs = functional.pad(inputs, (0, 1), value=1.0)
        noise = self.noise[torch.randint(len(self.noise), inputs.shape[:2], generator=generator, device=inputs.device)]
        noise *= 1 - (1 - self.real) * torch.linspace(0, 1, len(noise), device=noise.device)[:, None, None]
        logit, resting = self.hurdle.prior, self.hurdle.columns
        for layers, columns in self.networks:
            own = Outputs.of(layers, inputs, self.hurdle)
            noise = torch.where(columns, own.location + own.log_scale.exp() * noise, noise)
            logit = torch.where(columns[resting], own.logit, logit)
        change = inputs @ self.linear + self.size * noise
        if len(resting):  # one draw serves the row, as columns such as one foot's forces come and go together
            place = torch.rand((*inputs.shape[:2], 1), generator=generator, device=inputs.device)
            change[..., resting] *= place < logit.sigmoid()
        return change


def _grow(rows: Rows, hurdle: Hurdle, steps: int, batch: int, generator: torch.Generator) -> list[Round]:
    """Rounds, each deeper and longer than the last, until one does not pay. The first predicts nothing."""
    held = [rows.held_out(member) for member in range(rows.members)]
    draws = [
        row_sampler(rows.weight * (~mask | mask.all()) + 1e-30, stream)
        for mask, stream in zip(held, spawned(generator, rows.members), strict=True)
    ]
    # Large members train on a thread each, since torch's own threads take too long to wake for each operation.
    apart = batch >= APART_BATCH and rows.inputs.is_cpu
    groups = [slice(member, member + 1) for member in range(rows.members)] if apart else [slice(None)]
    checks = [((own := rows.fold == member) | ~own.any()).nonzero()[:, 0] for member in range(rows.members)]
    count = min(CHECK_ROWS, *map(len, checks))
    check = torch.stack([own[spread_rows(len(own), count)] for own in checks])

    width = WIDTHS[len(rows.fold) >= WIDE_ROWS]

    def layer(inputs: int, outputs: int, gain: float) -> Tensor:
        shape = rows.members, inputs, outputs
        return torch.randn(shape, generator=generator, device=generator.device) * gain / math.sqrt(inputs)

    layers = [layer(rows.inputs.shape[1], width, 1), layer(width, 2 * rows.targets.shape[1] + len(hurdle.prior), 0)]
    rounds = [Round.of(layers, rows.inputs[check], rows.targets[check], hurdle)]
    for index, (blocks, share) in enumerate(ROUNDS):
        added = [layer(width, width, 0.1 if index else 0.5) for _ in range(blocks + 2 - len(layers))]
        layers, length = [own.clone() for own in (*layers[:-1], *added, layers[-1])], max(2, round(steps * share))
        jobs = [([own[group] for own in layers], rows, hurdle, draws[group], length, batch) for group in groups]
        side_by_side(lambda job: _train(*job), jobs, len(jobs))
        least = torch.stack([own.loss for own in rounds]).amin(0)
        rounds.append(Round.of(layers, rows.inputs[check], rows.targets[check], hurdle))
        if index and not (least - rounds[-1].loss).clamp(min=0).mean() > PAYING_GAIN * min(1, length / SETTLED_STEPS):
            break
    return rounds


def _train(
    layers: list[Tensor], rows: Rows, hurdle: Hurdle, draws: list[Callable[[int], Tensor]], steps: int, batch: int
) -> None:
    """Steps on the likelihood, in place."""
    precision = torch.bfloat16 if _has_bfloat16(rows.inputs.device) else torch.float32
    # Unlike `detach`, `data` counts changes anew, so autograd does not take another thread's for changes to these.
    layers = [layer.data.requires_grad_() for layer in layers]
    optimizer = Soap(layers, RATE, steps, refresh=100, precision=precision)
    waiting: list[Tensor] = []
    with threads_for(0):
        for _ in progress.steps("learning the transitions", steps):
            waiting = waiting or list(torch.stack([draw(64 * batch) for draw in draws]).split(batch, 1))
            index = waiting.pop()
            inputs, targets = taken(rows.inputs, index), taken(rows.targets, index)
            own = Outputs.of([layer.to(precision) for layer in layers], inputs.to(precision), hurdle)
            optimizer.step(torch.autograd.grad(own, layers, own.slopes(targets, hurdle)))


def _has_bfloat16(device: torch.device) -> bool:
    if device.type == "cuda":
        return False  # products this small take no longer than their launch
    return torch.cpu._is_avx512_bf16_supported() or torch.cpu._is_amx_tile_supported()
