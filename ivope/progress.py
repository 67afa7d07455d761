"""Progress on standard error. The library is silent unless a caller turns it on with `showing`."""

import threading
from collections.abc import Callable, Iterator
from concurrent.futures import CancelledError
from contextlib import contextmanager
from contextvars import ContextVar
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from rich.progress import Progress

_display: ContextVar["Progress | None"] = ContextVar("progress", default=None)
_stop: ContextVar[threading.Event | None] = ContextVar("stop", default=None)


@contextmanager
def showing() -> Iterator[None]:
    """Shows the stages run inside the block: as bars on a terminal, as one line each elsewhere."""
    from rich.console import Console
    from rich.progress import BarColumn, Progress, TextColumn, TimeElapsedColumn

    console = Console(stderr=True, markup=False, highlight=False, emoji=False)
    columns = TextColumn("{task.description}", markup=False), BarColumn(), TimeElapsedColumn()
    display = Progress(
        *columns,
        console=console,
        transient=True,
        redirect_stdout=False,
        refresh_per_second=4,
        disable=not console.is_terminal,
    )
    token = _display.set(display)
    try:
        with display:
            yield
    finally:
        _display.reset(token)


@contextmanager
def stage(label: str, total: float | None = None) -> Iterator[Callable[[float], None]]:
    """One stage of work. Yields `advance(amount)`, whose amounts add up to `total`."""
    display = _display.get()
    if display is None:
        yield lambda amount: None
        return
    if display.disable:
        display.console.print("  " * len(display.tasks) + label)
    task = display.add_task(label, total=total)
    try:
        yield lambda amount: display.advance(task, amount)
    finally:
        display.remove_task(task)


@contextmanager
def tally(label: str, total: float) -> Iterator[Callable[[float, str], None]]:
    """A long run of like pieces. Yields `report(amount, line)`, which advances the bar and prints a line that stays.

    Off a terminal those lines are all that is shown, as each piece's own stages would bury them.
    """
    display = _display.get()
    with stage(label, total) as advance:

        def report(amount: float, line: str) -> None:
            advance(amount)
            if display:
                display.console.print(line, soft_wrap=True)

        token = _display.set(None if display is None or display.disable else display)
        try:
            yield report
        finally:
            _display.reset(token)


def duration(seconds: float) -> str:
    """As roughly as a forecast deserves."""
    minutes = round(seconds / 60)
    return f"{seconds:.0f} s" if seconds < 90 else f"{minutes} min" if minutes < 120 else f"{minutes / 60:.1f} h"


def stop_at(event: threading.Event) -> None:
    """Makes `steps` in this context raise `CancelledError` once `event` is set, as no interrupt reaches a thread."""
    _stop.set(event)


def steps(label: str, count: int) -> Iterator[int]:
    """`range(count)`, shown as a stage."""
    stop = _stop.get()
    with stage(label, count) as advance:
        for step in range(count):
            if stop and stop.is_set():
                raise CancelledError
            yield step
            advance(1)
