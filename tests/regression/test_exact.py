"""Two-stage least squares, against linearmodels and closed forms."""

import tracemalloc
from dataclasses import astuple

import numpy as np
import pandas as pd
import pytest
import scipy.sparse
from linearmodels.datasets import card, mroz
from linearmodels.iv import IV2SLS

import ivope
from ivope.bench.designs.sparse import SparseDesign

STUDIES = {
    "mroz": (mroz, ["educ"], ["fatheduc", "motheduc"], ["exper", "expersq"]),
    "card": (card, ["educ"], ["nearc4"], ["exper", "expersq", "black", "smsa", "south"]),
    "card, two treatments": (card, ["educ", "exper"], ["nearc4", "nearc2", "age"], ["black", "smsa"]),
}


def confounded(rows=2000, seed=0):
    rng = np.random.default_rng(seed)
    z, hidden = rng.normal(size=(rows, 3)), rng.normal(size=rows)
    x = z[:, :2] + 0.5 * z[:, 2:] + hidden[:, None] + rng.normal(size=(rows, 2))
    return {"x": x, "z": z, "y": 3 + x @ [1.0, -2.0] + 2 * hidden}


@pytest.mark.filterwarnings("ignore::ivope.RegressionWarning")
@pytest.mark.parametrize("intercept", [True, False])
@pytest.mark.parametrize("clustered", [False, True])
@pytest.mark.parametrize("weighted", [False, True])
@pytest.mark.parametrize("study", STUDIES)
def test_matches_linearmodels(study, weighted, clustered, intercept):
    module, x, z, covariates = STUDIES[study]
    data = module.load().dropna(subset="lwage").assign(const=1.0)
    weight = data.age / 10 + data.index % 3 if weighted else None
    cluster = pd.Series(data.index // 7, data.index) if clustered else None
    options = {"cov_type": "clustered", "clusters": cluster} if clustered else {"cov_type": "robust"}
    names = x + covariates + ["const"] * intercept
    peer = IV2SLS(data.lwage, data[names[len(x) :]], data[x], data[z], weights=weight).fit(**options)
    roles = {"x": data[x], "z": data[z], "y": data.lwage, "covariates": data[covariates]}
    fit = ivope.regress(
        **roles, weight=weight, cluster=cluster, intercept=intercept, estimator="2sls", correction="none"
    )
    np.testing.assert_allclose(fit.to_frame().value, peer.params[names], rtol=1e-7)
    np.testing.assert_allclose(fit.to_frame().std_error, peer.std_errors[names], rtol=1e-7)
    np.testing.assert_allclose(fit.covariance[: len(names), : len(names)], peer.cov.loc[names, names], rtol=1e-6)
    if len(z) == 1:
        assert fit.diagnostics["effective_f"] == pytest.approx(peer.first_stage.diagnostics["f.stat"].iloc[0], rel=1e-6)


def test_many_columns_give_the_closed_form_and_a_close_f(monkeypatch):
    data = SparseDesign("valid", 60_000, 310, 310).whole(0)
    fit = ivope.regress(**data)
    x, z = (scipy.sparse.hstack([data[name], np.ones((60_000, 1))], "csr").astype(float) for name in "xz")
    np.testing.assert_allclose(np.r_[fit.coef, fit.intercept], np.linalg.solve((z.T @ x).toarray(), z.T @ data["y"]))
    monkeypatch.setattr("ivope.regression.linear.exact.SAMPLED_ENTRIES", 10**9)
    whole = ivope.regress(**data)
    np.testing.assert_allclose(fit.std_errors, whole.std_errors, rtol=1e-7)
    assert 0 < abs(fit.diagnostics["first_stage_f"] / whole.diagnostics["first_stage_f"] - 1) < 0.2


@pytest.mark.parametrize("estimator", ["2sls", "pairwise", "rowwise", "lbfgs"])
def test_units_and_offsets_change_nothing(estimator):
    data = confounded()
    fit = ivope.regress(**data, estimator=estimator)
    moved = {"x": data["x"] * [1e6, 1] + [0, 1e9], "z": data["z"] * [1e-7, -3, 1e4] + 1e3, "y": data["y"] + 1e8}
    other = ivope.regress(**moved, weight=np.full(2000, 1e-9), estimator=estimator)
    np.testing.assert_allclose(other.coef * [1e6, 1], fit.coef, rtol=1e-4)
    np.testing.assert_allclose(other.predict(moved["x"]) - 1e8, fit.predict(data["x"]), atol=1e-3)
    np.testing.assert_allclose(fit.coef, [1, -2], atol=0.15)


@pytest.mark.parametrize("estimator", ["auto", "2sls", "pairwise", "rowwise", "lbfgs"])
@pytest.mark.parametrize("fault", ["same first stage", "too few instruments", "repeated treatment", "noise"])
def test_an_unidentified_model_is_reported(estimator, fault):
    data, noise = confounded(), np.random.default_rng(1).normal(size=(2000, 2))
    data |= {
        "same first stage": {"x": data["z"].sum(1, keepdims=True) + noise},
        "too few instruments": {"z": data["z"][:, 0]},
        "repeated treatment": {"x": data["x"][:, [0, 0]]},
        "noise": {"z": noise},
    }[fault]
    with pytest.warns(ivope.RegressionWarning) as caught:
        fit = ivope.regress(**data, estimator=estimator)
    assert fit.identified is False and fit.status == "unreliable"
    assert "not identified" in str(fit) and "not identified" in str(caught[0].message)


def test_a_weak_instrument_is_flagged():
    rng = np.random.default_rng(0)
    z = rng.normal(size=(5000, 20))
    x = 0.025 * z.sum(1) + rng.normal(size=5000)
    with pytest.warns(ivope.RegressionWarning, match="weak instruments"):
        assert ivope.regress(x=x, z=z, y=x + rng.normal(size=5000), estimator="2sls").identified


def test_redundant_covariates_and_instruments_are_harmless():
    data, groups = confounded(), np.eye(3)[np.arange(2000) % 3]
    clean = ivope.regress(**data, covariates=groups[:, 1:], estimator="2sls")
    fit = ivope.regress(**data | {"z": data["z"][:, [0, 1, 2, 2]]}, covariates=groups, estimator="2sls")
    assert fit.status == "ok"
    np.testing.assert_allclose([fit.coef[:2], fit.std_errors[:2]], [clean.coef[:2], clean.std_errors[:2]])


def test_memory_is_linear_in_the_rows():
    data = confounded(10**6)
    tracemalloc.start()
    fit = ivope.regress(**data, cluster=np.arange(10**6) // 2, estimator="2sls")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 10 * sum(array.nbytes for array in data.values())
    assert (np.abs(fit.coef - [1, -2]) < 4 * fit.std_errors).all()


@pytest.mark.parametrize("estimator", ["auto", "2sls", "lbfgs"])
@pytest.mark.parametrize("degree", [3, 4])
def test_powers_of_a_year_are_not_repeats(estimator, degree):
    rng = np.random.default_rng(0)
    year, (noise, hidden) = rng.integers(2000, 2021, 2000) * 1.0, rng.normal(size=(2, 2000))
    trend = 2 * ((year - 2010) / 10) ** degree
    data = {"x": noise + trend + hidden, "z": noise + trend, "y": noise + 2 * trend + 2 * hidden}
    raw, centred = (np.column_stack([own**k for k in range(1, degree + 1)] + [own]) for own in (year, year - 2010))
    fit, wanted = ivope.regress(**data, covariates=raw, estimator=estimator), ivope.regress(**data, covariates=centred)
    assert astuple(fit.average_effect) == pytest.approx(astuple(wanted.average_effect), rel=3e-3)
    np.testing.assert_allclose(fit.predict(data["x"], raw), wanted.predict(data["x"], centred), atol=0.01)
