"""A problem in standard units on a device, which is what the solvers see."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ivope.iv.problem import Points, Problem, Term
from ivope.numerics.chunks import Function, floats, in_chunks
from ivope.numerics.sampling import row_sampler
from ivope.numerics.whitening import Whitener

EVERY = slice(None)


class Part(NamedTuple):
    """A term with whitened points `[.., d]` and coefficients `[.., outputs]`."""

    points: Tensor
    coefficients: Tensor


@dataclass(frozen=True, eq=False)
class Scaled:
    """The problem for (h - level) / scale. `weight` is the problem's own, times `importance`."""

    problem: Problem
    stencil: tuple[Part, ...]
    instrument: Part
    target: Part
    y: Tensor
    weight: Tensor
    whitener: Whitener
    level: float
    scale: float
    importance: Tensor | float = 1.0

    @classmethod
    def of(cls, problem: Problem, device: torch.device, units: "Scaled | None" = None, whiten: bool = True) -> "Scaled":
        """Standardises `problem`, or expresses it in the `units` of another. Points may be left as they are."""

        def whitener_of(points: Points) -> Whitener:
            ones = np.ones(points.values.shape[1], np.float32)
            return Whitener.of(points.values, points.pixels) if whiten else Whitener(0 * ones, ones)

        def part(term: Term, whitener: Whitener) -> Part:
            return Part(floats(whitener(term.points.values), device), floats(term.coefficients, device))

        whitener = units.whitener if units else whitener_of(problem.stencil[0].points)
        level, scale = (units or problem).level, (units or problem).scale
        stencil, z = tuple(part(term, whitener) for term in problem.stencil), problem.instrument
        instrument = stencil[0] if problem.exogenous else part(z, whitener_of(z.points))
        y, weight = floats((problem.y - level * problem.mass) / scale, device), floats(problem.weight, device)
        return cls(problem, stencil, instrument, part(problem.target, whitener), y, weight, whitener, level, scale)

    def __len__(self) -> int:
        return len(self.y)

    @property
    def device(self) -> torch.device:
        return self.y.device

    def reweighted(self, importance: Tensor) -> "Scaled":
        return replace(self, weight=self.weight * importance, importance=self.importance * importance)

    def sample(self, part: Part, count: int, generator: torch.Generator) -> Tensor:
        """Points of one of its parts, drawn by weight."""
        return part.points[row_sampler(self.weight, generator)(count)]

    def residual(self, function: Function, rows: Tensor | slice = EVERY) -> Tensor:
        """y - stencil(function) `[n]`."""
        terms = (in_chunks(function, points[rows]) * coefficients[rows] for points, coefficients in self.stencil)
        return self.y[rows] - sum(term.sum(1) for term in terms)

    def in_caller_units(self, function: Function) -> "Restored":
        return Restored(function, self.whitener, self.level, self.scale, self.device)


@dataclass(frozen=True, eq=False)
class Restored:
    """A function in standard units, on the caller's points and in the caller's units."""

    function: Function
    whitener: Whitener
    level: float
    scale: float
    device: torch.device

    def __call__(self, points: np.ndarray) -> np.ndarray:
        outputs = in_chunks(self.function, torch.from_numpy(self.whitener(points)).to(self.device))
        return self.level + self.scale * outputs.cpu().numpy().astype(np.float64)


@dataclass(frozen=True, eq=False)
class Sum:
    first: Function
    second: Function

    def __call__(self, points: Tensor) -> Tensor:
        return self.first(points) + self.second(points)


class Batch(NamedTuple):
    """Rows drawn by weight from several problems: `y` is `[problems, rows]`, and parts have those two axes first."""

    stencil: tuple[Part, ...]
    instrument: Part
    y: Tensor

    def residual(self, function: Function) -> Tensor:
        return self.y - sum((function(points) * coefficients).sum(2) for points, coefficients in self.stencil)


def gathered(problems: Sequence[Scaled], rows: Sequence[Tensor], size: int) -> Iterator[Batch]:
    """The given rows of each problem, in batches of `size`."""

    def gather(columns: Sequence[Tensor]) -> tuple[Tensor, ...]:
        picked = [column.index_select(0, own) for column, own in zip(columns, rows, strict=True)]
        return torch.stack([column.unflatten(0, (-1, size)) for column in picked], 1).unbind()

    def gather_parts(parts: Sequence[Part]) -> list[Part]:
        return list(map(Part, gather([p.points for p in parts]), gather([p.coefficients for p in parts])))

    terms = [gather_parts(parts) for parts in zip(*(p.stencil for p in problems), strict=True)]
    instruments = terms[0] if problems[0].problem.exogenous else gather_parts([p.instrument for p in problems])
    return map(Batch, zip(*terms, strict=True), instruments, gather([p.y for p in problems]))


def batches(problems: Sequence[Scaled], size: int, generator: torch.Generator) -> Iterator[Batch]:
    """Endless batches. Rows are gathered many batches at a time, to save calls."""
    samplers = [row_sampler(scaled.weight, generator) for scaled in problems]
    count = size * max(1, 2**14 // size)
    while True:
        yield from gathered(problems, [draw(count) for draw in samplers], size)
