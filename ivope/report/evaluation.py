"""The report of one evaluation."""

from collections.abc import Iterator
from typing import Any

import pandas as pd

from ivope.ope.result import Estimate, Result
from ivope.report import estimate_charts
from ivope.report.contents import Block, Chart, Contents, Remarks, Section, Table, counted, number, settings_table
from ivope.report.terminal import _choice, _reasons

# Figures show the best policies only, so that they stay legible. Tables hold them all.
MOST_ROWS = 40
MOST_PANELS = 9

_NUMBERS = ["value", "low", "high", "raw_value", "truth", "seconds"]
_ASSUMED = (
    "No diagnostic can check that the observations are Markov, or that nothing unlogged steered the logged actions. "
    "If either fails, an estimate and its interval can both be wrong, with no flag."
)


def contents(document: dict[str, Any]) -> Contents:
    result = Result.from_dict(document)
    frame = _frame(result)
    estimators, best = list(frame.estimator.unique()), result.leading[0]
    facts: dict[str, str] = {}
    if best.value is not None:
        facts |= {"first of the ranking": best.policy, f"its value, by {best.estimator}": number(best.value)}
    if len(result.logs) == 1:
        facts["the log's own return"] = number(result.logs[0]["return"]) or "unknown"
    facts["estimates with no flag"] = f"{(frame.status == 'ok').sum()} of {len(frame)}"
    lead = [
        f"{counted(len(result.ranking), 'policy', 'policies')}, judged from logged data by {', '.join(estimators)}. "
        f"A value is the return discounted at gamma {result.gamma:g}, no time limit."
    ]
    if result.selected:
        lead.append(" ".join(line.removesuffix(".") + "." for line in _choice(result, number)))
    sections = [
        Section("Policies", _answer(result, frame)),
        Section("Estimators side by side", _side_by_side(result, frame) if len(estimators) > 1 else []),
        Section("Diagnostics", [*_diagnostics(result), Remarks("What is assumed", [_ASSUMED])]),
        Section("Learning curves", _curves(result)),
        Section("Data and settings", _inputs(result)),
    ]
    return Contents("Policy selection" if result.selected else "Policy evaluation", lead, facts, sections)


def _frame(result: Result) -> pd.DataFrame:
    """The estimates, best policy first."""
    frame = result.to_frame().drop(columns=["diagnostics", "curve"]).astype(dict.fromkeys(_NUMBERS, float))
    returns = {policy: log["return"] for log in result.logs for policy in log["policies"]}
    rank = {policy: place for place, policy in enumerate(result.ranking)}
    frame = frame.assign(flags=frame["flags"].map(" ".join), log_return=frame.policy.map(returns).astype(float))
    return frame.sort_values("policy", key=lambda names: names.map(rank), kind="stable")


def _only_best(result: Result, most: int) -> str:
    return f" Only the best {most} of {len(result.ranking)} policies are drawn." * (len(result.ranking) > most)


def _answer(result: Result, frame: pd.DataFrame) -> list[Block]:
    first = result.estimates[0].estimator
    rows = frame[frame.estimator == first].head(MOST_ROWS)
    leads = {gain.policy: gain for gain in result.differences if gain.other is None}
    for column, end in {"lead": "value", "lead_low": "low", "lead_high": "high"}.items():
        ends = {policy: getattr(gain, end) for policy, gain in leads.items()}
        rows = rows.assign(**{column: rows.policy.map(ends).astype(float)})
    caption = f"By {first}, best first. An unreliable estimate is ranked by the low end of its interval."
    sampling = "* Sampling error only; the fit's own approximation error is not included."
    caption += " The intervals allow for sampling error only." * bool((rows.interval == "sampling").any())
    return [
        Chart("policies", "Policies", caption + _only_best(result, MOST_ROWS), rows, estimate_charts.policies),
        Table("estimates", "Estimates", frame, sampling * bool((frame.interval == "sampling").any()), _shown(frame)),
    ]


