"""A result as plain text. No markup is interpreted, so users' names appear as typed."""

import math
import textwrap
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from rich.cells import cell_len

if TYPE_CHECKING:
    from ivope.ope.result import Estimate, Result

WIDTH = 110


def printable(text: str) -> str:
    """Control characters are spelled out, so that a name cannot drive the terminal."""
    return "".join(letter if letter.isprintable() else repr(letter)[1:-1] for letter in text)


def aligned(rows: Sequence[Sequence[str]], left: Sequence[int]) -> list[str]:
    """Lines of columns, which are flush right unless their number is in `left`."""
    cells = [[printable(cell) for cell in row] for row in rows]
    widths = [max(map(cell_len, column)) for column in zip(*cells, strict=True)]

    def padded(index: int, cell: str) -> str:
        space = " " * (widths[index] - cell_len(cell))
        return cell + space if index in left else space + cell

    return ["  ".join(padded(index, cell) for index, cell in enumerate(row)).rstrip() for row in cells]


def describe(result: "Result") -> str:
    size = max((abs(row.value) for row in result.estimates if row.value), default=1.0)

    def number(value: float | None, sign: str = "") -> str:
        if value is None:
            return ""
        if not 1e-3 <= size < 1e7:
            return f"{value:{sign}.3e}"
        return f"{value:{sign}z.{max(0, 3 - math.floor(math.log10(size * 0.99)))}f}"

    def interval(low: float | None, high: float | None) -> str:
        return "" if low is None else f"{number(low)} to {number(high)}"

    order = result.ranking if result.selected else list(dict.fromkeys(row.policy for row in result.estimates))
    estimates = sorted(result.estimates, key=lambda row: order.index(row.policy))
    remarks = list(dict.fromkeys(flag for row in estimates for flag in row.flags))

    def cells(row: "Estimate") -> dict[str, str]:
        error = None if row.truth is None or row.raw_value is None else row.raw_value - row.truth
        marks = "".join(f" [{remarks.index(flag) + 1}]" for flag in row.flags)
        return {
            "policy": row.policy,
            "estimator": row.estimator + (f" ({row.chosen})" if row.chosen else ""),
            "estimate": number(row.value),
            "95% interval": interval(row.low, row.high) + " *" * (row.interval == "sampling"),
            "truth": number(row.truth),
            "error": number(error, "+"),
            "seconds": f"{row.seconds:.1f}",
            "status": row.status + marks,
        }

    rows = [cells(row) for row in estimates]
    for log in result.logs:
        name = "the log" if len(result.logs) == 1 else f"log of {', '.join(log['policies'])}"
        own = {"estimate": number(log["return"]) or "unknown", "95% interval": interval(log["low"], log["high"])}
        rows.append({"policy": f"({name})", "estimator": "its own return"} | own)
    if any(row.truth is not None for row in estimates) and result.logs:
        rows.append({"policy": "(bound)", "estimator": "best allowed", "estimate": number(result.logs[0]["bounds"][1])})
    columns = [name for name in rows[0] if any(row.get(name) for row in rows)]
    left = [index for index, name in enumerate(columns) if name in ("policy", "estimator", "status")]
    table = aligned([columns, *([row.get(name, "") for name in columns] for row in rows)], left)
    table.insert(1, "-" * max(map(cell_len, table)))

    after = ["* Sampling error only; the fit's own approximation error is not included."] * any(
        row.interval == "sampling" for row in estimates
    )
    after += [f"[{index + 1}] {flag}" for index, flag in enumerate(remarks)]
    after += _reasons(estimates) + [f"Note: {note}" for note in result.notes]
    heading = [f"Value: the return discounted at gamma {result.gamma:g}, no time limit.", *map(_log_line, result.logs)]
    blocks = [_wrapped(heading), table, _wrapped(after), _wrapped(_choice(result, number)) if result.selected else []]
    return "\n\n".join("\n".join(block) for block in blocks if block)


def _wrapped(paragraphs: list[str]) -> list[str]:
    options: dict[str, Any] = {"subsequent_indent": "    ", "break_long_words": False, "break_on_hyphens": False}
    return [textwrap.fill(printable(text), WIDTH, **options) for text in paragraphs]


def _log_line(log: dict[str, Any]) -> str:
    name = f" ({log['name']})" if log.get("name") else ""
    return f"Log{name}: {log['rows']:,} rows, {log['start_states']:,} start states."


def _reasons(estimates: list["Estimate"]) -> list[str]:
    """Each of auto's reasons once, with the policies that it holds for unless it holds for all."""
    policies: dict[str, list[str]] = {}
    for row in estimates:
        if row.why:
            policies.setdefault(row.why, []).append(row.policy)
    return [f"auto{' for ' + ', '.join(names) if len(policies) > 1 else ''}: {why}" for why, names in policies.items()]


def _choice(result: "Result", number: Any) -> list[str]:
    if result.winner is None:
        return ["No winner: every estimate failed."]
    best = result.leading[0]
    lines = [f"Winner: {result.winner}" + " (its estimate is unreliable)" * (best.status != "ok")]
    if result.tied:
        lines.append(f"Cannot be told from it: {', '.join(result.tied)}")
    elif len(result.ranking) > 1:
        lines.append("It is better than every other candidate.")
    gain = result.difference(result.winner)
    if gain is None or gain.low is None or gain.high is None:
        lines.append("Whether it beats the logging policy is unknown: there is no interval for the difference.")
    else:
        verdict = "It beats" if gain.low > 0 else "It is worse than" if gain.high < 0 else "It cannot be told from"
        spread = f"{number(gain.value, '+')} ({number(gain.low, '+')} to {number(gain.high, '+')})"
        lines.append(f"{verdict} the logging policy: the difference is {spread}.")
    return lines
