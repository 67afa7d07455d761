"""A regression as text."""

import math
import textwrap
from typing import Any

MOST_SHOWN = 40
_DIAGNOSTICS = {"first_stage_f": "first-stage F", "effective_f": "effective F", "epochs": "epochs", "ridge": "ridge"}


def summary_of(fit: Any) -> str:
    title = fit.estimator if fit.chosen == fit.estimator else f"{fit.estimator} chose {fit.chosen}"
    lines = [f"{title}: {fit.rows:,} rows, {fit.seconds:.2g} s, {fit.status}", ""]
    if fit.linear:
        lines += [*_table(fit.table()), ""]
    if fit.profile:
        lines += [f"{_printable(fit.x.names[0]):>13} {'mean outcome':>13}"]
        lines += [*(f"{value:13.5g} {outcome:13.5g}" for value, outcome in fit.profile), ""]
    if shown := [
        f"{label} {fit.diagnostics[name]:,.4g}" for name, label in _DIAGNOSTICS.items() if fit.diagnostics.get(name)
    ]:
        lines.append(", ".join(shown))
    remarks = [*fit.notes, *(f"Warning, {flag}" for flag in fit.flags)]
    return "\n".join(lines + [textwrap.fill(remark, 110, subsequent_indent="  ") for remark in remarks]).strip()


def _table(table: dict[str, Any]) -> list[str]:
    count = len(table["name"])
    places = list(range(count)) if count <= MOST_SHOWN else [*range(MOST_SHOWN - 1), count - 1]
    titles = {"value": "coefficient", "std_error": "std error", "low": "95% low", "high": "95% high"}
    titles = {key: title for key, title in titles.items() if any(math.isfinite(table[key][k]) for k in places)}
    names = [_printable(table["name"][k]) for k in places]
    width = max(map(len, names))
    lines = [" " * width + "".join(f"{title:>13}" for title in titles.values())]
    for name, k in zip(names, places, strict=True):
        cells = (f"{table[key][k]:13.5g}" if math.isfinite(table[key][k]) else " " * 13 for key in titles)
        lines.append(f"{name:<{width}}{''.join(cells)}".rstrip())
    if count > MOST_SHOWN:
        lines.insert(-1, f"and {count - MOST_SHOWN:,} more, which to_frame() and --table give")
    return lines


def _printable(name: str) -> str:
    """A name may hold control characters, which a terminal would obey."""
    return "".join(letter if letter.isprintable() else repr(letter)[1:-1] for letter in name)
