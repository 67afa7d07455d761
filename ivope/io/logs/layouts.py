"""How other libraries' layouts are told apart, and what their readers share."""

import codecs
import json
import re
from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from ivope.errors import InputError
from ivope.io.logs.limits import Budget
from ivope.io.logs.options import Options, spelled
from ivope.io.logs.steps import Steps
from ivope.ope.data.observations import take

_LONGEST_LINE = 1 << 28


def top_names(path: Path) -> set[str]:
    """The groups of an HDF5 file, the columns of a Parquet file, or the keys of a JSON file's first line."""
    with path.open("rb") as file:
        opening = file.read(64)
    if opening.removeprefix(codecs.BOM_UTF8).lstrip().startswith(b"{"):
        with suppress(ValueError):
            return set(next(json_lines(path)))
    if opening.startswith(b"PAR1"):
        from ivope.io.tables.arrow import open_parquet

        with open_parquet(path) as table:
            return {*table.schema_arrow.names, *(f"{field.name}: {field.type}" for field in table.schema_arrow)}
    if opening.startswith(b"\x89HDF"):
        from ivope.io.logs import h5

        with h5.opened(path, Budget(Options())) as root:
            names = set(root.names())
            first = next(root.paths("data"), "") if "data" in names else ""
            return names | {re.sub(r"\d+/.*", "N", first)}
    return set()


def json_lines(path: Path) -> Iterator[Any]:
    with path.open(encoding="utf-8-sig") as file:
        for number, line in enumerate(iter(lambda: file.readline(_LONGEST_LINE), ""), 1):
            try:
                yield from [json.loads(line)] if line.strip() else ()
            except ValueError as error:
                raise InputError(f"line {number} of {path.name} is not one whole JSON object ({error})") from None


def data_files(folder: Path) -> list[Path]:
    """The JSON and Parquet files in a folder or near it, or in its `data` folder if it has one."""
    root = folder / "data" if (folder / "data").is_dir() else folder
    patterns = (f"{'*/' * depth}*.{kind}" for depth in range(3) for kind in ("json", "parquet"))
    found = (path for pattern in patterns for path in root.glob(pattern))
    return in_order(path for path in found if path.is_file() and not path.name.startswith("."))


def in_order(paths: Iterable[Path]) -> list[Path]:
    """Sorted with numbers as numbers, so that part 10 follows part 9."""
    return sorted(paths, key=lambda path: re.sub(r"\d+", lambda number: number[0].zfill(20), str(path)))


def with_columns(options: Options, available: Collection[str], **columns: str) -> Options:
    """`options`, naming the layout's own column for each field that the caller left alone."""
    taken = list(options.named_columns.values())
    own = {field: name for field, name in columns.items() if name in available and name not in taken}
    unset: dict[str, Any] = {field: name for field, name in own.items() if getattr(options, field) is None}
    return replace(options, **unset)


def believe_done(steps: Steps, options: Options, library: str) -> None:
    """Reads a lone `done` as a termination, as `library` does, unless episodes' lengths show a time limit."""
    if steps.done is None or steps.terminated is not None or steps.truncated is not None or options.explains_ends:
        return
    steps.group_episodes()
    stops = np.flatnonzero(steps.last_rows())
    lengths = np.diff(stops, prepend=-1)
    if steps.done.any() and steps.done[stops[lengths == lengths.max()]].sum() < 2:
        steps.terminated, steps.done = steps.done, None
        steps.notes.append(
            f"Episodes' lengths show no time limit, so every end was taken as a termination, as {library} takes it; "
            f"{spelled('done_means')} or {spelled('time_limit')} overrides this."
        )


def drop_rows_after(steps: Steps, flag: np.ndarray, last: np.ndarray) -> int:
    """Ends each episode at its first `flag`, and counts the rows left out. `last` marks where records stop."""
    if steps.next_obs is None:
        steps.next_obs, steps.no_next = take(steps.obs, np.arange(len(last)) + ~last), last
    earlier, starts = np.cumsum(flag) - flag, np.flatnonzero(np.roll(last, 1))
    later = earlier > np.repeat(earlier[starts], np.diff(starts, append=len(flag)))
    steps.keep(~later)
    return int(later.sum())


def note_unscaled_actions(steps: Steps, options: Options, library: str) -> None:
    """For a library that stores its policy's own output, and keeps no record of the environment's bounds."""
    if options.rescale is None and np.asarray(steps.action).dtype.kind == "f" and (steps.action % 1).any():
        steps.notes.append(
            f"Actions are as stored. {library} by default stores them before scaling [-1, 1] to the environment's "
            f"bounds; if your policies act in those bounds, give them as {spelled('rescale')}."
        )
