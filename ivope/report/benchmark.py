"""The report of a benchmark."""

from typing import Any

import pandas as pd

from ivope.errors import InputError
from ivope.report import benchmark_charts, comparisons, published, scores
from ivope.report.contents import Block, Chart, Contents, Remarks, Section, Table, counted, number, settings_table

# What sets one cell apart from another. A row has those that apply to its kind.
CELL = ["task", "design", "regime", "rows", "noise", "horizon", "estimator", "seed"]
_SIZES = "Each task and regime is shown at its largest size of log, among those that the most estimators ran on."


def cells(rows: list[dict[str, Any]]) -> list[tuple[dict[str, Any], list[dict[str, Any]]]]:
    """Each cell's settings, and its rows."""
    found: dict[tuple[tuple[str, Any], ...], list[dict[str, Any]]] = {}
    for row in rows:
        found.setdefault(tuple((key, row[key]) for key in CELL if key in row), []).append(row)
    return [(dict(settings), own) for settings, own in found.items()]


def contents(document: dict[str, Any]) -> Contents:
    rows, failures = document["rows"], document.get("failures", [])
    if not rows and not failures:
        raise InputError("it holds no cells")
    values, fits = [row for row in rows if "task" in row], [row for row in rows if "task" not in row]
    families, others = ([row for row in values if ("covered" in row) == kind] for kind in (True, False))
    problems = dict.fromkeys(row["task"] if "task" in row else row["design"] for row in rows)
    facts = {
        "cells": f"{len(cells(rows)):,}",
        "failed cells": f"{len(failures):,}",
        "estimators": str(len({row["estimator"] for row in rows})),
        "seeds": str(len({row["seed"] for row in rows})),
        "minutes of fitting": number(sum(row["seconds"] or 0 for row in rows) / 60, digits=3),
    }
    lead = [f"Estimates against known answers, on {', '.join(problems).replace('_', ' ')}."] if rows else []
    if others:
        lead[0] += " An error is that of the unclipped value, and a failed estimate counts as an infinite error."
    failed = pd.DataFrame({"cell": failure["cell"], "error": failure["error"]} for failure in failures)
    settings = settings_table("grid", "Grid", document.get("grid", {}))
    settings += settings_table("machine", "Machine", document.get("machine", {}))
    sections = [
        Section("Families", _families(families) if families else []),
        *(_policy_values(others) if others else []),
        Section("Regression", _regression(fits) if fits else []),
        Section("Failures", [Table("failures", "Failures", failed)] if failures else []),
        Section("Data and settings", settings + _all_rows("cells", values) + _all_rows("fits", fits)),
    ]
    return Contents("Benchmark", lead, facts, sections)


def _policy_values(rows: list[dict[str, Any]]) -> list[Section]:
    frame = scores.frame_of(rows)
    noise = comparisons.error_by_noise(frame)
    sizes = " or ".join(f"{size:,.0f}" for size in noise.rows.dropna().unique())
    charts = [
        Chart(
            "error-by-noise",
            "Error against action noise",
            f"The trained DQN, on near logs of {sizes} rows; medians over seeds. "
            + published.CREDIT * bool((noise.source == "published").any()),
            noise,
            benchmark_charts.error_by_noise,
        ),
        Chart(
            "estimate-by-truth",
            "Estimate against true value",
            f"One point for each log, policy and estimator. An estimate far out is drawn at the edge. {_SIZES}",
            comparisons.against_truth(frame),
            benchmark_charts.against_truth,
        ),
        Chart(
            "selection",
            "Regret and rank correlation",
            "Regret is the true value lost by deploying the first of an estimator's ranking. "
            f"A dot is one log with several policies, and a bar is their mean. {_SIZES}",
            comparisons.selection(frame),
            benchmark_charts.selection,
        ),
        Chart(
            "error-by-time",
            "Error against time",
            f"Medians over logs and policies, in seconds for each policy. Lower left is better. {_SIZES}",
            comparisons.error_by_time(frame),
            benchmark_charts.error_by_time,
        ),
    ]
    sections = [Section(chart.title, [chart]) for chart in charts if not chart.frame.empty]
    return [*sections, Section("Scores", _scores(rows))]


def _families(rows: list[dict[str, Any]]) -> list[Block]:
    frame = scores.with_spread(scores.frame_of(rows))
    columns = ["task", "regime", "estimator", "seed", "policy", "relative_miss", "relative_width", "holds", "ok"]
    caption = "A dot for each log and policy. One that is further out than half the spread is drawn at the edge."
    chart = Chart("families", "Errors by family", caption, frame[columns], benchmark_charts.family_errors)
    tables = _scores(rows)
    return [*tables[:1], chart, *tables[1:]]


def _scores(rows: list[dict[str, Any]]) -> list[Block]:
    blocks: list[Block] = []
    for suite in dict.fromkeys(suite for row in rows for suite in row["suites"] if suite in scores.TABLES):
        for index, table in enumerate(scores.tables_of(rows, suite), 1):
            if table.frame.empty:
                blocks.append(Remarks(suite, [f"{table.title}."]))
                continue
            header, *body = table.text()
            shown = pd.DataFrame(body, columns=header)
            blocks.append(Table(f"{suite}-{index}", f"{suite}: {table.title}", table.frame.reset_index(), shown=shown))
    return blocks


def _regression(rows: list[dict[str, Any]]) -> list[Block]:
    medians = comparisons.regression_medians(rows)
    caption = "Medians over seeds. A line joins one estimator's sizes of data. Lower left is better."
    return [
        Chart(
            "error-by-rows",
            "Error against rows",
            "A dot for each seed, and a line through the medians.",
            pd.DataFrame(rows, columns=["design", "rows", "estimator", "seed", "error"]).astype({"error": float}),
            benchmark_charts.error_by_rows,
        ),
        Chart("regression-error-by-time", "Error against time", caption, medians, benchmark_charts.error_by_time),
        Table("regression", "Medians over seeds", medians),
    ]


def _all_rows(name: str, rows: list[dict[str, Any]]) -> list[Block]:
    if not rows:
        return []
    frame = pd.DataFrame(
        {key: _flat(key, value) for key, value in row.items() if not isinstance(value, dict) and key != "curve"}
        for row in rows
    )
    brief = [*CELL, "policy", "raw_value", "low", "high", "truth", "error", "seconds", "status"]
    shown = frame[[column for column in brief if column in frame]]
    return [Table(name, f"All {counted(len(rows), 'row')}", frame, shown=shown, folded=True)]


def _flat(key: str, value: Any) -> Any:
    return (" " if key == "flags" else ", ").join(map(str, value)) if isinstance(value, list) else value
