"""The exact estimators' standard errors and tests, against ivmodels, linearmodels, pyfixest and plain refits."""

import numpy as np
import pandas as pd
import pyfixest
import pytest
from ivmodels import KClass
from ivmodels.tests import inverse_anderson_rubin_test
from linearmodels.datasets import meps, mroz
from linearmodels.iv import IV2SLS, IVLIML

import ivope

pytestmark = pytest.mark.filterwarnings("ignore::ivope.RegressionWarning", "ignore:.*singleton")

WOMEN = mroz.load().dropna(subset="lwage").assign(one=1.0)
PARENTS, EXPERIENCE = ["motheduc", "fatheduc", "huseduc"], ["exper", "expersq"]
WAGES = {"x": WOMEN.educ, "z": WOMEN[PARENTS], "y": WOMEN.lwage, "covariates": WOMEN[EXPERIENCE]}


@pytest.fixture(scope="module")
def panel():
    rng = np.random.default_rng(0)
    worker, firm, year = (rng.integers(count, size=3000) for count in (800, 60, 45))
    z, w, hidden, noise = rng.normal(size=(4, 3000)) + 0.3 * rng.normal(size=(4, 60))[:, firm]
    x = z + hidden + rng.normal(size=800)[worker]
    columns = {"y": x + w + hidden + noise + year / 10, "x": x, "z": z, "w": w, "weight": rng.uniform(1, 3, 3000)}
    return pd.DataFrame(columns | {"worker": worker, "firm": firm, "year": year, "one": 1.0})


def fitted(data, **settings):
    return ivope.regress(x=data.x, z=data.z, y=data.y, covariates=data.w, **{"estimator": "2sls"} | settings)


@pytest.mark.parametrize("weight", [None, WOMEN.age])
def test_liml(weight):
    fit = ivope.regress(**WAGES, weight=weight, estimator="liml", correction="none")
    peer = IVLIML(WOMEN.lwage, WOMEN[[*EXPERIENCE, "one"]], WOMEN.educ, WOMEN[PARENTS], weights=weight).fit()
    names = ["educ", *EXPERIENCE, "one"]
    np.testing.assert_allclose(fit.to_frame().iloc[:, :2].T, [peer.params[names], peer.std_errors[names]], rtol=1e-7)
    if weight is None:
        other = KClass("liml").fit(X=WOMEN[["educ"]], y=WOMEN.lwage, Z=WOMEN[PARENTS], C=WOMEN[EXPERIENCE])
        np.testing.assert_allclose(fit.coef, other.coef_, rtol=1e-7)


@pytest.mark.parametrize("instruments", [PARENTS[:1], PARENTS])
def test_the_anderson_rubin_set(instruments):
    kept = ivope.regress(**WAGES | {"z": WOMEN[instruments]}, estimator="2sls").diagnostics["anderson_rubin"]
    z, x, covariates = (WOMEN[names].to_numpy(float) for names in (instruments, ["educ"], EXPERIENCE))
    peer = inverse_anderson_rubin_test(z, x, WOMEN.lwage.to_numpy(), C=covariates)
    np.testing.assert_allclose([kept["low"], kept["high"]], np.sort(peer._boundary().ravel()), rtol=1e-7)


def test_at_the_ends_of_a_clustered_anderson_rubin_set_the_score_test_is_at_five_percent(panel):
    kept = fitted(panel, cluster=panel.firm, correction="none").diagnostics["anderson_rubin"]
    covariates, columns = panel[["w", "one"]].to_numpy(), panel[["x", "y", "z"]].to_numpy()
    x, y, z = (columns - covariates @ np.linalg.lstsq(covariates, columns)[0]).T
    for end in kept["low"], kept["high"]:
        scores = np.bincount(panel.firm, z * (y - end * x))
        assert scores.sum() ** 2 / (scores @ scores) == pytest.approx(1.959964**2)


def test_weak_instruments_get_that_set_as_their_interval(tmp_path):
    z, hidden = np.random.default_rng(0).normal(size=(2, 500))
    for strength, bounded in (0.1, True), (0.0, False):
        fit = ivope.regress(x=strength * z + hidden, z=z, y=hidden + z[::-1])
        kept, effect = fit.diagnostics["anderson_rubin"], fit.average_effect
        assert (effect.low, effect.high) == (kept["low"], kept["high"]) and np.isfinite(effect.low) == bounded
        fit.save(tmp_path / "fit")
        assert fit.status == "unreliable" and ivope.Regression.load(tmp_path / "fit").average_effect == effect


def test_over_identification_is_wooldridges_score_test_and_is_flagged():
    z, covariates = ["ssiratio", "lowincome", "multlc", "firmsz"], ["totchr", "female", "age", "linc", "blhisp"]
    data = meps.load().dropna(subset=covariates).assign(one=1.0)
    fit = ivope.regress(x=data.hi_empunion, z=data[z], y=data.ldrugexp, covariates=data[covariates], estimator="2sls")
    peer = IV2SLS(data.ldrugexp, data[[*covariates, "one"]], data.hi_empunion, data[z]).fit()
    assert fit.diagnostics["overidentification_p"] == pytest.approx(peer.wooldridge_overid.pval, rel=1e-6)
    assert "instruments disagree" in fit.flags[0] and ivope.regress(**WAGES).status == "ok"


