"""The pairwise loss, |Z'W (y - X theta)|^2 + ridge |theta|^2, on any sparse matrices, in memory or in shards."""

import operator
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Executor
from dataclasses import dataclass, replace
from functools import partial, reduce
from typing import Any, NamedTuple, Protocol, TypeVar

import torch
from torch import Tensor

from ivope.numerics.sampling import generator_for, row_sampler

T = TypeVar("T")


class Rows(NamedTuple):
    """Rows of a linear problem. `x` and `z` have `times`, `transposed_times`, `take` and `cut`, as `csr.Sparse` has.

    `cluster` is `[n, ways]`. `diagonal` is `[n]`: how much of each row's pair with itself the jackknife takes away.
    """

    x: Any
    z: Any
    y: Tensor
    weight: Tensor
    cluster: Tensor | None = None
    diagonal: Tensor | None = None

    def take(self, rows: Tensor, weight: Tensor) -> "Rows":
        return Rows(self.x.take(rows), self.z.take(rows), self.y[rows], weight)

    def batch(self, start: int, stop: int) -> "Rows":
        """A run of rows, weighted to stand for them all."""
        weight = self.weight[start:stop]
        return Rows(
            self.x.cut(start, stop), self.z.cut(start, stop), self.y[start:stop], weight * len(self.y) / len(weight)
        )


@dataclass(frozen=True, eq=False)
class Shards:
    """The rows in pieces, each of them held or a function that loads it. A pass holds one loaded piece at a time."""

    pieces: Sequence[Rows | Callable[[], Rows]]
    executor: Executor | None = None

    def map(self, work: Callable[..., T], *columns: Iterable[Any]) -> Iterator[T]:
        """`work(rows, ..)` for each piece, in order."""
        return (self.executor.map if self.executor else map)(partial(_on_piece, work), self.pieces, *columns)

    def sum(self, work: Callable[[Rows], Sequence[Any]]) -> list[Any]:
        return reduce(lambda total, more: list(map(operator.add, total, more)), self.map(work))  # type: ignore[arg-type]

    @property
    def in_memory(self) -> bool:
        return all(isinstance(piece, Rows) for piece in self.pieces)

    def changed(self, change: Callable[..., Rows], *columns: Iterable[Any]) -> "Shards":
        """Each piece becomes `change(rows, ..)`: now if it is held, and otherwise whenever it is loaded."""
        loaders = [partial(_on_piece, change, *own) for own in zip(self.pieces, *columns, strict=True)]
        return replace(self, pieces=[load() for load in loaders] if self.in_memory else loaders)


def _on_piece(work: Callable[..., T], piece: Rows | Callable[[], Rows], *more: Any) -> T:
    return work(piece if isinstance(piece, Rows) else piece(), *more)


class Axes(Protocol):
    """A linear map from the coordinates that the solver works in to a matrix's own columns."""

    def zeros(self) -> Tensor: ...

    def lift(self, vector: Tensor) -> Tensor: ...

    def lower(self, sums: Tensor) -> Tensor:
        """The transpose of `lift`."""

    def row_squares(self, matrix: Any) -> Tensor:
        """Roughly each row's squared norm in these coordinates."""


