"""An evaluation as it is printed."""

from typing import TYPE_CHECKING, Any

from rich.cells import cell_len

from ivope.ope.estimates import Estimate
from ivope.report import cells, sentences
from ivope.report.text import aligned, counted, wrapped

if TYPE_CHECKING:
    from ivope.ope.result import Result

# Of outcomes and of segments. The document has them all.
MOST_ROWS = 120


def describe(result: "Result") -> str:
    marks: dict[str, int] = {}

    def status(row: Estimate) -> str:
        return row.status + "".join(f" [{marks.setdefault(flag, len(marks) + 1)}]" for flag in row.flags)

    tables = [cells.estimates(result, status), *(cells.breakdown(result, kind, status) for kind in cells.KINDS)]
    shown = [tables[0], *(table[:MOST_ROWS] for table in tables[1:])]
    used = " ".join(row.get("status", "") for table in shown for row in table)
    flags = [f"[{number}] {flag}" for flag, number in marks.items() if f"[{number}]" in used]
    blocks = [
        wrapped([f"Value: {sentences.value(result)}.", *map(_log_line, result.logs)]),
        *(_table(rows, len(table) - len(rows)) for rows, table in zip(shown, tables, strict=True) if rows),
        wrapped([*flags, *sentences.reasons(result), *(f"Note: {note}" for note in sentences.notes(result))]),
        wrapped(sentences.verdict(result) if result.selected else []),
    ]
    return "\n\n".join("\n".join(block) for block in blocks if block)


def _table(rows: list[cells.Cells], left_out: int) -> list[str]:
    left = [index for index, name in enumerate(rows[0]) if name in cells.WORDS]
    header, *lines = aligned([list(rows[0]), *(list(row.values()) for row in rows)], left)
    rest = [f"The document (--json or --out) has {counted(left_out, 'more row')}."] * bool(left_out)
    return [header, "-" * max(map(cell_len, [header, *lines])), *lines, *rest]


def _log_line(log: dict[str, Any]) -> str:
    name = f" ({log['name']})" if log.get("name") else ""
    return f"Log{name}: {counted(log['rows'], 'row')}, {counted(log['start_states'], 'start state')}."
