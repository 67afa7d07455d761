"""Single pairs of rows, drawn and stepped on as Jebara and Rostykus (2017, section 3.1) do."""

import math
from collections.abc import Iterator
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import scipy.sparse
import torch
from torch import Tensor

from ivope.iv.sparse.descent import Epoch, dot
from ivope.iv.sparse.pair_loss import PairLoss, Rows
from ivope.iv.sparse.standard import Standard
from ivope.numerics.compiled import kernel

CHUNK_PAIRS = 2**17


class Draws(NamedTuple):
    """Rows `[2, count, group]`, with factors such that the two sides' means of factor * residual, multiplied together
    and averaged over `count`, are unbiased for the loss."""

    rows: Tensor
    factors: Tensor


class InstrumentSampler:
    """Draws an instrument from p(m), then rows in proportion to w_i |z_im|. Their signs are carried."""

    def __init__(self, weighted_z: scipy.sparse.sparray, device: torch.device) -> None:
        by_column = weighted_z.tocsc()
        self.rows, values, starts = (
            torch.tensor(part, device=device) for part in (by_column.indices, by_column.data, by_column.indptr)
        )
        self.signs, self.running = values.sign().float(), values.double().abs().cumsum(0)
        self.ends = torch.nn.functional.pad(self.running, (1, 0))[starts.long()]
        self.running_chance = self.ends.diff().square().cumsum(0)

    def draw(self, count: int, group: int, generator: torch.Generator) -> Draws:
        def uniform(*shape: int) -> Tensor:
            return torch.rand(shape, generator=generator, device=generator.device, dtype=torch.float64)

        total = self.running_chance[-1]
        # In order, so that the searches below stay near each other in memory.
        instrument = torch.searchsorted(self.running_chance, uniform(count).sort().values * total, right=True)
        low, high = self.ends[instrument, None], self.ends[instrument + 1, None]
        entries = torch.searchsorted(self.running, low + (high - low) * uniform(2, count, group), right=True)
        order = torch.randperm(count, generator=generator, device=generator.device)
        entries = entries.clamp_(max=len(self.rows) - 1)[:, order]
        return Draws(self.rows[entries].long(), self.signs[entries] * total.sqrt())


class UniformSampler:
    """The paper's baseline: any two rows, weighted by w_i w_j z_i . z_j, which is nearly always 0."""

    def __init__(self, weighted_z: scipy.sparse.sparray, device: torch.device) -> None:
        self.z = weighted_z.tocsr()

    def draw(self, count: int, group: int, generator: torch.Generator) -> Draws:
        size = self.z.shape[0]
        rows = torch.randint(size, (2, count), generator=generator)
        kernel = torch.from_numpy((self.z[rows[0].numpy()] * self.z[rows[1].numpy()]).sum(1))
        return Draws(rows[..., None], size * torch.stack([kernel, torch.ones_like(kernel)])[..., None])


SAMPLERS: dict[str, Any] = {"instrument": InstrumentSampler, "uniform": UniformSampler}


def weighted_instruments(rows: Rows, axes: Standard, total: float) -> scipy.sparse.csr_array:
    """W Z, rescaled but not centred."""
    z = rows.z.to_scipy()
    values = z.data * axes.scale.cpu().numpy()[z.indices] * np.repeat(rows.weight.numpy() / total, np.diff(z.indptr))
    return scipy.sparse.csr_array((values, z.indices, z.indptr), z.shape)


def adagrad(loss: PairLoss, sampler: str, rate: float, generator: torch.Generator) -> Iterator[Epoch]:
    """Endless epochs, each of as many pairs as there are rows. The rows are in memory, and the axes do not centre."""
    (rows,) = loss.shards.pieces
    assert isinstance(rows, Rows) and isinstance(loss.x_axes, Standard) and isinstance(loss.z_axes, Standard)
    draws = SAMPLERS[sampler](weighted_instruments(rows, loss.z_axes, loss.total), generator.device)
    theta, squares, scale = loss.x_axes.zeros(), loss.x_axes.zeros().numpy(), loss.x_axes.scale.numpy()
    step = rate / 3 * math.sqrt(loss.variance(theta) / len(theta))
    while True:
        moments = loss.moments(theta)
        yield Epoch(theta, dot(moments, moments), loss.gradient(theta, moments), partial(loss.variance, theta), 0.0)
        theta = theta.clone()
        for _ in range(-(-len(rows.y) // CHUNK_PAIRS)):
            pairs, factors = (part[..., 0].numpy() for part in draws.draw(CHUNK_PAIRS, 1, generator))
            sizes = factors.prod(0, dtype=np.float64)
            _steps(*rows.x.arrays, rows.y.numpy(), scale, pairs, sizes, step, theta.numpy(), squares)


@kernel
def _steps(starts, columns, values, y, scale, pairs, sizes, step, theta, squares):  # type: ignore[no-untyped-def]
    residuals = np.empty(2)
    for pair in range(len(sizes)):
        if sizes[pair] == 0:
            continue
        for side in range(2):
            row = pairs[side, pair]
            residuals[side] = y[row]
            for k in range(starts[row], starts[row + 1]):
                residuals[side] -= values[k] * scale[columns[k]] * theta[columns[k]]
        for side in range(2):
            row = pairs[side, pair]
            for k in range(starts[row], starts[row + 1]):
                column = columns[k]
                pull = sizes[pair] * residuals[1 - side] * values[k] * scale[column]
                if pull != 0:
                    squares[column] += pull * pull
                    theta[column] += step * pull / np.sqrt(squares[column])
