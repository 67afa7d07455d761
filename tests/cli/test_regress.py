import json
import subprocess
import sys
import warnings
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas as pd
import pytest

import ivope
from ivope.bench.designs.sparse import SparseDesign
from ivope.cli.main import main

COLUMNS = ["--y", "sales", "--x", "price", "--z", "cost,wind", "--covariates", "shop", "--estimator", "2sls"]


@pytest.fixture
def frame():
    rng = np.random.default_rng(0)
    cost, wind, hidden = rng.normal(size=(3, 3000)).round(4)
    shop = np.sort(rng.choice(["=1+1", "[red]b", "c"], 3000))
    price = (cost + wind + hidden).round(4)
    sales = (9 - 2 * price + 3 * (shop == "c") + 2 * hidden).round(4)
    return pd.DataFrame(
        {"sales": sales, "price": price, "cost": cost, "wind": wind, "shop": shop, "week": np.arange(3000) % 40}
    )


def regress(capsys, *words):
    status, output = main(["regress", *map(str, words)]), capsys.readouterr()
    return json.loads(output.out) if status == 0 and "--json" in words else (status, output.out + output.err)


WRITERS = {
    "a.csv": lambda frame, path: frame.to_csv(path, index=False),
    "b.csv": lambda frame, path: frame.rename(columns=str.upper).to_csv(
        path, sep=";", decimal=",", encoding="utf-8-sig"
    ),
    "c.tsv": lambda frame, path: path.write_text("Weekly sales\n\n" + frame.to_csv(sep="\t", index=False) + "\n\n"),
    "d.jsonl": lambda frame, path: frame.to_json(path, orient="records", lines=True),
    "f.dta": lambda frame, path: frame.astype({"shop": "category"}).to_stata(path, write_index=False),
    "g.dta": lambda frame, path: frame.to_stata(path, version=118),
    "h.csv": lambda frame, path: pd.concat(
        [
            frame,
            frame[:3].mask(np.eye(3, 6, 2, bool)),
            frame.sum(numeric_only=True).to_frame().T.assign(shop="All", week="Sum"),
        ]
    ).to_csv(path, na_rep="NA"),
    "e.parquet": lambda frame, path: frame.to_parquet(path),
}


@pytest.mark.parametrize("stream", [[], ["--stream"]])
@pytest.mark.parametrize("name", WRITERS)
def test_every_table_gives_the_in_memory_answer(capsys, tmp_path, monkeypatch, frame, name, stream):
    monkeypatch.setattr("ivope.io.regression_tables.BATCH_CELLS", 1)
    WRITERS[name](frame, tmp_path / name)
    found = regress(capsys, tmp_path / name, *COLUMNS, "--cluster", "week", *stream, "--json")
    roles = {"x": frame.price, "z": frame[["cost", "wind"]], "y": frame.sales, "covariates": frame.shop}
    wanted = ivope.regress(**roles, cluster=frame.week, estimator="2sls").to_frame()
    table = pd.DataFrame(found["coefficients"]).set_index("name")
    assert list(table.index.str.lower()) == ["price", "shop=[red]b", "shop=c", "intercept"]
    np.testing.assert_allclose(table, wanted, rtol=1e-9)


def test_absorb_and_two_way_clusters_reach_the_summary_the_document_and_the_page(capsys, tmp_path, frame):
    frame.assign(day=frame.index % 37).to_csv(path := tmp_path / "a.csv")
    words = [
        path,
        *COLUMNS[:6],
        "--absorb",
        "shop,week",
        "--cluster",
        "week",
        "day",
        "--out",
        out := tmp_path / "o.json",
    ]
    text, effect = regress(capsys, *words)[1], json.loads(out.read_text())["average_effect"]
    roles = {"x": frame.price, "z": frame[["cost", "wind"]], "y": frame.sales, "absorb": frame[["shop", "week"]]}
    assert effect == pytest.approx(vars(ivope.regress(**roles, cluster=[frame.week, frame.index % 37]).average_effect))
    assert f"Average effect of price: {effect['value']:.4g}" in text and "40 and 37 clusters" in text
    assert main(["report", str(out), "--html", str(page := tmp_path / "o.html")]) == 0
    assert "Average effect" in page.read_text() and "3 and 40 levels" in page.read_text()
    assert "needs its rows in memory" in regress(capsys, *words, "--stream")[1]


@pytest.mark.parametrize("estimator", ["liml", "jive"])
@pytest.mark.parametrize("cluster", [[], ["week"], ["week", "shop"]])
def test_streaming_changes_no_exact_answer(tmp_path, monkeypatch, frame, estimator, cluster):
    monkeypatch.setattr("ivope.io.regression_tables.BATCH_CELLS", 1)
    frame.to_parquet(tmp_path / "a.parquet")
    roles = {"y": "sales", "x": "price", "z": ["cost", "wind"], "covariates": "shop", "cluster": cluster}
    with warnings.catch_warnings(action="ignore"):
        whole, streamed = (
            ivope.regress_files(tmp_path, **roles, estimator=estimator, stream=own) for own in (False, True)
        )
    np.testing.assert_allclose(streamed.to_frame(), whole.to_frame(), rtol=1e-7)


def test_a_cut_off_stata_file_is_refused(capsys, tmp_path, frame):
    frame.to_stata(path := tmp_path / "a.dta", version=118)
    path.write_bytes(path.read_bytes()[:5000])
    assert "a.dta" in regress(capsys, path, *COLUMNS)[1]


