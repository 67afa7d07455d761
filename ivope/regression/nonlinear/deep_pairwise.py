"""A network under the pairwise loss (Jebara and Rostykus 2017, section 3.3)."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, ClassVar

import numpy as np
import scipy.sparse
import torch
from torch import Tensor
from torch.nn import functional

from ivope import progress
from ivope.errors import InputError
from ivope.iv import Settings
from ivope.iv.sparse import DeviceSparse, InstrumentSampler, Rows, Shards, Sparse, csr_tensor, weighted_instruments
from ivope.nn.networks import Networks, applied, own_copy
from ivope.nn.optimizers import schedule
from ivope.numerics.chunks import chunks, floats
from ivope.numerics.sampling import row_sampler
from ivope.regression.answer import Answer
from ivope.regression.data.encoding import as_csr
from ivope.regression.data.inputs import Inputs
from ivope.regression.linear.totals import Totals

CHECKS = 5
CENTRING_ROWS = 256


@dataclass(frozen=True, eq=False)
class SparseNetwork:
    """`first` has a row for each column: a linear term, then the first hidden layer. Its gradient is sparse."""

    first: Tensor
    bias: Tensor
    rest: Networks
    mean: Tensor
    scale: Tensor

    @classmethod
    def new(cls, x: Sparse, weight: Tensor, width: int, generator: torch.Generator) -> "SparseNetwork":
        counts, sums, squares = x.column_sums(torch.ones_like(weight)).to(generator.device).T
        # Only a column that every row holds can be centred without filling it in.
        mean = torch.where(counts == len(x), sums / len(x), 0)
        variance = squares / counts.clamp(min=1) - mean.square()
        scale = torch.where(variance > 1e-11 * mean.square(), variance.rsqrt(), 0)
        first = (
            torch.randn(x.width, 1 + width, generator=generator, device=generator.device) * (len(x) / x.entries) ** 0.5
        )
        first[:, 0] = 0
        bias = torch.randn(width, generator=generator, device=generator.device)
        return cls(
            first.requires_grad_(), bias.requires_grad_(), Networks.new(1, (width, width, 1), generator), mean, scale
        )

    def __call__(self, x: DeviceSparse) -> Tensor:
        sizes = ((x.values - self.mean[x.columns]) * self.scale[x.columns]).float()
        sums = functional.embedding_bag(
            x.columns, self.first, x.starts, mode="sum", sparse=True, per_sample_weights=sizes, include_last_offset=True
        )
        return sums[:, 0] + self.rest(functional.silu(sums[None, :, 1:] + self.bias))[0, :, 0]


@dataclass(frozen=True, eq=False)
class OnRows:
    """level + scale * network(rows). A module gets dense rows of `shape`, or a sparse CSR tensor if that is None."""

    network: Any
    shape: tuple[int, ...] | None
    level: float
    scale: float
    device: torch.device

    def outputs(self, x: DeviceSparse) -> Tensor:
        if isinstance(self.network, SparseNetwork):
            return self.network(x)
        rows = csr_tensor(x.starts, x.columns, x.values.float(), (len(x), x.width))
        outputs = applied(self.network, rows if self.shape is None else rows.to_dense().view(-1, *self.shape))
        if outputs.shape[1] != 1:
            raise InputError(f"network gives {outputs.shape[1]} numbers for each row; give it one output")
        return outputs[:, 0]

    @torch.no_grad()
    def __call__(self, matrix: Any) -> np.ndarray:
        x, own = Sparse.of(as_csr(matrix)), isinstance(self.network, SparseNetwork) or self.shape is None
        parts = (
            DeviceSparse.of(x.cut(part.start, part.stop), self.device)
            for part in chunks(len(x), 64 if own else x.width)
        )
        return self.level + self.scale * torch.cat([self.outputs(part) for part in parts]).double().cpu().numpy()


@dataclass(frozen=True, kw_only=True)
class DeepPairwise(Settings):
    """Adam on draws from the paper's sampler.

    Attributes:
        network: any torch module from rows to one output each. It is copied, and the copy is trained.
        sparse_input: whether that module takes a sparse CSR tensor, and not dense rows.
        width: of the default network's two hidden layers.
        steps: by default about five passes' worth of rows, and from 1,000 to 30,000.
        instruments, group: a step draws so many instruments, and two groups of so many rows for each.
    """

    name: ClassVar[str] = "deep_pairwise"

    network: torch.nn.Module | None = None
    sparse_input: bool = False
    width: int = 32
    steps: int | None = None
    instruments: int = 32
    group: int = 16
    rate: float = 0.01

    def solve(self, inputs: Inputs, seed: int, device: torch.device) -> Answer:
        rows, generator = inputs.rows(), self.generator(seed, device)
        totals = Totals.of(inputs.layout, Shards([rows]))
        totals.check(int(totals.z.live.sum()))
        matrix = as_csr(inputs.beside_covariates(inputs.x))
        spread = float(rows.weight @ (rows.y - totals.y_mean) ** 2 / totals.weight) ** 0.5 or 1.0
        network: Any = (
            SparseNetwork.new(Sparse.of(matrix), rows.weight, self.width, generator)
            if self.network is None
            else own_copy(self.network, device)
        )
        shape = (matrix.shape[1],) if inputs.layout.covariates else inputs.layout.x.shape
        function = OnRows(network, None if self.sparse_input else shape, 0.0, spread, device)

        def measure() -> tuple[float, float, float]:
            residual = torch.from_numpy(inputs.y - function(matrix))
            level = float(rows.weight @ residual) / totals.weight
            moments = totals.z.lower(rows.z.transposed_times(rows.weight * (residual - level))) / totals.weight
            return float(moments @ moments), level, float(rows.weight @ (residual - level) ** 2) / totals.weight

        checks = [measure() for _ in self._training(function, matrix, rows, totals, generator)]
        curve, (loss, level, variance) = [check[0] for check in checks], checks[-1]
        by_chance = variance * int(totals.z.live.sum()) / totals.effective_rows
        converged = loss <= 5 * by_chance + 3e-3 * curve[0]
        flags = [] if converged else ["did not converge: the moments are far from 0. Raise DeepPairwise's steps."]
        notes = ["The instruments' columns must be rich enough to pin the function down. That is not tested."]
        return Answer(replace(function, level=level), flags, notes, {}, curve, converged)

    def _training(
        self, function: OnRows, matrix: scipy.sparse.csr_array, rows: Rows, totals: Totals, generator: torch.Generator
    ) -> Iterator[None]:
        """Pauses at the start, at the end, and a few times between."""
        device, network, size = generator.device, function.network, 2 * self.instruments * self.group
        x, y = DeviceSparse.of(Sparse.of(matrix), device), floats(rows.y.numpy() / function.scale, device)
        sampler = InstrumentSampler(weighted_instruments(rows, totals.z, totals.weight), device)
        any_rows = row_sampler(rows.weight.to(device), generator)
        if isinstance(network, SparseNetwork):
            sparse, others = [network.first], [network.bias, *network.rest.layers]
        else:
            bags = (m for m in network.modules() if isinstance(m, torch.nn.Embedding | torch.nn.EmbeddingBag))
            sparse = [bag.weight for bag in bags if bag.sparse]
            others = [p for p in network.parameters() if all(p is not weight for weight in sparse)]
        kinds: list[tuple[Any, list[Tensor]]] = [(torch.optim.SparseAdam, sparse), (torch.optim.Adam, others)]
        optimizers = [kind(parameters, self.rate) for kind, parameters in kinds if parameters]
        steps = self.steps or int(np.clip(5 * len(y) // size, 1000, 30_000))
        for step in progress.steps("pairwise steps", steps):
            if step % -(-steps // CHECKS) == 0:
                yield
            pairs, factors = sampler.draw(self.instruments, self.group, generator)
            # Each side is centred on rows of its own, which keeps the two independent.
            index = torch.cat([pairs.flatten(), any_rows(CENTRING_ROWS), any_rows(CENTRING_ROWS)])
            residual, centring = (y[index] - function.outputs(x.take(index))).split([size, 2 * CENTRING_ROWS])
            centred = residual.view_as(pairs) - centring.view(2, 1, -1).mean(2, keepdim=True)
            (factors.sign() * centred).mean(2).prod(0).mean().backward()
            for optimizer in optimizers:
                optimizer.param_groups[0]["lr"] = self.rate * schedule(step, steps)
                optimizer.step()
                optimizer.zero_grad()
        yield
