"""Writes the manual's tables of figures from the result files in docs/data.

A table follows a line `<!-- table: NAME -->`. NAME is a key of `TABLES`, or else NAME.txt is what a measuring script
printed, and `NAME 2` is its second table.
"""

import json
import re
from pathlib import Path

import pandas as pd

from ivope.report.scores import Table, tables_of

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
MARKED = re.compile(r"^(<!-- table: (.+) -->\n)(?:\|.*\n)*", re.MULTILINE)


def suite(name, *files):
    documents = (json.loads((ROOT / f"docs/data/{file}.json").read_text(encoding="utf-8")) for file in files)
    return tables_of([row for document in documents for row in document["rows"]], name)[0].frame


def printed(name):
    file, _, place = name.partition(" ")
    text = (ROOT / f"docs/data/{file}.txt").read_text(encoding="utf-8")
    return re.findall(r"(?:^\|.*\n)+", text, re.MULTILINE)[int(place or 1) - 1]


def headlines():
    near, robots = suite("near", "near").loc["auto"], suite("robots", "robots").loc["auto", "mean"]
    aside = suite("families", "families-set-aside").loc["auto", "set_aside"]
    faster = {line.split("|")[1].strip(): line.split("|")[3].strip() for line in printed("speed-peers").splitlines()}
    rows = {
        "[Error near the logging policy](docs/benchmarks.md): catch, mountain car, greedy cartpole": (
            ", ".join(f"{near[task]:.2g}" for task in ("catch", "mountain_car", "cartpole")),
            "0.011, 2.2, 0.37",
        ),
        "[Four robots](docs/robots.md#benchmark): RMSE over the spread, rank correlation": (
            f"{robots.RMSE:.2f}, {robots['rank correlation']:.2f}",
            "0.17, 0.81",
        ),
        "[Nine families set aside](docs/families.md): RMSE over the spread, `ok` intervals that hold": (
            f"{aside.RMSE:.2f}, {aside['ok that hold']}",
            "",
        ),
        "[Times as fast as d3rlpy's FQE](docs/performance.md), on mountain car: 1 and 20 policies": (
            f"{faster['`auto`']}, {faster['`auto`, 20 policies']}",
            "",
        ),
    }
    columns = ["`auto`", "best published, on other logs"]
    return pd.DataFrame.from_dict(rows, "index", columns=columns).rename_axis("")


def for_auto(frame, *dropped):
    return frame.loc["auto"].drop(columns=list(dropped))


TABLES = {
    "headlines": headlines,
    "near": lambda: suite("near", "near"),
    "episodes": lambda: for_auto(suite("episodes", "episodes"), "rows"),
    "families": lambda: for_auto(suite("families", "families-set-aside", "families-tuning")),
    "robots": lambda: for_auto(suite("robots", "robots"), "seconds"),
    "robots-horizon": lambda: for_auto(suite("robots", "robots-horizon"), "seconds"),
    "robots-hard": lambda: for_auto(suite("robots", "robots-hard"), "seconds").drop(index="mean"),
    "demand": lambda: suite("demand", "demand").drop(columns="most seconds"),
}


def table(name):
    return Table("", TABLES[name]()).markdown().split("\n\n")[1] + "\n" if name in TABLES else printed(name)


def with_tables(text):
    return MARKED.sub(lambda found: found[1] + table(found[2]), text)


if __name__ == "__main__":
    for page in PAGES:
        page.write_text(with_tables(page.read_text(encoding="utf-8")), encoding="utf-8")
