import dataclasses
import re
import runpy
from pathlib import Path

import pytest

import ivope
from ivope.ope.evaluators.names import METHODS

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
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text(encoding="utf-8")):
        path = page.parent / target if target else page
        assert path.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", path.read_text(encoding="utf-8"), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in headings]


@pytest.mark.parametrize(
    "name", sorted(set(METHODS) - {"auto", "tabular", "agmm", "ips", "snips", "dr", "wis", "wdr", "dice"})
)
def test_each_estimators_page_gives_its_defaults(name):
    (call,) = re.findall(r"`(ivope\.\w+\(\w+=.*?\))`", (ROOT / f"docs/estimators/{name}.md").read_text(), re.DOTALL)
    assert eval(call) == METHODS[name]()
    assert set(re.findall(r"(\w+)=", call)) == {field.name for field in dataclasses.fields(METHODS[name])}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_tables_of_figures_are_those_of_the_result_files(page):
    text = page.read_text(encoding="utf-8")
    assert runpy.run_path(str(ROOT / "scripts/doc_tables.py"))["with_tables"](text) == text


def test_the_reference_lists_every_public_name():
    listed = set(re.findall(r"`(\w+)`", (ROOT / "docs/api.md").read_text()))
    assert [name for name in ivope.__all__ if name not in listed or not hasattr(ivope, name)] == []
