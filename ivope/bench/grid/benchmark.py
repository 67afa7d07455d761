"""`benchmark`: a grid in, and its result document out."""

import json
import platform
import re
from concurrent.futures import Executor
from pathlib import Path
from typing import Any

import ivope
from ivope import executors
from ivope.bench.grid.axes import Grid
from ivope.bench.grid.cell import versions
from ivope.bench.grid.runner import measure
from ivope.bench.grid.suites import cells_of
from ivope.files import cache_folder

FORMAT = 1


def benchmark(
    suites: Any = (), *, device: str = "auto", executor: Executor | None = None, **axes: Any
) -> dict[str, Any]:
    """Measures estimators against true values, and returns the result document. Finished cells are cached.

    Args:
        suites: the name of a preset, such as `quick`, or several. With none, the grid is the product of the axes.
        device: `cpu`, which `auto` also means at these sizes, `cuda` or `cuda:N`.
        executor: any `concurrent.futures` executor. The rows are the same with any, but for their `seconds`.
        axes: `tasks`, `noises`, `regimes`, `estimators`, `seeds` and `rows`, each one value or several;
            `first_seed`; `gamma` and `horizon`, as in `evaluate`; and `images`, the path of the dSprites archive.
            An estimator is anything that `evaluate` takes. With `policies`, and the `behaviour` that records the log,
            a task is any Gymnasium id.
    """
    grid, executor = Grid.of({"suites": suites, **axes}), executors.checked_executor(executor)
    cells, device = cells_of(grid), _device(str(device), executor)
    outcome = measure(list(cells), device, executor)
    return {
        "format": FORMAT,
        "kind": "benchmark",
        "grid": grid.to_dict() | ({"images": Path(grid.images).name} if grid.images else {}),
        "machine": {
            "cpu": _processor(),
            "cores": executors.cores(),
            "device": device,
            "versions": {"ivope": ivope.__version__} | versions(),
        },
        "rows": [row | {"suites": list(names)} for cell, names in cells.items() for row in outcome.rows.get(cell, ())],
        "failures": [
            {"cell": cell.label, "error": _without_paths(outcome.errors[cell])}
            for cell in cells
            if cell in outcome.errors
        ],
    }


def to_json(document: dict[str, Any]) -> str:
    """Compact, with a line for each row, so that two versions of a result can be compared."""

    def text(value: Any) -> str:
        if isinstance(value, list) and value:
            return "[\n" + ",\n".join(json.dumps(row, allow_nan=False, separators=(",", ":")) for row in value) + "\n]"
        return json.dumps(value, allow_nan=False)

    return "{\n" + ",\n".join(f'"{name}": {text(value)}' for name, value in document.items()) + "\n}"


def _device(name: str, executor: Executor | None) -> str:
    """Settled without torch where possible, as loading it would take longer than reading a cached grid."""
    if name in ("cpu", "auto"):
        return "cpu"
    if isinstance(executor, executors.DaskCluster) and re.fullmatch(r"cuda(:\d+)?", name):
        return "cuda:0" if name == "cuda" else name  # the workers may have GPUs that this machine lacks
    from ivope.numerics.devices import device_named

    return str(device_named(name))


def _processor() -> str:
    listing = Path("/proc/cpuinfo")
    named = re.search(r"model name\s*: (.*)", listing.read_text()) if listing.exists() else None
    return named[1] if named else platform.processor() or platform.machine()


def _without_paths(error: str) -> str:
    """A result is for sharing."""
    for path, name in ((cache_folder(), "CACHE"), (Path.home(), "~")):
        error = error.replace(str(path), name) if path.name else error
    return error
