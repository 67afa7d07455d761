"""Cells and policies that misbehave on cue. They live in a module that a spawned worker can import."""

import os
import signal
from dataclasses import dataclass
from pathlib import Path

from ivope.bench.grid.cell import Cell


def die_once(marker):
    if not Path(marker).exists():
        Path(marker).touch()
        os.kill(os.getpid(), signal.SIGKILL)


@dataclass(frozen=True)
class Square(Cell):
    """Writes its number in `folder/diary` whenever it is measured."""

    sources = ("errors.py",)

    number: int
    folder: str
    fault: str = ""

    @property
    def label(self):
        return f"square {self.number}"

    @property
    def cost(self):
        return self.number

    def measure(self, device):
        with Path(self.folder, "diary").open("a") as file:
            print(self.number, file=file)
        mended = Path(self.folder, "mended").exists()
        if self.fault == "dies":
            die_once(Path(self.folder, "died"))
        if self.fault == "raises" and not mended:
            raise MemoryError("no room")
        if self.fault == "diverges" and not mended:
            return [{"value": float("nan"), "status": "failed", "flags": ["It diverged."]}]
        return [{"value": self.number**2}]


def diary(folder):
    return [int(line) for line in Path(folder, "diary").read_text().split()]


def timeless(rows):
    return [row | {"seconds": None} for row in rows]


def call(parcel, *arguments):
    return parcel.open()(*arguments)
