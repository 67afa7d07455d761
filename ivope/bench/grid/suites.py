"""The named suites, each a function from what was asked to its cells."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import product
from pathlib import Path
from typing import Any

from ivope.bench import gym_cases
from ivope.bench.cache import fingerprint
from ivope.bench.families import FAMILIES, PARTS
from ivope.bench.grid import causal_cells
from ivope.bench.grid.accuracy import Choice, PolicyCell, Setting
from ivope.bench.grid.axes import Grid
from ivope.bench.grid.cell import Cell
from ivope.bench.own import Own
from ivope.bench.regimes import REGIMES, ROWS
from ivope.bench.robots import cases as robots
from ivope.bench.scoring import FIVE
from ivope.bench.tasks import TASKS, load_task
from ivope.bench.tasks.wrapped import GymnasiumTask, registered_spec
from ivope.errors import InputError, unknown
from ivope.ope.data.policies import Policy

THREE_NOISES = (0.0, 0.3, 0.5)
SIX_NOISES = (0.0, 0.1, 0.2, 0.3, 0.4, 0.5)
GYM_ROWS = 100_000
FAMILY_LOGS = 5
OTHERS = ["model", "deepiv", "agmm", "2sls"]
BUILT_IN = [*TASKS, *gym_cases.TASKS, *FAMILIES, *robots.ROBOTS]


def _block(
    grid: Grid,
    regime: str,
    estimators: Sequence[str],
    rows: int = ROWS,
    noises: Sequence[float] = (0.3,),
    seeds: int = 1,
    tasks: Iterable[str] = (),
    horizon: int | None = None,
) -> Iterator[PolicyCell]:
    """A product of axes. The grid's tasks and regimes select from it, and its other axes replace the block's own."""
    bsuite = regime in REGIMES
    if regime not in (grid.regimes or [regime]):
        return
    chosen = [task for task in tasks or (TASKS if bsuite else gym_cases.TASKS) if task in (grid.tasks or [task])]
    levels: Sequence[float | None] = (grid.noises or noises) if bsuite else [None]
    for task, size, noise, seed in product(chosen, grid.rows or [rows], levels, grid.seeds_or(seeds)):
        yield from _cells(
            grid, Setting(task, regime, size, seed, noise, grid.gamma, grid.horizon or horizon), estimators
        )


def _cells(grid: Grid, setting: Setting, estimators: Sequence[str]) -> list[PolicyCell]:
    return [PolicyCell(setting, estimator) for estimator in grid.estimators or map(Choice, estimators)]


def _own(grid: Grid) -> Iterator[Cell]:
    """The user's policies, on our simulator of a task where we have one."""
    acts = [*(grid.policies or {}).values(), grid.behaviour]
    # A runtime may hide the weights that it loaded, so the files count too.
    files = [fingerprint(Path(path).read_bytes()) for act in acts if act and (path := Policy("own", act).path)]
    for name in grid.tasks:
        for noise in (grid.noises or [0.0]) if name in TASKS else [None]:
            own = Own((_simulator(name, noise), grid.policies, grid.behaviour, files))
            for rows, seed in product(grid.rows or [GYM_ROWS], grid.seeds_or(1)):
                yield from _cells(
                    grid, Setting(name, "own", rows, seed, noise, grid.gamma, grid.horizon, own), ["auto"]
                )


def _simulator(name: str, noise: float | None) -> Any:
    if name in TASKS:
        return load_task(name, noise or 0.0)
    if name in gym_cases.TASKS:
        return type(gym_cases.TASKS[name].task)()
    GymnasiumTask(spec := registered_spec(name))  # refuses its actions now, if it must
    return spec


def _families(grid: Grid) -> Iterator[Cell]:
    if grid.gamma is not None or grid.horizon:
        raise InputError("each family has its own discount and horizon; leave them out")
    for part, families in PARTS.items():
        for family in families:
            if part in (grid.regimes or [part]) and family.name in (grid.tasks or [family.name]):
                for rows, seed in product(grid.rows or [family.rows], grid.seeds_or(FAMILY_LOGS)):
                    yield from _cells(grid, Setting(family.name, part, rows, seed), ["auto"])


def _robots(grid: Grid) -> Iterator[Cell]:
    for name, rows, seed in product(robots.ROBOTS, grid.rows or [robots.ROWS], grid.seeds_or(1)):
        if name in (grid.tasks or robots.USUAL):
            yield from _cells(grid, Setting(name, "checkpoints", rows, seed, None, grid.gamma, grid.horizon), ["auto"])


def _episodes(grid: Grid) -> Iterator[Cell]:
    """Episode reward under each task's usual time limit."""
    for name in ("CartPole-v1", "Acrobot-v1", "Pendulum-v1"):
        yield from _block(grid, "good", ["auto"], GYM_ROWS, tasks=[name], horizon=gym_cases.TASKS[name].task.time_limit)
    yield from _block(grid, "replay", ["auto"], GYM_ROWS, horizon=1000)


def _grid(grid: Grid) -> Iterator[Cell]:
    if grid.policies:
        yield from _own(grid)
        return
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
    "families": _families,
    "robots": _robots,
    "episodes": _episodes,
    "demand": causal_cells.demand_cells,
    "low-dimensional": causal_cells.low_dimensional_cells,
    "dsprites": causal_cells.sprite_cells,
    "grid": _grid,
}


def cells_of(grid: Grid) -> dict[Cell, list[str]]:
    """Each cell once, with the suites that it belongs to."""
    if grid.policies and (grid.suites != ("grid",) or grid.regimes):
        raise InputError("a suite or a regime brings its own policies and logs; leave it out to use yours")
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
    tasks = grid.tasks if grid.policies else BUILT_IN
    axes = {"task": (grid.tasks, tasks), "regime": (grid.regimes, [*REGIMES, *gym_cases.COVERAGES, *PARTS])}
    for axis, (asked, known) in axes.items():
        for name in asked:
            if name not in known:
                others = ". Any other Gymnasium id needs --policy and --behaviour" * (axis == "task")
                raise InputError(f"{unknown(axis, name, known)}{others}")
    for axis, (asked, _) in axes.items():
        for name in asked:
            if all(getattr(setting, axis) != name for setting in settings):
                raise InputError(
                    f"the {axis} {name!r} has no cell in {', '.join(grid.suites)}. The suites and regimes near and "
                    f"replay take {', '.join(TASKS)}; gym and the regimes good and poor take "
                    f"{', '.join(gym_cases.TASKS)}; robots takes {', '.join(robots.ROBOTS)}; families and its parts "
                    "take the rest"
                )
    if grid.noises and all(setting.noise is None for setting in settings):
        raise InputError(f"only {', '.join(TASKS)} take a noise; leave it out")
