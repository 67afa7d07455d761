"""The forms that arguments take, bad ones, and stored fits."""

import json
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
import polars as pl
import pytest
import scipy.sparse
import torch

import ivope
from ivope.regression.data.total_rows import total_rows
from tests.regression.test_exact import confounded

DATA = confounded(300)


def spoiled(name, value):
    array = np.ones(300) if name not in DATA else DATA[name].copy()
    array[7] = value
    return array


@pytest.mark.parametrize("estimator", ["auto", "jive", "pairwise", "dfiv", "spline", "deep_pairwise"])
@pytest.mark.parametrize(
    ("change", "message"),
    [
        *(({name: spoiled(name, np.inf)}, f"^{name} holds inf at row 7") for name in (*DATA, "covariates", "weight")),
        *(({name: spoiled(name, np.nan), "missing": "raise"}, f"^{name} is empty or NaN at row 7") for name in DATA),
        ({"y": np.r_[np.nan, DATA["y"][1:]], "x": spoiled("x", np.inf)}, "^x holds inf at row 7"),
        ({"y": np.full(300, np.nan)}, "every row has a missing value .300 in y"),
        ({"cluster": np.ones((300, 3))}, "^cluster has 3 columns"),
        ({"absorb": np.ones(299)}, "^absorb has 299 rows"),
        ({"z": scipy.sparse.csr_array(spoiled("z", np.inf))}, "^z holds inf at row 7"),
        ({"weight": spoiled("weight", -1)}, "^weight is negative at row 7"),
        ({"weight": np.zeros(300)}, "weight"),
        ({"z": DATA["z"][:-1]}, "^z has 299 rows, and y has 300"),
        ({"z": np.full(300, 0.1)}, "^z is constant"),
        ({"x": np.full(300, 0.1)}, "^x is constant"),
        ({name: value[:3] for name, value in DATA.items()}, "x, z and y have only 3 rows"),
        ({name: value[:0] for name, value in DATA.items()}, "^x has shape"),
        ({"y": DATA["x"]}, "^y has rows of shape"),
        ({"z": None}, "^z is missing"),
        ({"x": ["a"] * 300}, "^x must hold real numbers"),
        ({"x": pd.DataFrame({"price": DATA["y"].astype(str)})}, "'price' of x holds numbers as text"),
        (
            {"covariates": pd.Series(["a", None] * 150, name="shop"), "missing": "raise"},
            "'shop' is empty or NaN at row 1",
        ),
        ({"x": pd.DataFrame(DATA["x"])[::-1], "y": pd.Series(DATA["y"])}, "different orders"),
    ],
)
def test_bad_input_names_the_argument(estimator, change, message):
    with pytest.raises(ivope.InputError, match=message):
        ivope.regress(**DATA | change, estimator=estimator)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"estimator": "fqe"}, "unknown estimator"),
        ({"estimator": "kiv", "bootstrap": 9}, "for linear models"),
        ({"missing": "fill"}, "missing is 'fill'"),
        ({"correction": "hc9"}, "correction is 'hc9'"),
        ({"estimator": "kiv", "absorb": np.arange(300) % 3}, "absorb is for linear models"),
        ({"absorb": np.arange(300)}, "every row is alone"),
        ({"bootstrap": 1}, "bootstrap is 1"),
        ({"estimator": ivope.TwoSLS(ridge2=1)}, "for policy evaluation"),
    ],
)
def test_bad_settings(settings, message):
    with pytest.raises(ivope.InputError, match=message):
        ivope.regress(**DATA, **settings)


@pytest.mark.parametrize(
    "form",
    [
        pd.DataFrame,
        pl.DataFrame,
        torch.tensor,
        np.asfortranarray,
        np.ndarray.tolist,
        scipy.sparse.coo_matrix,
        scipy.sparse.csc_array,
    ],
)
def test_every_form_gives_one_answer(form):
    fit = ivope.regress(**DATA | {name: form(DATA[name]) for name in "xz"}, estimator="2sls")
    np.testing.assert_allclose(fit.predict(form(DATA["x"])), ivope.regress(**DATA, estimator="2sls").predict(DATA["x"]))


