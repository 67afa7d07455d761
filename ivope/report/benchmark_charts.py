"""Figures of a benchmark, from the frames in `comparisons`."""

from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes

from ivope.report import published
from ivope.report.sheet import AMBER, BLUE, GREY, Key, Sheet, keys_for, log_scale, margin_for, name_rows, rows_height

PUBLISHED = Key("published, on other data", GREY, line=":", hollow=True)
FLAGGED = Key("marked unreliable", GREY, hollow=True)
EXACT = Key("estimate = truth", GREY, "", "--")
_WORDS = {"mountain_car": "mountain car", "good": "good coverage", "poor": "poor coverage"}


def _panels(frame: pd.DataFrame, *columns: str) -> dict[str, pd.DataFrame]:
    groups: Any = frame.groupby(list(columns), sort=False)
    return {", ".join(_WORDS.get(part, str(part)) for part in key): rows for key, rows in groups}


def _each_estimator(rows: pd.DataFrame) -> list[tuple[Any, pd.DataFrame]]:
    return list(rows.groupby("estimator", sort=False))


def error_by_noise(frame: pd.DataFrame) -> Sheet:
    panels, keys = _panels(frame, "task"), keys_for(list(frame.estimator), "-")
    marked = bool((frame.source == "published").any())
    sheet = Sheet(
        list(panels), [*keys.values()] + [PUBLISHED] * marked, size=(3.7, 3.5), note=published.CREDIT * marked
    )
    for axes, rows in zip(sheet.panels, panels.values(), strict=True):
        # Without noise a finite task is solved exactly, and that must not flatten the rest.
        floor = log_scale(axes, "y", rows.error, decades=4)
        rows = rows.sort_values("noise", kind="stable")
        for name, line in _each_estimator(rows[rows.source == "published"]):
            style = replace(keys[name], line=":", hollow=True).style
            axes.plot(line.noise, line.error, **style, linewidth=1, markersize=4, alpha=0.65)
        for name, line in _each_estimator(rows[rows.source == "ours"]):
            axes.plot(line.noise, line.error.clip(lower=floor), **keys[name].style, zorder=3 + (name == "auto"))
        if rows.noise.nunique() <= 8:
            axes.set_xticks(rows.noise.unique())
        axes.set(xlabel="action noise p", ylabel="median absolute error")
    return sheet


def against_truth(frame: pd.DataFrame) -> Sheet:
    panels, keys = _panels(frame, "task"), keys_for(list(frame.estimator))
    flagged = bool((frame.status == "unreliable").any())
    sheet = Sheet(list(panels), [*keys.values(), *[FLAGGED] * flagged, EXACT], size=(3.7, 3.3))
    for axes, rows in zip(sheet.panels, panels.values(), strict=True):
        # One diverged estimate must not flatten the rest, so it is drawn at the edge.
        low, high = rows.truth.min(), rows.truth.max()
        reach = max(high - low, 0.25 * max(abs(low), abs(high))) or 1.0
        rows = rows.assign(shown=rows.raw_value.clip(low - reach, high + reach))
        for name, own in _each_estimator(rows):
            for status, points in own.groupby("status"):
                style = replace(keys[name], hollow=status != "ok").style
                axes.plot(points.truth, points.shown, **style, markersize=4, alpha=0.75, zorder=3 + (name == "auto"))
        axes.axline((low, low), slope=1, **EXACT.style, linewidth=1)
        axes.set(xlabel="true value", ylabel="estimate")
    return sheet


def selection(frame: pd.DataFrame) -> Sheet:
    """Two panels for each regime. The bar is the mean, and each dot is one log."""
    regimes, keys = _panels(frame, "regime"), keys_for(list(frame.estimator))
    titles = [f"{regime}: {what}" for regime in regimes for what in ("regret", "rank correlation")]
    size = 4.8, rows_height(max(rows.estimator.nunique() for rows in regimes.values()))
    sheet = Sheet(titles, [], size=size, columns=2, left=margin_for(list(keys)))
    for index, rows in enumerate(regimes.values()):
        regret, correlation = sheet.panels[2 * index : 2 * index + 2]
        _means(regret, rows, "regret", keys)
        _means(correlation, rows, "rank_correlation", keys)
        regret.set(xlabel="% of the true spread; lower is better", xlim=(-3, 103))
        correlation.set(xlabel="Spearman's; higher is better", xlim=(-1.06, 1.06))
    return sheet