@dataclass(frozen=True, eq=False)
class PairLoss:
    """The loss in the coordinates of `x_axes` and `z_axes`. Weights are divided by `total`, their sum.

    With `jackknife`, the rows have a `diagonal` D, and the loss is less by d'D d, for residuals d that are centred
    with the help of `y_mean`. That leaves out the pairs i = j, which pull towards plain regression.
    """

    shards: Shards
    x_axes: Axes
    z_axes: Axes
    total: float = 1.0
    ridge: float = 0.0
    jackknife: bool = False
    y_mean: float = 0.0

    def without_own_pairs(self, share: float, y_mean: float) -> "PairLoss":
        """The jackknife form, less that share of each row's pair with itself. The instruments' axes are `Standard`."""
        shards = self.shards.changed(partial(_with_diagonal, self.z_axes, share / self.total**2))
        return replace(self, shards=shards, jackknife=True, y_mean=y_mean)

    def moments_and_pull(self, theta: Tensor, with_y: bool = True) -> tuple[Tensor, Tensor]:
        """`moments`, and X'D (X theta - y), which is empty without the jackknife. One pass."""
        if not self.jackknife:
            return self.moments(theta, with_y), theta.new_zeros(0)
        coefficients = self.x_axes.lift(theta)
        coefficients[-1] += self.y_mean * with_y
        sums, pull = self.shards.sum(partial(_moments_and_pull, coefficients, with_y))
        return self.z_axes.lower(sums) / self.total, self.x_axes.lower(pull)

    def moments(self, theta: Tensor, with_y: bool = True) -> Tensor:
        """Z'W (X theta - y). One pass."""
        (sums,) = self.shards.sum(partial(_moments, self.x_axes.lift(theta), with_y))
        return self.z_axes.lower(sums) / self.total

    def variance(self, theta: Tensor) -> float:
        """Of the residuals. One pass."""
        sums, squares = self.shards.sum(partial(_residual_sums, self.x_axes.lift(theta)))
        return max(squares / self.total - (sums / self.total) ** 2, 0.0)

    def gradient(self, theta: Tensor, moments: Tensor) -> Tensor:
        """Half the gradient, before the jackknife's pull is taken off. One pass."""
        (sums,) = self.shards.sum(partial(_pulled, self.z_axes.lift(moments)))
        return self.x_axes.lower(sums) / self.total + self.ridge * theta

    def change(self, move: Tensor, left: Rows, right: Rows) -> Tensor:
        """What `move` adds to that half gradient, from every pair between two batches whose weights add up to 1."""
        moments = self.z_axes.lower(_moments(self.x_axes.lift(move), False, right)[0])
        return self.x_axes.lower(_pulled(self.z_axes.lift(moments), left)[0]).add_(move, alpha=self.ridge)

    def samples(self, counts: Sequence[int], generator: torch.Generator) -> Iterator[tuple[Rows, float]]:
        """So many rows of each shard, in random order, and that shard's part of the mean of |z| |x|.

        A row is drawn in proportion to w |z| |x|, and weighted by the inverse of that propensity. With standardised
        instruments, each of them then has about as many rows in the sample, however rare it is.
        """
        seeds = torch.randint(2**62, (len(counts),), generator=generator, device=generator.device).tolist()
        return self.shards.map(partial(_sample, self.x_axes, self.z_axes, self.total), counts, seeds)


def _moments(coefficients: Tensor, with_y: bool, rows: Rows) -> tuple[Tensor]:
    fitted = rows.x.times(coefficients)
    return (rows.z.transposed_times((fitted.sub_(rows.y) if with_y else fitted).mul_(rows.weight)),)


def _moments_and_pull(coefficients: Tensor, with_y: bool, rows: Rows) -> tuple[Tensor, Tensor]:
    fitted = rows.x.times(coefficients)
    fitted = fitted.sub_(rows.y) if with_y else fitted
    return rows.z.transposed_times(fitted * rows.weight), rows.x.transposed_times(fitted * rows.diagonal)


def _with_diagonal(z_axes: Any, factor: float, rows: Rows) -> Rows:
    return rows._replace(diagonal=factor * rows.weight.square() * z_axes.exact_row_squares(rows.z))


def _residual_sums(coefficients: Tensor, rows: Rows) -> tuple[float, float]:
    residual = rows.y - rows.x.times(coefficients)
    return float(rows.weight @ residual), float(rows.weight @ residual.square())


def _pulled(coefficients: Tensor, rows: Rows) -> tuple[Tensor]:
    return (rows.x.transposed_times(rows.z.times(coefficients).mul_(rows.weight)),)


def _sample(x_axes: Axes, z_axes: Axes, total: float, rows: Rows, count: int, seed: int) -> tuple[Rows, float]:
    sizes = x_axes.row_squares(rows.x).mul_(z_axes.row_squares(rows.z)).sqrt_()
    mean, mass = float(sizes @ rows.weight) / total, float(rows.weight.sum()) / total
    chance = sizes.mul_(0.9 / (mean or 1)).add_(0.1 / (mass or 1))
    propensity, generator = chance.mul_(rows.weight), generator_for(seed, sizes.device)
    propensity *= count / (float(propensity.sum()) or 1)
    if count < len(propensity):
        drawn = row_sampler(propensity, generator)(count)
    else:
        # With room for every row, each gets a whole number of copies, and the sample's sums are exact.
        drawn = torch.repeat_interleave(propensity.round_().clamp_(min=1).long())
        drawn = drawn[torch.randperm(len(drawn), generator=generator, device=generator.device)]
    return rows.take(drawn, rows.weight[drawn] / (total * propensity[drawn]).clamp(min=1e-300)), mean
