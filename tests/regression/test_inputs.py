"""The forms that arguments take, bad ones, and stored fits."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import scipy.sparse
import torch

import ivope
from tests.regression.test_exact import confounded

DATA = confounded(300)


def spoiled(name, value):
    array = np.ones(300) if name not in DATA else DATA[name].copy()
    array[7] = value
    return array


@pytest.mark.parametrize("estimator", ["auto", "2sls", "pairwise", "dfiv", "kiv", "deep_pairwise"])
@pytest.mark.parametrize(
    ("change", "message"),
    [
        *(({name: spoiled(name, np.nan)}, f"^{name} holds nan at row 7") for name in (*DATA, "covariates", "weight")),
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
        ({"covariates": pd.Series(["a", None] * 150, name="shop")}, "'shop' of covariates is empty at row 1"),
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
        ({"bootstrap": 1}, "bootstrap is 1"),
        ({"estimator": ivope.TwoSLS(ridge2=1)}, "for policy evaluation"),
    ],
)
def test_bad_settings(settings, message):
    with pytest.raises(ivope.InputError, match=message):
        ivope.regress(**DATA, **settings)


@pytest.mark.parametrize(
    "form",
    [pd.DataFrame, torch.tensor, np.asfortranarray, np.ndarray.tolist, scipy.sparse.coo_matrix, scipy.sparse.csc_array],
)
def test_every_form_gives_one_answer(form):
    fit = ivope.regress(**DATA | {name: form(DATA[name]) for name in "xz"}, estimator="2sls")
    np.testing.assert_allclose(fit.predict(form(DATA["x"])), ivope.regress(**DATA, estimator="2sls").predict(DATA["x"]))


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
    assert fit.predict([0.0, 1.0], pd.DataFrame({"shop": ["a"]})) == pytest.approx([1, 3], abs=0.45)
