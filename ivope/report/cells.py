"""An evaluation's tables as cells of text, for the terminal and the page alike."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from ivope.ope.choice import Lead
from ivope.ope.estimates import Estimate

if TYPE_CHECKING:
    from ivope.ope.result import Result

Cells = dict[str, str]
Status = Callable[[Estimate], str]

# These average the log's rewards under weights, so how evenly the weights fall is a main fact about them.
WEIGHTED = {"ips", "snips", "dr", "wis", "wdr", "dice"}
KINDS = ("outcome", "segment")
WORDS = (*KINDS, "policy", "estimator", "status")


@dataclass(frozen=True)
class Digits:
    """Writes numbers with the decimals that give four digits at this `size`, so that a column lines up."""

    size: float
    percent: bool = False

    @classmethod
    def of(cls, rows: Sequence[Estimate]) -> "Digits":
        size = max((abs(row.value) for row in rows if row.value), default=1.0)
        return cls(size, all(row.diagnostics.get("chance") for row in rows))

    def __call__(self, value: float | None, sign: str = "") -> str:
        if value is None:
            return ""
        if self.percent:
            return f"{value:{sign}z.{max(1, -math.floor(math.log10(max(self.size, 1e-6))))}%}"
        if not 1e-3 <= self.size < 1e7:
            return f"{value:{sign}.3e}"
        return f"{value:{sign}z.{max(0, 3 - math.floor(math.log10(self.size * 0.99)))}f}"

    def interval(self, low: float | None, high: float | None, sign: str = "") -> str:
        return "" if low is None else f"{self(low, sign)} to {self(high, sign)}"

    def lead(self, lead: Lead) -> str:
        return self(lead.value, "+") + ("" if lead.percent is None else f" ({lead.percent:+z,.1f}%)")


def in_order(result: "Result", rows: Sequence[Estimate]) -> list[Estimate]:
    """Best policy first in a selection, and otherwise as given."""
    names = result.ranking if result.selected else dict.fromkeys(row.policy for row in result.estimates)
    place = {name: index for index, name in enumerate(names)}
    return sorted(rows, key=lambda row: place[row.policy])


def estimates(result: "Result", status: Status = lambda row: row.status) -> list[Cells]:
    """Each estimate, then each log's own return."""
    digits, first = Digits.of(result.estimates), result.estimates[0].estimator
    leads = {lead.policy: digits.lead(lead) for lead in result.leads} if result.selected else {}
    if result.baseline is not None:
        leads[result.baseline] = "baseline"
    rows = [
        _cells(row, digits)
        | {
            "lead": leads.get(row.policy, "") if row.estimator == first else "",
            "truth": digits(row.truth),
            "error": digits(None if row.truth is None or row.raw_value is None else row.raw_value - row.truth, "+"),
            "effective rows": _effective_rows(row),
            "seconds": f"{row.seconds:.1f}",
            "status": status(row),
        }
        for row in in_order(result, result.estimates)
    ]
    is_baseline = {"lead": "baseline"} if result.selected and result.baseline is None else {}
    rows += [_own(result, log, log, digits) | {"estimator": "its own return"} | is_baseline for log in result.logs]
    if any(row.truth is not None for row in result.estimates) and result.logs:
        rows.append({"policy": "(bound)", "estimator": "best allowed", "estimate": digits(result.logs[0]["bounds"][1])})
    return _without_empty_columns(rows)


def groups(result: "Result", kind: str) -> dict[str, list[Estimate]]:
    """The rows of each outcome or of each segment, as `kind` says."""
    found: dict[str, list[Estimate]] = {}
    for row in getattr(result, f"{kind}s"):
        found.setdefault(getattr(row, kind), []).append(row)
    return {name: in_order(result, rows) for name, rows in found.items()}


def breakdown(result: "Result", kind: str, status: Status = lambda row: row.status) -> list[Cells]:
    """The estimates of each outcome or segment, each followed by the log's own."""
    table = []
    for name, rows in groups(result, kind).items():
        # Outcomes have units of their own.
        digits = Digits.of(rows if kind == "outcome" else result.segments)
        cells = [_cells(row, digits) | {"effective rows": _effective_rows(row), "status": status(row)} for row in rows]
        cells += [
            _own(result, log, log[f"{kind}s"][name], digits) for log in result.logs if name in log.get(f"{kind}s", ())
        ]
        table += [{kind: str(name)} | row for row in cells]
    return _without_empty_columns(table)


def _cells(row: Estimate, digits: Digits) -> Cells:
    return {
        "policy": row.policy,
        "estimator": row.estimator + (f" ({row.chosen})" if row.chosen else ""),
        "estimate": digits(row.value),
        "95% interval": digits.interval(row.low, row.high),
    }


def _own(result: "Result", log: Mapping[str, Any], own: Mapping[str, Any], digits: Digits) -> Cells:
    return {
        "policy": "(the log)" if len(result.logs) == 1 else f"(log of {', '.join(log['policies'])})",
        "estimate": digits(own["return"]) or "unknown",
        "95% interval": digits.interval(own["low"], own["high"]),
    }


def _effective_rows(row: Estimate) -> str:
    count = row.diagnostics.get("effective_rows")
    weighted = WEIGHTED & {row.estimator.partition("#")[0], row.chosen}
    return f"{count:,.0f}" if weighted and count is not None else ""


def _without_empty_columns(rows: list[Cells]) -> list[Cells]:
    columns = [name for name in (rows[0] if rows else ()) if any(row.get(name) for row in rows)]
    return [{name: row.get(name, "") for name in columns} for row in rows]
