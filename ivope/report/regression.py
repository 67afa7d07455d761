"""The report of one regression fit."""

from typing import Any

import pandas as pd

from ivope.report import estimate_charts
from ivope.report.contents import Block, Chart, Contents, Remarks, Section, Table, number, settings_table

MOST_ROWS = 25
_NUMBERS = ["value", "std_error", "low", "high"]


def contents(document: dict[str, Any]) -> Contents:
    estimator = document["estimator"] + (f" ({document['chosen']})" if document.get("chosen") else "")
    facts = {
        "estimator": estimator,
        "rows": f"{document['rows']:,}",
        "seconds": number(document["seconds"], digits=3),
        "status": document["status"],
    }
    answer: list[Block] = [
        Remarks(
            "The fit", document["flags"] or ["No check raised a flag."], document["status"], bool(document["flags"])
        ),
        *_coefficients(document["coefficients"]),
    ]
    measured = [(name.replace("_", " "), value) for name, value in document["diagnostics"].items() if value is not None]
    diagnostics = Table("diagnostics", "Diagnostics", pd.DataFrame(measured, columns=["diagnostic", "value"]))
    curve = estimate_charts.curve_frame({(estimator, "fit"): document["curve"]})
    chart = Chart("curves", "Learning curve", "The estimator's own loss.", curve, estimate_charts.curves)
    sections = [
        Section("Result", answer),
        Section("Diagnostics", [diagnostics] if measured else []),
        Section("Learning curve", [] if curve.empty else [chart]),
        Section("Settings", settings_table("settings", "Settings", document["settings"])),
    ]
    lead = "The effect of the treatments on the outcome, if the instruments act on the outcome only through them."
    return Contents("IV regression", [lead], facts, sections)


def _coefficients(rows: list[dict[str, Any]]) -> list[Block]:
    if not rows:
        return []
    frame = pd.DataFrame(rows, columns=["name", *_NUMBERS]).astype(dict.fromkeys(_NUMBERS, float))
    drawn, caption = frame, ""
    if len(frame) > MOST_ROWS:
        drawn = frame.loc[frame.value.abs().nlargest(MOST_ROWS).index]
        caption = f"The {MOST_ROWS} largest of {len(frame):,}, each in its own column's units."
    shown = frame.dropna(axis="columns", how="all").rename(
        columns={"std_error": "standard error", "low": "95% low", "high": "95% high"}
    )
    return [
        Chart("effects", "Effects", caption, drawn, estimate_charts.coefficients),
        Table("coefficients", "Coefficients", frame, shown=shown),
    ]