def _means(axes: Axes, rows: pd.DataFrame, column: str, keys: dict[str, Key]) -> None:
    groups = _each_estimator(rows)
    name_rows(axes, [name for name, _ in groups])
    for place, (name, own) in enumerate(groups):
        colour, mean = keys[name].colour, own[column].mean()
        spread = np.linspace(-0.25, 0.25, len(own) + 2)[1:-1]
        axes.plot([0, mean], [place, place], color=colour, linewidth=11, alpha=0.3, solid_capstyle="butt")
        axes.plot(own[column], place + spread, ".", color=colour, markersize=4, alpha=0.7)
        axes.plot([mean], [place], "|", color=colour, markersize=12, markeredgewidth=2.2)


def family_errors(frame: pd.DataFrame) -> Sheet:
    """A panel for each estimator and part, and a row for each family."""
    panels = _panels(frame, "estimator", "regime")
    held, missed = Key("ok, and its interval holds", BLUE), Key("ok, and it misses", AMBER, "D")
    size = 4.8, rows_height(max(rows.task.nunique() for rows in panels.values()))
    sheet = Sheet(list(panels), [held, missed, FLAGGED], size=size, columns=2, left=margin_for(list(frame.task)))
    for axes, rows in zip(sheet.panels, panels.values(), strict=True):
        places, names = pd.factorize(rows.task)
        name_rows(axes, list(names))
        axes.axvline(0, color=GREY, linewidth=1)
        for key, kind in ((FLAGGED, ~rows.ok), (held, rows.ok & rows.holds), (missed, rows.ok & ~rows.holds)):
            axes.plot(rows.relative_miss[kind].clip(-0.5, 0.5), places[kind], **key.style, markersize=4, alpha=0.7)
        axes.set(xlabel="(estimate - truth) / spread of true values", xlim=(-0.53, 0.53))
    return sheet


def error_by_time(frame: pd.DataFrame) -> Sheet:
    """A panel for each task and regime, or each design. An estimator's sizes of log are joined by a line."""
    panels = _panels(frame, "task", "regime") if "task" in frame else _panels(frame, "design")
    keys = keys_for(list(frame.estimator))
    sheet = Sheet(list(panels), list(keys.values()), size=(3.7, 2.8))
    for axes, rows in zip(sheet.panels, panels.values(), strict=True):
        quickest, least = log_scale(axes, "x", rows.seconds), log_scale(axes, "y", rows.error)
        for name, own in _each_estimator(rows.sort_values("rows", kind="stable")):
            style = replace(keys[name], line="-").style
            axes.plot(own.seconds.clip(lower=quickest), own.error.clip(lower=least), **style, markersize=7, linewidth=1)
        axes.set(xlabel="median seconds", ylabel="median absolute error" if "task" in frame else "median error")
    return sheet


def error_by_rows(frame: pd.DataFrame) -> Sheet:
    """Each seed's error in a regression design, and the medians joined by a line."""
    panels, keys = _panels(frame, "design"), keys_for(list(frame.estimator), "-")
    marked = bool(frame.design.str.startswith("dSprites").any())
    note = published.SPRITES_CREDIT * marked
    sheet = Sheet(list(panels), [*keys.values()] + [PUBLISHED] * marked, size=(5.2, 3.8), columns=2, note=note)
    for axes, (design, rows) in zip(sheet.panels, panels.items(), strict=True):
        sizes, others = np.sort(rows.rows.unique()), published.sprite_errors()
        others = others[others.rows.isin(sizes) & design.startswith("dSprites")]
        log_scale(axes, "y", pd.concat([rows.error, others.error]))
        for place, (name, own) in enumerate(_each_estimator(rows)):
            shift, medians = 0.04 * place - 0.02 * len(keys), own.groupby("rows").error.median()
            axes.plot(sizes.searchsorted(own.rows) + shift, own.error, ".", color=keys[name].colour, alpha=0.4)
            axes.plot(sizes.searchsorted(medians.index) + shift, medians, **keys[name].style)
            line, style = others[others.estimator == name], replace(keys[name], line=":", hollow=True).style
            axes.plot(sizes.searchsorted(line.rows) + shift, line.error, **style, linewidth=1)
        axes.set_xticks(range(len(sizes)), [f"{size:,}" for size in sizes])
        axes.set(xlabel="rows", ylabel="squared error", xlim=(-0.5, len(sizes) - 0.5))
    return sheet