def _shown(frame: pd.DataFrame) -> pd.DataFrame:
    def cells(row: Any) -> dict[str, str]:
        interval = "" if pd.isna(row.low) else f"{number(row.low)} to {number(row.high)}"
        return {
            "policy": row.policy,
            "estimator": row.estimator + ("" if pd.isna(row.chosen) else f" ({row.chosen})"),
            "estimate": number(row.value),
            "95% interval": interval + " *" * (row.interval == "sampling"),
            "truth": number(row.truth),
            "error": number(row.raw_value - row.truth, "+", 3),
            "seconds": f"{row.seconds:.1f}",
            "status": row.status,
        }

    shown = pd.DataFrame(map(cells, frame.itertuples()))
    return shown.loc[:, (shown != "").any()]


def _side_by_side(result: Result, frame: pd.DataFrame) -> list[Block]:
    caption = "A point with no bar comes from an estimator that has no interval." + _only_best(result, MOST_PANELS)
    rows = frame[frame.policy.isin(result.ranking[:MOST_PANELS])]
    return [Chart("estimators", "Estimators side by side", caption, rows, estimate_charts.estimators)]


def _diagnostics(result: Result) -> Iterator[Remarks]:
    """For each policy: what the first estimator measured, then each flag once, with the estimators that raised it."""
    for first in result.leading:
        rows = [row for row in result.estimates if row.policy == first.policy]
        raised: dict[str, list[str]] = {}
        for row in rows:
            for flag in row.flags:
                raised.setdefault(flag, []).append(row.estimator)
        flags = [f"{', '.join(names)}: {flag}" if len(rows) > 1 else flag for flag, names in raised.items()]
        title = first.policy + f", by {first.estimator}" * (len(rows) > 1)
        yield Remarks(title, [*_measured(first), *(flags or ["No check raised a flag."])], first.status, bool(flags))
    if reasons := _reasons(result.estimates):
        yield Remarks("What auto chose", reasons)


def _measured(row: Estimate) -> list[str]:
    wording = {
        "effective_rows": "The estimate rests on the equivalent of {:,.0f} rows.",
        "novel_share": "{:.1%} of the policy's visits are unlike any in the log.",
        "unlogged_action_chance": "Its chance of an action that the log lacks in such states is {:.1%}.",
    }
    known = [text.format(row.diagnostics[key]) for key, text in wording.items() if row.diagnostics.get(key)]
    if row.diagnostics.get("novel_share") == row.diagnostics.get("unlogged_action_chance") == 0:
        known.append("The policy keeps to states and actions like those in the log.")
    return [" ".join(known)] if known else []


def _curves(result: Result) -> list[Block]:
    best = result.ranking[:MOST_PANELS]
    frame = estimate_charts.curve_frame(
        {(row.estimator, row.policy): row.curve for row in result.estimates if row.policy in best}
    )
    caption = (
        "Each estimator's own loss, so panels do not compare, and a low loss does not show an accurate value. "
        "Estimators with a closed form have no curve." + _only_best(result, MOST_PANELS)
    )
    return [] if frame.empty else [Chart("curves", "Learning curves", caption, frame, estimate_charts.curves)]


def _inputs(result: Result) -> list[Block]:
    logs = pd.DataFrame(
        {
            "log": log.get("name") or f"log {index}",
            "policies": len(log["policies"]),
            "rows": log["rows"],
            "start states": log["start_states"],
            "own return": log["return"],
            "95% low": log["low"],
            "95% high": log["high"],
            "least value allowed": log["bounds"][0],
            "most value allowed": log["bounds"][1],
        }
        for index, log in enumerate(result.logs, 1)
    )
    blocks: list[Block] = [Table("logs", "Logs", logs)] if result.logs else []
    if result.notes:
        blocks.append(Remarks("Notes", list(result.notes)))
    return blocks + settings_table("settings", "Settings", {"gamma": result.gamma} | result.settings)