def test_an_instrument_that_is_the_treatment_is_flagged(panel):
    fit = ivope.regress(x=panel.x, z=np.c_[panel.z, (2 * panel.x + 1).round(2)], y=panel.y)
    assert "the treatment itself" in " ".join(fit.flags)


def test_two_way_clusters_without_corrections(panel):
    fit = fitted(panel, cluster=panel[["firm", "year"]], correction="none")
    peer = IV2SLS(panel.y, panel[["w", "one"]], panel.x, panel.z).fit(
        cov_type="clustered", clusters=panel[["firm", "year"]]
    )
    np.testing.assert_allclose(fit.to_frame().std_error, peer.std_errors[["x", "w", "one"]], rtol=1e-7)


@pytest.mark.parametrize(
    ("absorb", "cluster", "weight"),
    [
        ([], ["firm", "year"], None),
        (["worker"], [], None),
        (["worker", "firm"], ["worker"], None),
        (["firm", "year", "worker"], ["firm", "year"], "weight"),
    ],
)
def test_absorb_and_clusters_match_pyfixest(panel, absorb, cluster, weight):
    formula = f"y ~ w {'| ' * bool(absorb)}{' + '.join(absorb)} | x ~ z"
    vcov = {"CRV1": "+".join(cluster)} if cluster else "hetero"
    peer = pyfixest.feols(formula, panel, vcov, weights=weight, demeaner=pyfixest.MapDemeaner(fixef_tol=1e-11)).tidy()
    given = {name: panel[names] for name, names in dict(absorb=absorb, cluster=cluster, weight=weight).items() if names}
    fit = fitted(panel, **given, correction="standard")
    np.testing.assert_allclose(fit.to_frame()[:2], peer.loc[["x", "w"]].iloc[:, [0, 1, 4, 5]], rtol=1e-6)


def test_absorbing_is_the_same_as_indicators(panel):
    by_firm = {"cluster": panel.firm, "estimator": "2sls"}
    covariates = panel[["w", "firm", "year"]].astype({"firm": "category", "year": "category"})
    wanted = ivope.regress(x=panel.x, z=panel.z, y=panel.y, covariates=covariates, **by_firm).to_frame()[:2]
    fit = ivope.regress(
        x=panel.x, z=panel.z, y=panel.y, covariates=panel[["w", "year"]], absorb=covariates.iloc[:, 1:], **by_firm
    )
    np.testing.assert_allclose(fit.to_frame()[:2], wanted, rtol=1e-7)
    assert fit.coef[2] == 0 and "intercept" not in fit.to_frame().index


@pytest.mark.parametrize("clustered", [False, True])
def test_the_jackknife_is_that_of_refits(panel, clustered):
    data = panel[:40] if not clustered else panel
    units = data.firm.clip(upper=7).to_numpy() if clustered else np.arange(40)
    x, z, y = data[["x", "w", "one"]].to_numpy(), data[["z", "w", "one"]].to_numpy(), data.y.to_numpy()
    refits = [np.linalg.solve(z[rows].T @ x[rows], z[rows].T @ y[rows]) for rows in np.unique(units)[:, None] != units]
    changes = refits - np.linalg.solve(z.T @ x, z.T @ y)
    fit = fitted(data, cluster=units if clustered else None, correction="jackknife")
    np.testing.assert_allclose(fit.covariance, changes.T @ changes * (7 / 8 if clustered else 1), rtol=1e-6)


@pytest.mark.parametrize("clustered", [False, True])
def test_jive_leaves_each_row_or_cluster_out(clustered):
    rng = np.random.default_rng(0)
    z, hidden = rng.normal(size=(120, 6)), rng.normal(size=120)
    x, units = z.sum(1) + hidden, np.arange(120) // (3 if clustered else 1)
    if clustered:
        instrument = (z @ np.linalg.pinv(z) * (units[:, None] != units)) @ x
    else:
        instrument = [z[i] @ np.linalg.lstsq(np.delete(z, i, 0), np.delete(x, i))[0] for i in units]
    fit = ivope.regress(x=x, z=z, y=hidden, cluster=units if clustered else None, intercept=False, estimator="jive")
    assert fit.coef[0] == pytest.approx(np.dot(instrument, hidden) / np.dot(instrument, x))


def judges(rng):
    judge, hidden = np.arange(1500) % 60, rng.normal(size=1500)
    x = 0.75 * rng.normal(size=60)[judge] + hidden
    return {"x": x, "z": pd.Categorical(judge), "y": x + 0.8 * hidden + 0.6 * rng.normal(size=1500)}


def pairs(rng):
    z, hidden = rng.normal(size=(2, 120))
    return {"x": z + hidden / 2, "z": z, "y": z + 1.5 * hidden, "covariates": pd.Categorical(np.arange(120) // 2)}


def uneven_clusters(rng):
    group = np.minimum(rng.zipf(1.6, 600), 30)
    z, shock = rng.normal(size=(2, 31))[:, group]
    return {"x": z + rng.normal(size=600), "z": z, "y": z + shock + rng.normal(size=600), "cluster": group}


@pytest.mark.parametrize("design", [judges, pairs, uneven_clusters])
def test_default_intervals_hold_where_plain_ones_do_not(design):
    def held(**settings):
        tables = [ivope.regress(**design(np.random.default_rng(seed)), **settings).table() for seed in range(80)]
        return sum(table["low"][0] <= 1 <= table["high"][0] for table in tables)

    assert held() >= 72 > held(estimator="2sls", correction="none")
