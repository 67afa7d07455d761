"""The report of one evaluation."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import pandas as pd

from ivope.ope.result import Estimate, Result
from ivope.report import cells, estimate_charts, sentences
from ivope.report.contents import Block, Chart, Contents, Remarks, Section, Table, settings_table
from ivope.report.text import counted

# Figures show the best policies only, so that they stay legible. Tables hold them all.
MOST_ROWS = 40
MOST_PANELS = 9

_NUMBERS = ["value", "low", "high", "raw_value", "truth", "seconds", "log_return", "effective_rows"]
_MEANINGS = {
    "outcome": "An outcome is summed as the reward is.",
    "segment": "An episode belongs to the segment of its first row.",
}
_ASSUMED = (
    "The observations are Markov, nothing unlogged steered the logged actions, and what the log never shows does not "
    "happen. No check can prove these. If one fails, an estimate and its interval can both be wrong, with no flag."
)


def contents(document: dict[str, Any]) -> Contents:
    result = Result.from_dict(document)
    frame = _frame(result, "estimates")
    estimators, best, digits = list(frame.estimator.unique()), result.leading[0], cells.Digits.of(result.estimates)
    facts: dict[str, str] = {}
    if best.value is not None:
        facts["winner" if result.selected else "first of the ranking"] = best.policy
        facts[f"its value, by {best.estimator}"] = digits(best.value)
    if len(result.logs) == 1:
        facts["the log's own return"] = digits(result.logs[0]["return"]) or "unknown"
    if result.selected:
        facts["better than the baseline"] = f"{len(result.passed)} of {len(result.candidates)}"
    facts["estimates with no flag"] = f"{(frame.status == 'ok').sum()} of {len(frame)}"
    lead = [
        f"{counted(len(result.ranking), 'policy', 'policies')}, judged from logged data by {', '.join(estimators)}. "
        f"A value is {sentences.value(result)}."
    ]
    if result.selected:
        lead += [line.removesuffix(".") + "." for line in sentences.verdict(result)]
    sections = [
        Section("Policies", _answer(result, frame)),
        *(Section(f"{kind.capitalize()}s", _breakdown(result, kind), answers=True) for kind in cells.KINDS),
        Section("Estimators side by side", _side_by_side(result, frame) if len(estimators) > 1 else []),
        Section("Diagnostics", [*_diagnostics(result), Remarks("What is assumed", [_ASSUMED])]),
        Section("Learning curves", _curves(result)),
        Section("Data and settings", _inputs(result)),
    ]
    return Contents("Policy selection" if result.selected else "Policy evaluation", lead, facts, sections)


def _frame(result: Result, rows: str) -> pd.DataFrame:
    """The estimates, the outcomes or the segments, best policy first."""
    frame = result.to_frame(rows)
    logs = {policy: log for log in result.logs for policy in log["policies"]}

    def own(row: Any) -> float | None:
        log = logs.get(row.policy, {})
        return (log if rows == "estimates" else log.get(rows, {}).get(getattr(row, rows[:-1]), {})).get("return")

    frame = frame.assign(
        flags=frame["flags"].map(" ".join),
        log_return=[own(row) for row in frame.itertuples()],
        effective_rows=[measured.get("effective_rows") for measured in frame.diagnostics],
    )
    frame = frame.drop(columns=["diagnostics", "curve"]).astype(dict.fromkeys(_NUMBERS, float))
    rank = {policy: place for place, policy in enumerate(result.ranking)}
    return frame.sort_values("policy", key=lambda names: names.map(rank), kind="stable")


def _axis(result: Result) -> str:
    if result.one_step:
        return "reward"
    return "episode reward" if result.gamma == 1 else "discounted return"


def _only_best(result: Result, most: int) -> str:
    return f" Only the best {most} of {len(result.ranking)} policies are drawn." * (len(result.ranking) > most)


def _answer(result: Result, frame: pd.DataFrame) -> list[Block]:
    first = result.estimates[0].estimator
    # Only a selection makes a choice, so only its intervals allow for the number of candidates.
    gains = result.leads if result.selected else [gain for gain in result.differences if gain.other is None]
    leading = frame.policy.where(frame.estimator == first)
    for end in ["value", "low", "high", *["percent", "passes"] * result.selected]:
        column = leading.map({gain.policy: getattr(gain, end) for gain in gains})
        name = {"value": "lead", "passes": "passes"}.get(end, f"lead_{end}")
        frame = frame.assign(**{name: column if end == "passes" else column.astype(float)})
    caption = f"By {first}, best first. An unreliable estimate is ranked by the low end of its interval."
    if result.selected and len(result.candidates) > 1:
        caption += f" The leads' intervals allow for there being {len(result.candidates)} candidates."
    draw = partial(estimate_charts.policies, axis=_axis(result), baseline=result.baseline, margin=result.margin)
    rows = frame[frame.estimator == first].head(MOST_ROWS)
    return [
        Chart("policies", "Policies", caption + _only_best(result, MOST_ROWS), rows, draw),
        Table("estimates", "Estimates", frame, shown=pd.DataFrame(cells.estimates(result))),
    ]


def _breakdown(result: Result, kind: str) -> list[Block]:
    """The outcomes or the segments: a panel for each, and a table."""
    names, title = list(cells.groups(result, kind)), f"{kind.capitalize()}s"
    if not names:
        return []
    frame, first = _frame(result, f"{kind}s"), result.estimates[0].estimator
    frame = frame.sort_values(
        kind, key=lambda labels: labels.map({name: k for k, name in enumerate(names)}), kind="stable"
    )
    frame = frame[[kind, *frame.columns.drop(kind)]]
    drawn = frame[kind].isin(names[:MOST_PANELS]) & frame.policy.isin(result.ranking[:MOST_ROWS])
    caption = f"By {first}. {_MEANINGS[kind]}{_only_best(result, MOST_ROWS)}"
    caption += f" Only the first {MOST_PANELS} of {len(names)} {kind}s are drawn." * (len(names) > MOST_PANELS)
    axis = (
        _axis(result)
        if kind == "segment"
        else "total in an episode"
        if result.gamma == 1 or result.one_step
        else "discounted total"
    )
    rows = frame[drawn & (frame.estimator == first)]
    draw = partial(estimate_charts.panels, each=kind, label="policy", axis=axis, one_scale=kind == "segment")
    table = Table(f"{kind}s", f"Estimates by {kind}", frame, shown=pd.DataFrame(cells.breakdown(result, kind)))
    return [table] if rows.empty else [Chart(f"by-{kind}", title, caption, rows, draw), table]


def _side_by_side(result: Result, frame: pd.DataFrame) -> list[Block]:
    caption = "A point with no bar has no interval." * bool((frame.value.notna() & frame.low.isna()).any())
    rows = frame[frame.policy.isin(result.ranking[:MOST_PANELS])]
    draw = partial(estimate_charts.panels, each="policy", label="estimator", axis=_axis(result))
    return [Chart("estimators", "Estimators side by side", caption + _only_best(result, MOST_PANELS), rows, draw)]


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
    seen = {flag for row in result.estimates for flag in row.flags}
    for kind in cells.KINDS:
        places: dict[str, list[str]] = {}
        for row in getattr(result, f"{kind}s"):
            for flag in set(row.flags) - seen:
                places.setdefault(flag, []).append(f"{row.policy} ({getattr(row, kind)})")
        if places:
            lines = [f"{', '.join(dict.fromkeys(names))}: {flag}" for flag, names in sorted(places.items())]
            yield Remarks(f"{kind.capitalize()}s", lines, warns=True)
    if reasons := sentences.reasons(result):
        yield Remarks("How the estimates were made", reasons)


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
    if notes := sentences.notes(result):
        blocks.append(Remarks("Notes", notes, warns=True))
    asked: dict[str, Any] = {"gamma": result.gamma, "horizon": result.horizon}
    if result.selected:
        asked |= {"baseline": result.baseline or "the log", "margin": result.margin}
    return blocks + settings_table("settings", "Settings", asked | result.settings)
