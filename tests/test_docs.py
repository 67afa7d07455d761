import dataclasses
import json
import re
from pathlib import Path

import pytest

import ivope
from ivope.ope.evaluators.names import METHODS
from ivope.report.scores import tables_of

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]


def examples(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text(encoding="utf-8"), re.DOTALL | re.MULTILINE)


# test_sb3_page.py runs that page, with its shell gate.
@pytest.mark.parametrize("page", [p for p in PAGES if examples(p) and p.name != "sb3.md"], ids=lambda page: page.name)
def test_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = {"__name__": "example"}
    for example in examples(page):
        exec(compile(example, str(page), "exec"), names)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\((?!https?:|#)([^)#]+)", page.read_text(encoding="utf-8"))
    assert [target for target in targets if not (page.parent / target).exists()] == []


@pytest.mark.parametrize(
    "name", sorted(set(METHODS) - {"auto", "tabular", "agmm", "ips", "snips", "dr", "wis", "wdr", "dice"})
)
def test_each_estimators_page_gives_its_defaults(name):
    documented = {}
    for settings, values in re.findall(
        r"^\| (`.*?`) \| (.*?) \|", (ROOT / f"docs/estimators/{name}.md").read_text(), re.M
    ):
        documented |= zip(re.findall(r"\w+", settings), map(setting, values.split(", ")), strict=True)
    assert documented == dataclasses.asdict(METHODS[name]())


def setting(text):
    return None if text == "None" else text if text.isalpha() else float(text)


@pytest.mark.parametrize(
    ("page", "results", "suite"),
    [
        ("benchmarks.md", ["near-auto", "near"], "near"),
        ("benchmarks.md", ["episodes"], "episodes"),
        ("families.md", ["families-set-aside", "families-tuning"], "families"),
    ],
)
def test_published_tables_are_those_of_the_result_files(page, results, suite):
    rows = [row for name in results for row in json.loads((ROOT / f"docs/data/{name}.json").read_text())["rows"]]
    first = tables_of(rows, suite)[0].markdown()
    assert first[first.index("|") :].strip() in (ROOT / "docs" / page).read_text(encoding="utf-8")


def test_the_reference_lists_every_public_name():
    listed = set(re.findall(r"`(\w+)`", (ROOT / "docs/api.md").read_text()))
    assert [name for name in ivope.__all__ if name not in listed or not hasattr(ivope, name)] == []
