"""Two-stage least squares: the exact solve on the sparse features that `pairwise` uses."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import ClassVar

import torch
from torch import Tensor

from ivope.iv.estimator import Estimator
from ivope.iv.features.prototypes import SparseProblem, sparse_features
from ivope.iv.fit import Fit
from ivope.iv.scaled import Scaled
from ivope.iv.setups.setup import Setup
from ivope.iv.solvers.counts import Table
from ivope.iv.solvers.two_stage import Moments, class_chunks, solve
from ivope.iv.sparse import blocks as kernels
from ivope.iv.sparse.blocks import Blocks
from ivope.numerics.compiled import side_by_side
from ivope.numerics.threads import threads_for


@dataclass(frozen=True, kw_only=True)
class TwoSLS(Estimator):
    """One pass over the rows, and one dense solve.

    Attributes:
        prototypes: the most prototypes at the finest resolution. Few rows, or many columns or outputs, get fewer.
        ridge1, ridge2: each stage's penalty on standardised features, for one row. They fall in proportion to the rows.
    """

    name: ClassVar[str] = "2sls"
    fixed_features: ClassVar[bool] = True

    prototypes: int = 48
    ridge1: float = 100.0
    ridge2: float = 0.1

    def _fit_table(self, table: Table, generator: torch.Generator) -> Fit:
        return table.fit(table.solve())

    def _fit(self, setups: Sequence[Setup], generator: torch.Generator) -> list[Fit]:
        return [self._fit_one(setup.scaled, generator) for setup in setups]

    def _fit_one(self, scaled: Scaled, generator: torch.Generator) -> Fit:
        features, instruments = sparse_features(scaled, self.prototypes, generator)
        sparse = SparseProblem.of(scaled, features, instruments)
        ridges = self.ridge1 / len(scaled), self.ridge2 / len(scaled)
        solution = solve(_moments(scaled, sparse), scaled.problem.outputs, *ridges)
        table = _table(solution.coefficients.T, features.whitening)
        assert solution.dual is not None
        adjoint = sparse.z.times(_table(solution.dual, instruments.whitening)) * scaled.importance
        residual = ((sparse.y - sparse.x.times(table)) * scaled.scale).cpu().numpy()
        function = scaled.in_caller_units(partial(features.evaluate, table))
        return Fit(function, solution.losses, adjoint.cpu().numpy(), own_residual=residual)


def _table(coefficients: Tensor, whitening: Tensor) -> Tensor:
    """Coefficients on whitened features `[outputs, cells * p]`, as a table on local coordinates."""
    return torch.einsum("cij,acj->cai", whitening, coefficients.double().unflatten(1, whitening.shape[:2])).contiguous()


def _whitened(table: Tensor, whitening: Tensor) -> Tensor:
    """Moments of local coordinates, as moments of whitened features `[outputs, cells * p]`."""
    return torch.einsum("cai,cij->acj", table, whitening).flatten(1)


def _moments(scaled: Scaled, sparse: SparseProblem) -> Moments:
    z, left = sparse.z.terms[0], sparse.z.whitening

    @threads_for(0)  # or a new thread would take whatever count another had last set
    def block(terms: list[Blocks], right: Tensor, rows: Tensor) -> Tensor:
        outputs, width = terms[0].coefficients.shape[1], right.shape[1]
        total = left.new_zeros(len(left), len(right), left.shape[1], outputs * width)
        for term in terms:
            kernels.products(z, term, rows, sparse.weight, total)
        half = torch.einsum("ckiaj,kjl->ciakl", total.unflatten(3, (outputs, width)), right).flatten(2)
        return (left.mT @ half).flatten(0, 1)

    single = z._replace(coefficients=torch.ones_like(z.coefficients[:, :1]).contiguous())
    rows_of = dict(class_chunks(scaled, len(scaled)))
    none = torch.arange(0, device=scaled.device)
    by_class = [rows_of.get(label, none) for label in range(z.coefficients.shape[1])]

    def blocks(terms: list[Blocks], right: Tensor) -> Tensor:
        work = partial(block, terms, right)
        return torch.stack(side_by_side(work, by_class) if left.is_cpu else list(map(work, by_class)))

    gram = blocks([single], left)
    # A first term that is the instrument itself has the Gram matrix as its block.
    known = sparse.x.terms[0] is z and len(sparse.x.terms) > 1
    cross = blocks(sparse.x.terms[known:], sparse.x.whitening)
    if known:
        cross.unflatten(2, (len(gram), -1)).diagonal(dim1=0, dim2=2).add_(gram.permute(1, 2, 0))
    return Moments(
        gram=gram,
        cross=cross,
        response=_whitened(sparse.z.transposed_times(sparse.weight * sparse.y), left),
        target=_whitened(sparse.target, sparse.x.whitening).flatten(),
    )
