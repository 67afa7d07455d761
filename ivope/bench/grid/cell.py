"""The unit of a benchmark, and how a finished one is kept."""

import json
import platform
from abc import ABC, abstractmethod
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from functools import cache
from importlib import metadata
from pathlib import Path
from typing import Any, ClassVar, Self

from ivope.bench.cache import fingerprint
from ivope.files import atomic_path, cache_folder, source_digest

Row = dict[str, Any]

LIBRARIES = ("numpy", "scipy", "torch", "numba", "gymnasium", "stable-baselines3")


@dataclass(frozen=True)
class Cell(ABC):
    """One measurement. A subclass is a frozen dataclass of plain values, since its `repr` goes into its key.

    `sources` are patterns for the files that shape its rows: within the package, or within `agents` or `envs`.
    """

    sources: ClassVar[tuple[str, ...]] = ("**/*.py",)

    @property
    @abstractmethod
    def label(self) -> str:
        """What the cell is called in progress lines and among failures."""

    @abstractmethod
    def measure(self, device: str) -> list[Row]:
        """Rows for JSON. One whose `status` is `failed` is reported, and makes the next run try the cell again."""

    @property
    def cost(self) -> float:
        """Rough seconds on one core. They order the work and forecast the time left."""
        return 10.0

    @property
    def shares(self) -> Hashable:
        """Cells for which this is equal go to `measure_together`. Its `str` names them."""
        return self.label

    @classmethod
    def measure_together(cls, cells: Sequence[Self], device: str) -> list[list[Row]]:
        """Each cell's rows, which must not depend on its companions."""
        return [cell.measure(device) for cell in cells]

    def key(self, device: str) -> str:
        return fingerprint(self, device, source_digest(self.sources), versions())


@cache
def versions() -> dict[str, str]:
    return {"python": ".".join(platform.python_version_tuple()[:2])} | {
        name: metadata.version(name) for name in LIBRARIES
    }


def folder() -> Path:
    return cache_folder() / "benchmark"


def stored(key: str) -> list[Row] | None:
    """None if the cell is missing, or was cut short by a loss of power."""
    try:
        rows = json.loads((folder() / f"{key}.json").read_bytes())
    except (OSError, ValueError):
        return None
    return rows if isinstance(rows, list) else None


def store(key: str, rows: list[Row]) -> None:
    with atomic_path(folder() / f"{key}.json") as scratch:
        scratch.write_text(json.dumps(rows, allow_nan=False), encoding="utf-8")
