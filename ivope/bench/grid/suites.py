"""The named suites, each a function from what was asked to its cells."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import product

from ivope.bench import gym_cases
from ivope.bench.grid import causal_cells
from ivope.bench.grid.accuracy import Choice, PolicyCell, Setting
from ivope.bench.grid.axes import OTHERS, Grid
from ivope.bench.grid.cell import Cell
from ivope.bench.regimes import REGIMES, ROWS
from ivope.bench.scoring import FIVE
from ivope.bench.tasks import TASKS
from ivope.errors import InputError, unknown

THREE_NOISES = (0.0, 0.3, 0.5)
SIX_NOISES = (0.0, 0.1, 0.2, 0.3, 0.4, 0.5)
GYM_ROWS = 100_000


def _block(
    grid: Grid,
    regime: str,
    estimators: Sequence[str],
    rows: int = ROWS,
    noises: Sequence[float] = (0.3,),
    seeds: int = 1,
    tasks: Iterable[str] = (),
) -> Iterator[PolicyCell]:
    """A product of axes. The grid's tasks and regimes select from it, and its other axes replace the block's own."""
    bsuite = regime in REGIMES
    if regime not in (grid.regimes or [regime]):
        return
    chosen = [task for task in tasks or (TASKS if bsuite else gym_cases.TASKS) if task in (grid.tasks or [task])]
    levels: Sequence[float | None] = (grid.noises or noises) if bsuite else [None]
    for task, size, noise, seed in product(chosen, grid.rows or [rows], levels, grid.seeds_or(seeds)):
        for estimator in grid.estimators or map(Choice, estimators):
            yield PolicyCell(Setting(task, regime, size, seed, noise), estimator)


def _grid(grid: Grid) -> Iterator[Cell]:
    for regime in grid.regimes or ("near", "good"):
        if regime in REGIMES:
            yield from _block(grid, regime, ["auto", *FIVE], noises=[0.0 if regime == "near" else 0.3])
        elif regime in gym_cases.COVERAGES and (grid.tasks or grid.regimes):
            yield from _block(grid, regime, ["auto", *FIVE], GYM_ROWS)


def _calibration(grid: Grid) -> Iterator[Cell]:
    if grid.estimators:
        raise InputError("the calibration suite measures auto's intervals; leave out the estimators")
    yield from _block(grid, "near", ["auto"], noises=THREE_NOISES, seeds=3)
    yield from _block(grid, "replay", ["auto"])
    yield from _block(grid, "good", ["auto"], GYM_ROWS)
    for rows, seeds in ((2000, 2), (20_000, 1)):
        yield from _block(grid, "good", ["auto"], rows, seeds=seeds)
        yield from _block(grid, "replay", ["auto"], rows, seeds=seeds)
        yield from _block(grid, "near", ["auto"], rows, THREE_NOISES, seeds)
    yield from _block(grid, "poor", ["auto"], 20_000)
    yield from _block(grid, "good", ["auto"], 200_000, tasks=["CartPole-v1", "FrozenLake-v1"])


SUITES: dict[str, Callable[[Grid], Iterable[Cell]]] = {
    "quick": lambda grid: _block(grid, "near", ["auto", "model", *FIVE], noises=THREE_NOISES),
    "near": lambda grid: _block(grid, "near", ["auto", "model", *FIVE], noises=SIX_NOISES, seeds=3),
    "replay": lambda grid: _block(grid, "replay", ["auto", *FIVE, *OTHERS]),
    "gym": lambda grid: _block(grid, "good", ["auto", "model", "fqe", "kiv", "2sls"], GYM_ROWS),
    "calibration": _calibration,
    "demand": causal_cells.demand_cells,
    "low-dimensional": causal_cells.low_dimensional_cells,
    "dsprites": causal_cells.sprite_cells,
    "grid": _grid,
}


def cells_of(grid: Grid) -> dict[Cell, list[str]]:
    """Each cell once, with the suites that it belongs to."""
    cells: dict[Cell, list[str]] = {}
    for suite in grid.suites:
        if suite not in SUITES:
            raise unknown("suite", suite, SUITES)
        for cell in dict.fromkeys(SUITES[suite](grid)):
            cells.setdefault(cell, []).append(suite)
    if all(isinstance(cell, PolicyCell) for cell in cells):
        _check_all_used(grid, [cell.setting for cell in cells if isinstance(cell, PolicyCell)])
    elif (grid.tasks or grid.noises or grid.regimes) and not any(isinstance(cell, PolicyCell) for cell in cells):
        raise InputError(f"{', '.join(grid.suites)} takes no task, noise or regime; leave them out")
    if grid.images and "dsprites" not in grid.suites:
        raise InputError("only the dsprites suite takes images; leave them out")
    if not cells:
        raise InputError(f"{', '.join(grid.suites)} has no cell on these axes; leave some out")
    return cells


def _check_all_used(grid: Grid, settings: Sequence[Setting]) -> None:
    """A misspelt or misplaced value must not silently shrink the grid."""
    axes = {"task": (grid.tasks, [*TASKS, *gym_cases.TASKS]), "regime": (grid.regimes, REGIMES + gym_cases.COVERAGES)}
    for axis, (asked, known) in axes.items():
        for name in asked:
            if name not in known:
                raise unknown(axis, name, known)
    for axis, (asked, _) in axes.items():
        for name in asked:
            if all(getattr(setting, axis) != name for setting in settings):
                raise InputError(
                    f"the {axis} {name!r} has no cell in {', '.join(grid.suites)}. The suites and regimes near and "
                    f"replay take {', '.join(TASKS)}; gym and the regimes good and poor take "
                    f"{', '.join(gym_cases.TASKS)}"
                )
    if grid.noises and all(setting.noise is None for setting in settings):
        raise InputError(f"only {', '.join(TASKS)} take a noise; leave it out")
