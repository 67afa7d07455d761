"""Figures and tables as PNG, SVG and CSV files."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import pandas as pd

from ivope.files import PathLike, atomic_path
from ivope.report.contents import Chart, Contents, Table


def csv(frame: pd.DataFrame) -> bytes:
    """Numbers keep every digit. Text that a spreadsheet would run as a formula gets a leading apostrophe."""
    safe = frame.apply(lambda column: column if pd.api.types.is_numeric_dtype(column) else column.map(_inert))
    return safe.rename(columns=_inert).to_csv(index=False, lineterminator="\r\n").encode(errors="backslashreplace")


def _inert(cell: Any) -> Any:
    risky = isinstance(cell, str) and (cell.startswith(("\t", "\r")) or cell.lstrip().startswith(("=", "+", "-", "@")))
    return f"'{cell}" if risky else cell


def files_of(block: Chart | Table) -> dict[str, bytes]:
    """By suffix."""
    pictures = {"png": block.sheet.png, "svg": block.sheet.svg} if isinstance(block, Chart) else {}
    return pictures | {"csv": csv(block.frame)}


def prefixes(reports: Sequence[Contents]) -> list[str]:
    """What sets one document's files apart from another's."""
    return [f"{index}-" if len(reports) > 1 else "" for index in range(1, len(reports) + 1)]


def save(reports: Sequence[Contents], folder: PathLike) -> None:
    for prefix, contents in zip(prefixes(reports), reports, strict=True):
        blocks: list[Chart | Table] = [*contents.charts, *contents.tables]
        for block in blocks:
            for suffix, data in files_of(block).items():
                with atomic_path(Path(folder, f"{prefix}{block.name}.{suffix}")) as scratch:
                    scratch.write_bytes(data)
