"""Sparse features that interpolate: smooth weights on the nearest prototypes, times a local linear model."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from ivope.iv.features.dense import MAX_COLUMNS
from ivope.iv.scaled import Part, Scaled
from ivope.iv.sparse import blocks as kernels
from ivope.iv.sparse.blocks import Blocks
from ivope.numerics.chunks import chunks
from ivope.numerics.kmeans import k_means, squared_distances

NEIGHBOURS = 3
ROWS_PER_COLUMN = 15
COARSE_COLUMNS = 100


@dataclass(frozen=True, eq=False)
class Prototypes:
    """One cell that holds everything, then k-means prototypes at a coarse and a fine resolution.

    Attributes:
        levels: the centres at each resolution.
        slopes: how many leading coordinates the local models use.
        whitening: `[cells, p, p]`. A cell's features are `local @ whitening[cell]`, which are white within it.
    """

    levels: list[Tensor]
    slopes: int
    whitening: Tensor

    @classmethod
    def of(cls, scaled: Scaled, part: Part, most: int, generator: torch.Generator) -> "Prototypes":
        outputs, sample = part.coefficients.shape[1], scaled.sample(part, 20_000, generator)
        slopes = min(sample.shape[1], max(0, MAX_COLUMNS // outputs - 1))
        affordable = min(MAX_COLUMNS, len(scaled) // ROWS_PER_COLUMN) // (outputs * (slopes + 1))
        fine = min(most, (affordable - 1) * 3 // 4)
        coarse = min(fine // 2, COARSE_COLUMNS // (slopes + 1) - 1)
        levels = [k_means(sample, count) for count in (coarse, fine) if count > 1]
        levels = [centres for centres in levels if len(centres) > 1]
        cells, shares, local = cls(levels, slopes, torch.empty(0)).locate(sample)

        size = 1 + sum(map(len, levels))
        squares = local.new_zeros(len(sample), size).scatter_(1, cells.long(), shares.square()).double()
        second = torch.stack([(local.T * square) @ local.double() for square in squares.T]) / len(sample)
        mass = second[:, :1, :1].clamp(min=1e-9)
        factor = torch.linalg.cholesky(second + 1e-3 * mass * torch.eye(slopes + 1, device=sample.device))
        whitening = torch.linalg.inv(factor).mT.contiguous()
        whitening[0, 0, 0] = 1
        return cls(levels, slopes, whitening)

    def locate(self, points: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The cells, shares and local coordinates of `Blocks`."""
        local = functional.pad(points[:, : self.slopes], (1, 0), value=1.0).contiguous()
        counts = [min(NEIGHBOURS, len(centres) - 1) for centres in self.levels]
        cells = torch.zeros(len(points), 1 + sum(counts), dtype=torch.int32, device=points.device)
        shares, first, column = local.new_ones(cells.shape), 1, 1
        for centres, count in zip(self.levels, counts, strict=True):
            for part in chunks(len(points), 4 * len(centres)):
                distance, index = kernels.nearest(squared_distances(points[part], centres), count + 1)
                # A prototype's share falls to zero as it stops being among the nearest, so features are continuous.
                closeness = distance[:, -1:] - distance[:, :-1] + 1e-9
                cells[part, column : column + count] = first + index[:, :-1]
                shares[part, column : column + count] = closeness / closeness.sum(1, keepdim=True)
            first, column = first + len(centres), column + count
        return cells, shares, local

    def blocks(self, part: Part) -> Blocks:
        return Blocks(*self.locate(part.points), part.coefficients)

    def evaluate(self, table: Tensor, points: Tensor) -> Tensor:
        """The function with coefficients `table` on local coordinates, `[n, outputs]`."""
        cells, shares, local = self.locate(points)
        mixed = functional.embedding_bag(cells, table.flatten(1).float(), per_sample_weights=shares, mode="sum")
        return (mixed.view(len(points), -1, local.shape[1]) * local[:, None]).sum(2)


@dataclass(frozen=True, eq=False)
class Design:
    """A sparse matrix with a row for each row of a problem: the sum of its terms' blocks."""

    terms: list[Blocks]
    whitening: Tensor

    def zeros(self) -> Tensor:
        cells, width, _ = self.whitening.shape
        return self.whitening.new_zeros(cells, self.terms[0].coefficients.shape[1], width)

    def take(self, rows: Tensor | slice) -> "Design":
        return Design([Blocks(*(part[rows] for part in blocks)) for blocks in self.terms], self.whitening)

    def cut(self, start: int, stop: int) -> "Design":
        return self.take(slice(start, stop))

    def times(self, table: Tensor) -> Tensor:
        first, *others = (kernels.gather(blocks, table) for blocks in self.terms)
        return sum(others, first)

    def transposed_times(self, values: Tensor) -> Tensor:
        table = self.zeros()
        for blocks in self.terms:
            kernels.scatter(blocks, values, table)
        return table


@dataclass(frozen=True, eq=False)
class SparseProblem:
    """A problem on sparse features. The first `coarse_cells` cells hold the smoothest of them."""

    x: Design
    z: Design
    y: Tensor
    weight: Tensor
    target: Tensor
    coarse_cells: int = 1

    @classmethod
    def of(cls, scaled: Scaled, features: Prototypes, instruments: Prototypes) -> "SparseProblem":
        x = Design([features.blocks(part) for part in scaled.stencil], features.whitening)
        own = x.terms[0] if instruments is features else instruments.blocks(scaled.instrument)
        target = mean_row(Design([features.blocks(scaled.target)], features.whitening))
        z, weight = Design([own], instruments.whitening), scaled.weight.double() / len(scaled)
        return cls(x, z, scaled.y.double(), weight, target, 1 + sum(map(len, features.levels[:1])))


def mean_row(design: Design) -> Tensor:
    count = len(design.terms[0].cells)
    return design.transposed_times(design.whitening.new_full((count,), 1 / count))


def sparse_features(scaled: Scaled, most: int, generator: torch.Generator) -> tuple[Prototypes, Prototypes]:
    """Features for the treatment and for the instrument, which share them if their points are the same."""
    features = Prototypes.of(scaled, scaled.stencil[0], most, generator)
    return features, features if scaled.problem.exogenous else Prototypes.of(scaled, scaled.instrument, most, generator)
