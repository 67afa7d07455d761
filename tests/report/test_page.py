import base64
import csv
import io
import json
import subprocess
import sys
from html.parser import HTMLParser
from xml.etree import ElementTree

import matplotlib
import pytest

from ivope.cli.main import main
from ivope.ope.result import Estimate, Result
from ivope.report import page
from ivope.report.documents import contents_of
from tests import documents


class Page(HTMLParser):
    def __init__(self, text):
        super().__init__()
        self.tags, self.words = [], []
        self.feed(text)

    def handle_starttag(self, tag, attrs):
        self.tags.append((tag, dict(attrs)))

    def handle_data(self, data):
        self.words.append(data)

    @property
    def downloads(self):
        links = [link for _, link in self.tags if "download" in link]
        return {link["download"]: base64.b64decode(link["href"].partition(",")[2]) for link in links}


def rows_of(data):
    return list(csv.DictReader(io.StringIO(data.decode())))


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    """One page of all three kinds, made in a fresh process, which says whether it loaded torch or W&B."""
    folder = tmp_path_factory.mktemp("report")
    grid = documents.benchmark(documents.grid() + documents.fits(), [{"cell": "catch, kiv", "error": "<i>full</i>"}])
    saved = {"a": documents.evaluation(documents.ODD_NAMES).to_dict(), "b": grid, "c": documents.regression(300)}
    for name, document in saved.items():
        (folder / name).write_text(json.dumps(document))
    script = "import sys; from ivope.cli.main import main; print(main(), {'torch', 'wandb'} & set(sys.modules))"
    command = [sys.executable, "-c", script, "report", *saved, "--html", "page.html", "--export", "files"]
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True, check=True)
    assert done.stdout == "0 set()\n" and "Warning" not in done.stderr, done.stderr
    return Page((folder / "page.html").read_text(encoding="utf-8")), folder / "files"


def test_the_page_needs_nothing_else(made):
    tags = made[0].tags
    ids = [attrs["id"] for _, attrs in tags if "id" in attrs]
    links = [attrs[key] for _, attrs in tags for key in ("href", "src") if key in attrs]
    assert len(set(ids)) == len(ids)
    assert [link for link in links if not link.startswith("data:") and link[1:] not in ids] == []
    assert not any("url(" in text or "@import" in text for text in made[0].words)


def test_the_folder_holds_the_pages_downloads(made):
    shown, folder = made
    assert {path.name: path.read_bytes() for path in folder.iterdir()} == shown.downloads
    figures = ["1-policies", "1-estimators", "1-curves", "2-error-by-noise", "2-estimate-by-truth", "2-selection"]
    for name in [*figures, "2-error-by-time", "2-regression-error-by-time", "3-effects", "3-curves"]:
        assert shown.downloads[f"{name}.png"].startswith(b"\x89PNG")
        assert ElementTree.fromstring(shown.downloads[f"{name}.svg"]).tag.endswith("svg")
        assert rows_of(shown.downloads[f"{name}.csv"])


def test_names_stay_text(made):
    shown = made[0]
    drawn = list(ElementTree.fromstring(shown.downloads["1-policies.svg"]).itertext())
    assert not {"b", "script"} & {tag for tag, _ in shown.tags}
    assert all(name in shown.words and name in drawn for name in documents.ODD_NAMES)
    assert "<i>full</i>" in shown.words
    names = {row["policy"] for row in rows_of(shown.downloads["1-estimates.csv"])}
    assert names == {"'=1+1", *documents.ODD_NAMES} - {"=1+1"}


def test_a_long_table_is_cut_on_the_page_and_whole_in_its_export(made):
    rows = rows_of(made[0].downloads["3-coefficients.csv"])
    assert len(rows) == 300 and rows[0]["value"] == "-1.5"
    assert any(text.startswith("100 more rows") for text in made[0].words)


