"""Figures of one evaluation or one regression: estimates with their intervals, and learning curves."""

from collections.abc import Mapping, Sequence
from typing import Any

import pandas as pd
from matplotlib.axes import Axes

from ivope.report.sheet import (
    AMBER,
    BLUE,
    GREY,
    INK,
    Key,
    Sheet,
    keys_for,
    log_scale,
    margin_for,
    name_rows,
    rows_height,
)

OK = Key("estimate and 95% interval", BLUE)
UNRELIABLE = Key("marked unreliable", AMBER, hollow=True)
TRUTH = Key("true value", INK, "|")
LOG = Key("the log's own return", GREY, "", "--")
MARGIN = Key("the margin", INK, "", ":")


def policies(frame: pd.DataFrame, axis: str, baseline: str | None = None, margin: float = 0.0) -> Sheet:
    """A row for each policy, and beside it the lead over the baseline if that is known."""
    over = "the log's own return" if baseline is None else baseline
    titles = ["Value", f"Lead over {over}"][: 1 + frame.lead.notna().any()]
    keys = _keys(frame) + [MARGIN] * (bool(margin) and len(titles) > 1)
    sheet = Sheet(titles, keys, size=(4.8, rows_height(len(frame))), columns=2, left=margin_for(list(frame.policy)))
    _values(sheet.panels[0], frame, "policy", axis)
    for axes in sheet.panels[1:]:
        _intervals(axes, frame.assign(value=frame.lead, low=frame.lead_low, high=frame.lead_high), "policy")
        axes.axvline(0, color=GREY, linestyle="--" if baseline is None else "-", linewidth=1, zorder=1)
        if margin:
            axes.axvline(margin, **MARGIN.style, linewidth=1.3, zorder=1)
        axes.set_xlabel(f"difference in {axis}")
    return sheet


def panels(frame: pd.DataFrame, each: str, label: str, axis: str, one_scale: bool = True) -> Sheet:
    """A panel for each value in the column `each`, with a row for each `label`."""
    groups = dict(list(frame.groupby(each, sort=False)))
    size = 3.7, rows_height(frame[label].nunique())
    sheet = Sheet(list(map(str, groups)), _keys(frame), size=size, left=margin_for(list(frame[label])))
    for axes, rows in zip(sheet.panels, groups.values(), strict=True):
        _values(axes, rows, label, axis)
    lows, highs = zip(*(axes.get_xlim() for axes in sheet.panels), strict=True)
    for axes in sheet.panels if one_scale else ():
        axes.set_xlim(min(lows), max(highs))
    return sheet


def coefficients(frame: pd.DataFrame) -> Sheet:
    size = 4.8, rows_height(len(frame))
    sheet = Sheet(["Coefficients"], [OK], size=size, columns=2, left=margin_for(list(frame["name"])))
    _intervals(sheet.panels[0], frame.assign(status="ok"), "name")
    sheet.panels[0].axvline(0, **LOG.style, linewidth=1, zorder=1)
    sheet.panels[0].set_xlabel("change in the outcome for each unit")
    return sheet


def curve_frame(curves: Mapping[tuple[str, str], Sequence[float | None]]) -> pd.DataFrame:
    """Curves by estimator and fit, as long rows. A closed form has only a loss before and after, and is left out."""
    rows = [
        (*key, point, loss) for key, curve in curves.items() if len(curve) > 2 for point, loss in enumerate(curve, 1)
    ]
    return pd.DataFrame(rows, columns=["estimator", "fit", "point", "loss"]).astype({"loss": float})


def curves(frame: pd.DataFrame) -> Sheet:
    """A panel for each estimator, since their losses do not compare."""
    groups = dict(list(frame.groupby("estimator", sort=False)))
    keys = keys_for(list(frame.fit.unique()), "-", known=[])
    sheet = Sheet(list(map(str, groups)), list(keys.values()) if len(keys) > 1 else [], size=(3.7, 2.7))
    for axes, rows in zip(sheet.panels, groups.values(), strict=True):
        floor = log_scale(axes, "y", rows.loss) if rows.loss.min() > 0 else None
        for fit, curve in rows.groupby("fit", sort=False):
            marks = max(1, len(curve) // 10)
            axes.plot(curve.point, curve.loss.clip(lower=floor), **keys[str(fit)].style, markersize=3, markevery=marks)
        axes.locator_params("x", integer=True)
        axes.set(xlabel="point in training", ylabel="loss")
    return sheet


def _keys(frame: pd.DataFrame) -> list[Key]:
    present = [True, (frame.status == "unreliable").any(), frame.truth.notna().any(), frame.log_return.notna().any()]
    return [key for key, used in zip([OK, UNRELIABLE, TRUTH, LOG], present, strict=True) if used]


def _values(axes: Axes, rows: pd.DataFrame, label: str, axis: str) -> None:
    _intervals(axes, rows, label)
    # Policies may have been judged on different logs, so each row has its own stretch of the line.
    edges = [place + side for place in range(len(rows)) for side in (-0.5, 0.5)]
    axes.plot(rows.log_return.repeat(2), edges, **LOG.style, linewidth=1, zorder=1)
    axes.plot(rows.truth, range(len(rows)), **TRUTH.style, markersize=13, markeredgewidth=1.8, zorder=2.5)
    axes.set_xlabel(axis)


def _intervals(axes: Axes, rows: pd.DataFrame, label: str) -> None:
    name_rows(axes, list(rows[label]))
    row: Any
    for place, row in enumerate(rows.itertuples()):
        key = OK if row.status == "ok" else UNRELIABLE
        if row.status == "failed":
            axes.text(0.02, place, "failed", transform=axes.get_yaxis_transform(), va="center", color=GREY)
        axes.plot([row.low, row.high], [place, place], color=key.colour, linewidth=2.2, solid_capstyle="butt")
        axes.plot([row.value], [place], **key.style, markersize=6.5, markeredgewidth=1.4, zorder=3)
