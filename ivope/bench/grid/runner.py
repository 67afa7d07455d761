"""Measures the cells that the cache lacks, the longest first, and stores each as it finishes."""

import gc
import json
import time
from collections.abc import Callable, Hashable, Sequence
from concurrent.futures import FIRST_COMPLETED, BrokenExecutor, Executor, Future, wait
from dataclasses import dataclass, field

from filelock import FileLock, Timeout

from ivope import executors, progress
from ivope.bench.cache import fingerprint
from ivope.bench.grid.cell import Cell, Row, folder, store, stored
from ivope.errors import InputError

POLL_SECONDS = 0.5
MOST_AT_ONCE = 200  # each job in hand holds a file open

Measured = tuple[list[list[Row]], float]  # each cell's rows, and the seconds for them all


@dataclass
class Outcome:
    """A cell is in both if some of its rows failed."""

    rows: dict[Cell, list[Row]] = field(default_factory=dict)
    errors: dict[Cell, str] = field(default_factory=dict)


@dataclass(eq=False)
class _Job:
    """Cells that are measured together. The lock keeps another run from measuring them too."""

    cells: list[Cell]
    lock: FileLock
    started: float = 0.0

    @property
    def cost(self) -> float:
        return sum(cell.cost for cell in self.cells)


def measure(cells: Sequence[Cell], device: str, executor: Executor | None = None) -> Outcome:
    """Only this process touches the stored cells, so workers need not share its disk."""
    run = _Run(cells, device, executor)
    if run.waiting:
        label = f"{len(cells)} cells, of which {len(run.outcome.rows)} are cached"
        with progress.tally(label, sum(job.cost for job in run.waiting)) as report:
            run.finish(report)
    return run.outcome


def _measured(cells: Sequence[Cell], device: str, key: str) -> Measured:
    """Runs on one thread wherever it runs, so that the rows do not depend on the number of workers."""
    if cells[0].key(device) != key:
        raise RuntimeError("the worker's ivope or libraries differ from the caller's; install the same versions")
    gc.collect()  # the last cell's arrays
    with executors.alone(threads=1):
        start = time.perf_counter()
        rows = type(cells[0]).measure_together(cells, device)
        return json.loads(json.dumps(rows), parse_constant=lambda name: None), time.perf_counter() - start


class _Run:
    def __init__(self, cells: Sequence[Cell], device: str, executor: Executor | None) -> None:
        self.device, self.executor, self.outcome = device, executor, Outcome()
        self.keys = {cell: cell.key(device) for cell in cells}
        together: dict[Hashable, list[Cell]] = {}
        for cell in self._missing(cells):
            together.setdefault((type(cell), cell.shares), []).append(cell)
        jobs = [
            _Job(own, FileLock(folder() / f"{fingerprint(group, device)}.lock", blocking=False))
            for group, own in together.items()
        ]
        self.waiting = sorted(jobs, key=lambda job: -job.cost)
        self.running: dict[Future[Measured], _Job] = {}
        self.seconds = self.cost = 5.0  # of finished jobs; the head start keeps a tiny first one from setting the pace

    def _missing(self, cells: Sequence[Cell]) -> list[Cell]:
        """Takes from the cache what it has."""
        for cell in cells:
            if (rows := stored(self.keys[cell])) is not None:
                self.outcome.rows[cell] = rows
        return [cell for cell in cells if cell not in self.outcome.rows]

    def finish(self, report: Callable[[float, str], None]) -> None:
        jobs, told = list(self.waiting), False
        try:
            while self.waiting or self.running:
                while self._has_room() and (job := self._claim(report)):
                    self.running[self._start(job)] = job
                if self.running:
                    for future in wait(self.running, POLL_SECONDS, FIRST_COMPLETED).done:
                        self._collect(future, report)
                elif self.waiting:
                    if not told:
                        report(0, "waiting for another run, which is measuring the cells that are left")
                    told = True
                    time.sleep(POLL_SECONDS)
        except OSError as error:
            raise InputError(
                f"cannot write to the cache {folder()}: {error.strerror or error}. Free some space or set IVOPE_CACHE, "
                "and run the command again; the cells stored so far are kept"
            ) from None
        finally:
            for future in self.running:
                future.cancel()
            for job in jobs:
                job.lock.release()

    def _workers(self) -> int:
        if self.executor is None:
            return 1
        capacity = executors.capacity(self.executor)
        return MOST_AT_ONCE if capacity is None else max(1, min(capacity, MOST_AT_ONCE))

    def _has_room(self) -> bool:
        """Jobs are claimed only as workers come free, which leaves the others to any run that shares the cache."""
        try:
            return bool(self.waiting) and len(self.running) < self._workers()
        except (OSError, RuntimeError) as error:
            raise _lost(error) from None

    def _claim(self, report: Callable[[float, str], None]) -> _Job | None:
        """The longest job that no other run has taken or finished."""
        for job in list(self.waiting):
            try:
                job.lock.acquire()
            except Timeout:
                continue
            self.waiting.remove(job)
            missing = self._missing(job.cells)
            if missing:
                job.cells = missing
                return job
            job.lock.release()
            report(job.cost, self._line(job, "measured by another run"))
        return None

    def _start(self, job: _Job) -> Future[Measured]:
        job.started = time.perf_counter()
        arguments = job.cells, self.device, self.keys[job.cells[0]]
        if self.executor is not None:
            try:
                return self.executor.submit(_measured, *arguments)
            except (BrokenExecutor, OSError) as error:
                raise _lost(error) from None
        future: Future[Measured] = Future()
        try:
            future.set_result(_measured(*arguments))
        except Exception as error:
            future.set_exception(error)
        return future

    def _collect(self, future: Future[Measured], report: Callable[[float, str], None]) -> None:
        job = self.running.pop(future)
        try:
            measured, seconds = future.result()
        except Exception as error:
            self.outcome.errors |= dict.fromkeys(job.cells, f"{type(error).__name__}: {error}")
            note = f"failed ({type(error).__name__})"
        else:
            for cell, rows in zip(job.cells, measured, strict=True):
                self.outcome.rows[cell] = rows
                # The cause may pass, as a lack of memory does, so a failure is never stored.
                if failed := [row for row in rows if row.get("status") == "failed"]:
                    self.outcome.errors[cell] = " ".join(failed[0].get("flags", ())) or "no estimate"
                else:
                    store(self.keys[cell], rows)
            self.seconds, self.cost = self.seconds + seconds, self.cost + job.cost
            note = progress.duration(seconds)
        job.lock.release()
        report(job.cost, self._line(job, note))

    def _line(self, job: _Job, note: str) -> str:
        done = len(self.outcome.rows.keys() | self.outcome.errors.keys())
        line = f"[{done}/{len(self.keys)}] {job.cells[0].shares}: {note}"
        pace, now = self.seconds / self.cost, time.perf_counter()
        left = [pace * other.cost for other in self.waiting]
        left += [max(pace * other.cost - (now - other.started), 1.0) for other in self.running.values()]
        if not left:
            return line
        return f"{line}; about {progress.duration(max(sum(left) / (len(self.running) + 1), *left))} left"


def _lost(error: Exception) -> InputError:
    return InputError(f"the executor stopped: {error}. Run again to resume; the cells stored so far are kept")