def test_published_figures_carry_their_credit(made):
    drawn = " ".join(" ".join(ElementTree.fromstring(made[0].downloads["2-error-by-noise.svg"]).itertext()).split())
    for text in (drawn, " ".join(made[0].words)):
        assert "Xu, Chen" in text and "of protocol, not of data" in text
    assert any(text.startswith("near: Median absolute error") for text in made[0].words)


def test_an_exact_answer_is_drawn_at_the_foot_of_the_scale():
    rows = [documents.row(raw_value=0.6), documents.row(noise=0.3)]
    drawn = ElementTree.fromstring(contents_of(documents.benchmark(rows)).charts[0].sheet.svg)
    assert "≤1e-05" in drawn.itertext()


def test_a_page_has_the_horizon_the_gate_the_outcomes_and_the_segments():
    shown = Page(page.html([contents_of(documents.selection().to_dict())]))
    text, files = " ".join(shown.words), shown.downloads
    assert "over the first 500 steps" in text and "baseline deployed by over 10: new, twin." in text
    assert {"+40.0 (+10.0%)", "<b>south</b>", "4.25% to 4.55%"} <= set(shown.words)
    new = rows_of(files["estimates.csv"])[0]
    assert [new[key] for key in ("policy", "lead", "lead_percent", "passes")] == ["new", "40.0", "10.0", "True"]
    cost = rows_of(files["outcomes.csv"])[4]
    assert [cost[key] for key in ("outcome", "policy", "value", "log_return")] == ["'=cost", "new", "13200.0", "9000.0"]
    assert [row["segment"] for row in rows_of(files["segments.csv"])] == ["north"] * 4 + ["<b>south</b>"] * 4
    assert {"crash", "=cost"} <= set(ElementTree.fromstring(files["by-outcome.svg"]).itertext())


def test_a_notebook_shows_the_answer_and_the_flags():
    with matplotlib.rc_context({"font.size": 31}):
        shown = Page(documents.evaluation(documents.ODD_NAMES)._repr_html_())
        assert matplotlib.rcParams["font.size"] == 31
    assert {"<b>x</b>", "88.0 to 92.0", "fqe: Out of bounds."} <= set(shown.words)
    assert [tag for tag, _ in shown.tags].count("img") == 1


@pytest.mark.parametrize(
    ("document", "words"),
    [
        (Result(0.9, [Estimate("a\x1b", "kiv", None, status="failed", flags=["No."])]).to_dict(), "a\\x1b"),
        (documents.benchmark([], [{"cell": "catch", "error": "Disk full."}]), "Disk full."),
        (documents.benchmark([documents.row(raw_value=None, status="failed", estimator="mine")]), "inf"),
        (documents.benchmark([documents.fits()[0] | {"error": None}]), "inf"),
        (Result(0.9, [Estimate("a", "kiv", 1.0)], settings={"path": "caf\udce9.zip"}).to_dict(), "caf?.zip"),
        (documents.regression(0), "Weak instruments."),
    ],
)
def test_a_result_with_little_in_it_has_a_page(document, words):
    assert words in Page(page.html([contents_of(document)])).words


@pytest.mark.parametrize(
    ("text", "options", "cause"),
    [
        ("{}", [], "give --html FILE"),
        ("{}", ["--html", "result.json"], "would overwrite"),
        ("{}", ["--export", "result.json"], "not a writable folder"),
        ('{"format": 1, "estim', ["--html", "page.html"], "cannot read result.json"),
        ("[1]", ["--html", "page.html"], "not a JSON object"),
        ('{"format": 2}', ["--html", "page.html"], "format 2"),
        ('{"format": 1, "kind": "other"}', ["--html", "page.html"], "unknown kind"),
        ('{"format": 1, "kind": "benchmark", "rows": [{"task": "catch"}]}', ["--html", "page.html"], "has no"),
    ],
)
def test_bad_input_is_refused(text, options, cause, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "result.json").write_text(text)
    assert main(["report", "result.json", *options]) == 2
    assert cause in capsys.readouterr().err
    assert [path.read_text() for path in tmp_path.iterdir()] == [text]
