"""The cells of the regression suites: one estimator on one sample of a design."""

import time
import warnings
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import product
from pathlib import Path
from typing import ClassVar

from ivope.bench.cache import fingerprint
from ivope.bench.designs.causal import CURVES, Sample, demand, low_dimensional, sprites
from ivope.bench.grid.accuracy import Choice
from ivope.bench.grid.axes import Grid
from ivope.bench.grid.cell import Cell, Row
from ivope.errors import InputError

SEEDS = 5
PLAIN = "least_squares"
DESIGNS: dict[str, Callable[[int, int], Sample]] = {
    "demand": demand,
    "demand, noise x 100": partial(demand, noise=100),
    **{curve: partial(low_dimensional, curve=curve) for curve in CURVES},
    "dSprites look-alikes": sprites,
}


@dataclass(frozen=True)
class CausalCell(Cell):
    """`images` is the path of the real dSprites archive."""

    sources: ClassVar[tuple[str, ...]] = (
        "iv/**/*.py",
        "nn/*.py",
        "numerics/*.py",
        "regression/**/*.py",
        "bench/designs/*.py",
        "bench/grid/causal_cells.py",
    )

    design: str
    rows: int
    seed: int
    estimator: Choice
    images: str | None = None

    @property
    def label(self) -> str:
        return f"{self.design}, {self.rows:,} rows, seed {self.seed}, {self.estimator}"

    @property
    def cost(self) -> float:
        return (2 + 5 * (self.estimator.name == "auto")) * (1 + self.design.startswith("dSprites") * self.rows / 2500)

    def key(self, device: str) -> str:
        known = Path(self.images).stat() if self.images else None
        return fingerprint(super().key(device), known and (known.st_size, known.st_mtime_ns))

    def measure(self, device: str) -> list[Row]:
        from ivope.regression.regress import METHODS, RegressionWarning, regress

        sample = (partial(sprites, file=self.images) if self.images else DESIGNS[self.design])(self.rows, self.seed)
        method = "auto" if self.estimator == Choice("auto") else self.estimator.method(METHODS)
        start = time.perf_counter()
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", RegressionWarning)
            fit = regress(**sample.train, estimator=method, seed=self.seed, device=device)
        seconds = round(time.perf_counter() - start, 3)
        setting = {"design": self.design, "rows": self.rows, "seed": self.seed, "estimator": str(self.estimator)}
        return [setting | {"error": sample.error(fit), "seconds": seconds, "status": fit.status, "chosen": fit.chosen}]


def _cells(grid: Grid, designs: Sequence[str], rows: Sequence[int], estimators: Sequence[str]) -> Iterator[Cell]:
    if grid.gamma is not None or grid.horizon:
        raise InputError("a regression has no discount or horizon; leave them out")
    choices = grid.estimators or tuple(map(Choice, [*estimators, PLAIN]))
    for design, size, seed, estimator in product(designs, grid.rows or rows, grid.seeds_or(SEEDS), choices):
        yield CausalCell(design, size, seed, estimator, grid.images if design == "dSprites" else None)


def demand_cells(grid: Grid) -> Iterator[Cell]:
    return _cells(grid, list(DESIGNS)[:2], (1000, 5000), ["dfiv", "kiv", "deepgmm", "agmm", "deepiv"])


def low_dimensional_cells(grid: Grid) -> Iterator[Cell]:
    return _cells(grid, list(CURVES), [4000], ["auto", "kiv"])


def sprite_cells(grid: Grid) -> Iterator[Cell]:
    if grid.images and not Path(grid.images).is_file():
        raise InputError(f"cannot read {grid.images}: there is no such file; give the path of the dSprites archive")
    return _cells(
        grid, ["dSprites" if grid.images else "dSprites look-alikes"], (5000, 10_000), ["dfiv", "deepgmm", "kiv"]
    )
