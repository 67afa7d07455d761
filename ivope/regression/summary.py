"""A regression as text."""

import math
import textwrap
from typing import Any

MOST_SHOWN = 40
_DIAGNOSTICS = {
    "first_stage_f": "first-stage F",
    "effective_f": "effective F",
    "pooled_f": "pooled F",
    "overidentification_p": "over-identification p",
    "epochs": "epochs",
    "ridge": "ridge",
}
_BAND = {"value": "mean outcome", "low": "95% low", "high": "95% high", "line": "straight line"}


def summary_of(fit: Any) -> str:
    title = fit.estimator if fit.chosen == fit.estimator else f"{fit.estimator} chose {fit.chosen}"
    lines = [f"{title}: {fit.rows:,} rows, {fit.seconds:.2g} s, {fit.status}", ""]
    treatment = _printable(fit.x.names[0])
    if fit.average_effect:
        lines.append(f"Average effect of {treatment}: {_effect(fit.average_effect)}")
        lines += [f"A straight line gives {_effect(fit.line)}", ""] if fit.line else [""]
    if fit.linear:
        lines += [*_table(fit.table()), ""]
    if points := shown_points(fit.band) or [{"x": x, "value": value} for x, value in fit.profile]:
        titles = [treatment, *(_BAND[key] for key in list(points[0])[1:])]
        lines.append("".join(f"{title:>14}" for title in titles))
        lines += [*("".join(f"{value:14.5g}" for value in point.values()) for point in points), ""]
    if shown := [
        f"{label} {fit.diagnostics[name]:,.4g}" for name, label in _DIAGNOSTICS.items() if fit.diagnostics.get(name)
    ]:
        lines.append(", ".join(shown))
    if kept := fit.diagnostics.get("anderson_rubin"):
        lines.append(f"Anderson-Rubin 95% set: {_set(kept)}")
    remarks = [*fit.notes, *(f"Warning, {flag}" for flag in fit.flags)]
    return "\n".join(lines + [textwrap.fill(remark, 110, subsequent_indent="  ") for remark in remarks]).strip()


def shown_points(band: list[dict[str, float]]) -> list[dict[str, float]]:
    """Five of them: in a full band, those at 5, 25, 50, 75 and 95% of the rows."""
    places = {round(share * (len(band) - 1)) for share in (0, 2 / 9, 1 / 2, 7 / 9, 1)}
    return [point for place, point in enumerate(band) if place in places]


def _effect(effect: Any) -> str:
    interval = "no interval" if math.isnan(effect.low) else f"95% interval {effect.low:.4g} to {effect.high:.4g}"
    return f"{effect.value:.4g} ({interval})"


def _set(kept: dict[str, float]) -> str:
    if "gap_low" in kept:
        return f"below {kept['gap_low']:.4g} or above {kept['gap_high']:.4g}"
    if math.isfinite(kept["low"]):
        return f"{kept['low']:.4g} to {kept['high']:.4g}"
    return "empty" if math.isnan(kept["low"]) else "every value"


def _table(table: dict[str, Any]) -> list[str]:
    count = len(table["name"])
    places = list(range(count)) if count <= MOST_SHOWN else [*range(MOST_SHOWN - 1), count - 1]
    titles = {"value": "coefficient", "std_error": "std error", "low": "95% low", "high": "95% high"}
    titles = {key: title for key, title in titles.items() if any(not math.isnan(table[key][k]) for k in places)}
    names = [_printable(table["name"][k]) for k in places]
    width = max(map(len, names))
    lines = [" " * width + "".join(f"{title:>13}" for title in titles.values())]
    for name, k in zip(names, places, strict=True):
        cells = (f"{table[key][k]:13.5g}" if not math.isnan(table[key][k]) else " " * 13 for key in titles)
        lines.append(f"{name:<{width}}{''.join(cells)}".rstrip())
    if count > MOST_SHOWN:
        lines.insert(-1, f"and {count - MOST_SHOWN:,} more, which to_frame() and --table give")
    return lines


def _printable(name: str) -> str:
    """A name may hold control characters, which a terminal would obey."""
    return "".join(letter if letter.isprintable() else repr(letter)[1:-1] for letter in name)
