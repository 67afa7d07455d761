"""The report of one regression fit."""

from functools import partial
from typing import Any

import pandas as pd

from ivope.report import estimate_charts
from ivope.report.contents import Block, Chart, Contents, Remarks, Section, Table, number, settings_table
from ivope.report.sheet import BLUE, GREY, Key, Sheet

MOST_ROWS = 25
_NUMBERS = ["value", "std_error", "low", "high"]
_TITLES = {"std_error": "standard error", "low": "95% low", "high": "95% high"}


def contents(document: dict[str, Any]) -> Contents:
    estimator = document["estimator"] + (f" ({document['chosen']})" if document.get("chosen") else "")
    facts = {
        "estimator": estimator,
        "rows": f"{document['rows']:,}",
        "seconds": number(document["seconds"], digits=3),
        "status": document["status"],
    }
    if document.get("missing_rows"):
        facts["rows with missing values, left out"] = f"{document['missing_rows']:,}"
    flags = document["flags"]
    answer: list[Block] = [
        *_average_effect(document),
        Remarks(
            "The fit",
            [*(flags or ["No check raised a flag."]), *document.get("notes", [])],
            document["status"],
            bool(flags),
        ),
        *_band(document),
        *_coefficients(document["coefficients"]),
    ]
    measured = [(name.replace("_", " "), value) for name, value in measurements(document).items()]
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


def measurements(document: dict[str, Any]) -> dict[str, float]:
    """The diagnostics that are numbers, with a set's bounds under names of their own."""
    flat = pd.json_normalize(document["diagnostics"], sep="_").to_dict("records")
    return {name: value for own in flat for name, value in own.items() if not isinstance(value, bool | None)}


def _average_effect(document: dict[str, Any]) -> list[Block]:
    titles = {"average_effect": f"effect of {document.get('treatment')}", "line": "a straight line's slope"}
    if not (rows := [{"name": title} | document[key] for key, title in titles.items() if document.get(key)]):
        return []
    frame = _frame(rows)
    caption = "The instruments do not bound it." if frame.low.isna()[0] else ""
    return [Table("average-effect", "Average effect", frame, caption, shown=frame.rename(columns=_TITLES))]


def _band(document: dict[str, Any]) -> list[Block]:
    if not document.get("band"):
        return []
    caption = "The mean outcome if the treatment were set to each value, between its 5th and 95th percentiles."
    frame = pd.DataFrame(document["band"], columns=["x", "value", "low", "high", "line"]).astype(float)
    return [Chart("band", "Curve", caption, frame, partial(_band_sheet, str(document["treatment"])))]


def _band_sheet(treatment: str, frame: pd.DataFrame) -> Sheet:
    curve, line = Key("curve and 95% band", BLUE, "", "-"), Key("straight line", GREY, "", "--")
    sheet = Sheet(["Mean outcome"], [curve, line], size=(4.8, 3.2), columns=2)
    (axes,) = sheet.panels
    axes.fill_between(frame.x, frame.low, frame.high, color=BLUE, alpha=0.2, linewidth=0)
    axes.plot(frame.x, frame.value, **curve.style)
    axes.plot(frame.x, frame.line, **line.style)
    axes.set_xlabel(treatment, parse_math=False)
    return sheet


def _frame(rows: list[dict[str, Any]]) -> pd.DataFrame:
    return pd.DataFrame(rows, columns=["name", *_NUMBERS]).astype(dict.fromkeys(_NUMBERS, float))


def _coefficients(rows: list[dict[str, Any]]) -> list[Block]:
    if not rows:
        return []
    frame = _frame(rows)
    drawn, caption = frame, ""
    if len(frame) > MOST_ROWS:
        drawn = frame.loc[frame.value.abs().nlargest(MOST_ROWS).index]
        caption = f"The {MOST_ROWS} largest of {len(frame):,}, each in its own column's units."
    shown = frame.dropna(axis="columns", how="all").rename(columns=_TITLES)
    return [
        Chart("effects", "Effects", caption, drawn, estimate_charts.coefficients),
        Table("coefficients", "Coefficients", frame, shown=shown),
    ]