def test_outputs(capsys, tmp_path, monkeypatch, frame):
    monkeypatch.chdir(tmp_path)
    frame.rename(columns={"price": "=price"}).to_csv("a.csv")
    words = [word.replace("price", "=price") for word in COLUMNS]
    outputs = ["--table", "t.csv", "--save", "fit", "--out", "o.json", "--plot", "p.png"]
    status, text = regress(capsys, "a.csv", *words, "--covariates", "week", "--categorical", "week", *outputs)
    assert status == 0 and "shop=[red]b" in text and "week=2 " in text and "first-stage F" in text
    assert pd.read_csv("t.csv").name[0] == "'=price" and ivope.Regression.load("fit").coef[0] == pytest.approx(
        -2, abs=0.1
    )
    assert main(["report", "o.json", "--html", "o.html"]) == 0 and (tmp_path / "p.png").stat().st_size > 1000


@pytest.mark.parametrize(
    ("cell", "words", "message"),
    [
        ("", ["--missing", "raise"], "'price' is empty or NaN at row 5"),
        ("3 euros", [], "'price' holds '3 euros' at row 5"),
        ("1", ["--x", "prise"], "no column named 'prise'"),
        ("1", ["--z", "price"], "'price' is in both x and z"),
        ("1", ["--out", "a.csv"], "would be overwritten"),
        ("1", ["--estimator", "kiv", "--stream"], "needs its rows in memory"),
    ],
)
def test_bad_input(capsys, tmp_path, monkeypatch, frame, cell, words, message):
    monkeypatch.chdir(tmp_path)
    frame.assign(price=frame.price.astype(str).mask(frame.index == 5, cell)).to_csv("a.csv")
    status, text = regress(capsys, "a.csv", *COLUMNS, *words)
    assert status == 2 and message in text


@pytest.mark.parametrize("form", ["{} kg", "EUR {}", "{}%"])
def test_numbers_with_units_are_not_taken_for_labels(capsys, tmp_path, frame, form):
    frame.assign(price=frame.price.abs().map(form.format)).to_csv(tmp_path / "a.csv")
    status, text = regress(capsys, tmp_path / "a.csv", *COLUMNS)
    assert status == 2 and "not a number" in text


def test_labels_that_differ_only_in_case_are_queried(capsys, tmp_path, frame):
    frame.assign(shop=frame.shop.mask(frame.index >= 2990, "C")).to_csv(tmp_path / "a.csv")
    assert "letter case" in regress(capsys, tmp_path / "a.csv", *COLUMNS)[1]
    assert "shop=C " in regress(capsys, tmp_path / "a.csv", *COLUMNS, "--categorical", "shop")[1]


def test_a_closed_pipe_loses_no_file_and_shows_no_traceback(tmp_path, frame):
    frame.to_csv(tmp_path / "a.csv")
    words = [sys.executable, "-m", "ivope", "regress", "a.csv", *COLUMNS, "--table", "t.csv"]
    with subprocess.Popen(words, cwd=tmp_path, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        process.stdout.close()
        assert b"Error" not in process.stderr.read()
    assert len(pd.read_csv(tmp_path / "t.csv")) == 4


def test_parquet_lists_are_sets_of_indicators(tmp_path):
    shown = np.random.default_rng(0).random((2000, 3)) < 0.4
    seen = shown & (np.arange(2000) % 4 > 0)[:, None]
    lists = {name: [np.flatnonzero(row) + 10 for row in marks] for name, marks in (("shown", shown), ("seen", seen))}
    pd.DataFrame(lists | {"bought": seen @ [1.0, 2, 3]}).to_parquet(tmp_path / "a.parquet")
    fit = ivope.regress_files(tmp_path, y="bought", x="seen", z="shown")
    assert fit.to_frame().value[:3].to_dict() == pytest.approx({"seen=10": 1, "seen=11": 2, "seen=12": 3})


@pytest.fixture
def shards(tmp_path):
    data = SparseDesign("valid", 12_000, 40, 40).whole(0)
    order = np.argsort(data["y"])  # no shard is like another
    data = {name: value[order] for name, value in data.items()} | {"weight": np.linspace(0, 2, 12_000)}
    for index, part in enumerate(np.split(np.arange(12_000), [1, 3000, 7000])):
        ivope.save_shard(tmp_path / f"{index}.npz", **{name: value[part] for name, value in data.items()})
    return data


@pytest.mark.parametrize("solver", ["2sls", "pairwise", "rowwise", "lbfgs"])
def test_shards_give_the_in_memory_answer_on_any_executor(tmp_path, shards, solver):
    fit = ivope.regress_files(tmp_path, estimator=solver)
    np.testing.assert_allclose(fit.coef, ivope.regress(**shards, estimator=solver).coef, atol=2e-3)
    with ThreadPoolExecutor(2) as executor:
        assert (ivope.regress_files(tmp_path, estimator=solver, executor=executor).coef == fit.coef).all()


def test_a_damaged_shard_is_refused(capsys, tmp_path, shards):
    arrays = dict(np.load(tmp_path / "1.npz"))
    arrays["x_indices"][3] = 10**6
    np.savez(tmp_path / "1.npz", **arrays)
    status, text = regress(capsys, tmp_path)
    assert status == 2 and "1.npz" in text


def test_a_regression_suite_prints_its_table(capsys):
    assert main(["benchmark", "low-dimensional", "--estimator", "2sls", "--rows", "500", "--seed", "0", "1"]) == 0
    assert "| estimator | abs, 500 | linear, 500 |" in capsys.readouterr().out