@pytest.mark.parametrize("frame", [pd.DataFrame, pl.DataFrame])
def test_rows_with_missing_values_are_left_out_and_counted(frame):
    shop = [None if row == 3 else "rare" if row == 7 else "ab"[row % 2] for row in range(300)]
    table = frame({"shop": shop, "group": [None if row == 9 else row % 30 for row in range(300)]})
    z = scipy.sparse.csr_array(np.where(np.arange(300)[:, None] == 299, np.nan, DATA["z"]))
    fit = ivope.regress(x=DATA["x"], z=z, y=spoiled("y", np.nan), covariates=table["shop"], cluster=table["group"])
    kept = np.delete(np.arange(300), [3, 7, 9, 299])
    clean = ivope.regress(
        **{name: DATA[name][kept] for name in DATA}, covariates=kept % 2, cluster=kept % 30, estimator="2sls"
    )
    np.testing.assert_allclose(fit.to_frame(), clean.to_frame())
    assert (fit.rows, fit.to_dict()["missing_rows"]) == (296, 4) and "Left out 4 of 300 rows" in str(fit)


def with_totals(kind, table):
    total, halves = table.sum(0).round(1), np.split(table, [50])
    return np.vstack(
        {
            "last": [table, total],
            "first": [total, table],
            "sorted into the middle": [halves[0], total, halves[1]],
            "then a mean": [table, total, table.mean(0)],
            "of y, beside mean prices": [table, np.r_[table.mean(0)[:2], total[2]]],
            "subtotals": [halves[0], halves[0].sum(0), halves[1], halves[1].sum(0), total],
            "subtotals above": [total, halves[0].sum(0), halves[0], halves[1].sum(0), halves[1]],
        }[kind]
    )


@pytest.mark.parametrize(
    "kind",
    [
        "last",
        "first",
        "sorted into the middle",
        "then a mean",
        "of y, beside mean prices",
        "subtotals",
        "subtotals above",
    ],
)
def test_a_total_is_not_data(kind):
    cost, hidden = np.random.default_rng(0).normal(size=(2, 120))
    table = np.c_[5 + cost, 10 + cost + hidden, 2000 - 100 * cost - 50 * hidden].round(2)
    clean, fit = (ivope.regress(z=own[:, 0], x=own[:, 1], y=own[:, 2]) for own in (table, with_totals(kind, table)))
    assert fit.average_effect == clean.average_effect and fit.rows == 120 and "as a total" in str(fit)


def test_ordinary_rows_are_not_taken_for_totals():
    rng = np.random.default_rng(0)
    draws = [rng.normal, rng.standard_cauchy, partial(rng.poisson, 0.3), partial(rng.integers, -1, 2), rng.lognormal]
    assert not any(total_rows(list(draw(size=(4, rows)) * 1.0)) for draw in draws for rows in [12, 40, 300] * 30)


def test_categories_are_named_indicators(tmp_path):
    shops = pd.DataFrame({"shop": np.array(["west", "east", "north"])[np.arange(300) % 3], "size": np.arange(300) % 7})
    data = DATA | {"y": DATA["y"] + 5 * (shops.shop == "west")}
    fit = ivope.regress(**data, covariates=shops, estimator="2sls")
    by_hand = ivope.regress(**data, covariates=pd.get_dummies(shops, drop_first=True), estimator="2sls")
    assert fit.names == ["x0", "x1", "shop=north", "shop=west", "size"]
    np.testing.assert_allclose(fit.to_frame().iloc[[0, 1, 4, 2, 3, 5]], by_hand.to_frame())
    fit.save(tmp_path / "fit")
    loaded = ivope.Regression.load(tmp_path / "fit")
    assert loaded.to_dict() == json.loads(json.dumps(fit.to_dict(), allow_nan=False))
    np.testing.assert_allclose(loaded.predict(DATA["x"][:1], shops[:1]), fit.predict(DATA["x"], shops)[:1])
    with pytest.raises(ivope.InputError, match="'south', which the fit never saw"):
        loaded.predict(DATA["x"][:1], pd.DataFrame({"shop": ["south"], "size": [1]}))


@pytest.mark.parametrize("content", [b"", b"\x80\x04cos\nsystem\n.", None])
def test_other_files_are_refused(tmp_path, content):
    ivope.regress(**DATA, estimator="2sls").save(path := tmp_path / "fit")
    path.write_bytes(path.read_bytes()[:-50] if content is None else content)
    with pytest.raises(ivope.InputError, match=r"cannot read .*fit"):
        ivope.Regression.load(path)


@pytest.mark.parametrize("name", ["2sls", "kiv", "dfiv", "deep_pairwise"])
def test_fits_stored_in_format_1_open(name):
    """Each was fitted to y = 2 x + 1, with a covariate that has no effect."""
    fit = ivope.Regression.load(Path(__file__).parent / "stored" / f"{name}.safetensors")
    assert "rows" in str(fit) and fit.to_dict()["kind"] == "regression"
    assert fit.predict([0.0, 1.0], pd.DataFrame({"shop": ["a"]})) == pytest.approx([1, 3], abs=0.45)
