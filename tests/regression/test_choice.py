"""What `auto` fits, and the average effects of curves."""

import numpy as np
import pandas as pd
import pytest
from linearmodels.datasets import card, meps

import ivope
from ivope.bench.designs.causal import low_dimensional


@pytest.mark.parametrize(
    ("module", "y", "x", "z", "covariates", "effect"),
    [
        (card, "lwage", "educ", "nearc4", ["exper", "expersq", "black", "smsa", "south"], 0.1323),
        (meps, "ldrugexp", "hi_empunion", "ssiratio", ["totchr", "female", "age", "linc", "blhisp"], -0.8976),
    ],
)
def test_textbook_models_get_the_textbooks_answer(module, y, x, z, covariates, effect):
    data = module.load()
    roles = {"x": data[x], "z": data[z], "y": data[y], "covariates": data[covariates]}
    fit, flexible = ivope.regress(**roles), ivope.regress(**roles, estimator="partially_linear").average_effect
    assert fit.average_effect.value == pytest.approx(effect, abs=1e-4) and fit.status == "ok"
    assert fit.average_effect.low < flexible.value < fit.average_effect.high


def test_uneven_variance_does_not_pass_for_a_bend():
    for seed in range(20):
        z, hidden, noise = np.random.default_rng(seed).normal(size=(3, 2000))
        assert ivope.regress(x=z + hidden, z=z, y=z + hidden + (0.8 * hidden + 0.6 * noise) * np.exp(z)).linear
        assert ivope.regress(x=np.exp(z) + hidden, z=np.exp(z), y=np.exp(z) * (1 + hidden) + hidden).linear


@pytest.mark.parametrize("clustered", [False, True])
@pytest.mark.parametrize(
    "bend",
    [lambda w: np.abs(w[:, 0]), lambda w: 2.0 * (w[:, 1] > 0.83), lambda w: w[:, 0] * w[:, 2]],
    ids=["kink", "step", "product"],
)
def test_a_bent_covariate_leaves_one_unbiased_coefficient(bend, clustered, tmp_path):
    rng = np.random.default_rng(0)
    w, (noise, hidden, other) = rng.normal(size=(4000, 3)), rng.normal(size=(3, 4000))
    z = noise + bend(w)
    data = {"x": z + hidden, "z": z, "y": z + 2 * bend(w) + 1.7 * hidden + other, "covariates": w}
    fit = ivope.regress(**data, cluster=np.arange(4000) // 20 if clustered else None)
    assert fit.chosen == "partially_linear" and fit.linear and abs(fit.coef[0] - 1) < 0.06
    assert ivope.regress(**data, estimator="2sls").coef[0] > 1.4
    fit.save(tmp_path / "fit")
    assert np.mean((ivope.Regression.load(tmp_path / "fit").predict([0.0], w) - 2 * bend(w)) ** 2) < 0.03


@pytest.mark.filterwarnings("error")
def test_constant_and_repeated_covariates_change_nothing():
    w, z, hidden = np.random.default_rng(0).normal(size=(3, 1000))
    data = {"x": z + hidden, "z": z, "y": z + 2 * hidden + w**2}
    fit, wanted = (ivope.regress(**data, covariates=own) for own in (np.c_[w, 0 * w + 3, 2 * w], w))
    assert fit.chosen == "partially_linear" and fit.coef[0] == pytest.approx(wanted.coef[0], abs=0.005)


def test_a_cut_off_keeps_its_instrument():
    score, hidden = np.random.default_rng(0).normal(size=(2, 4000))
    x = (score > 0) + 0.3 * hidden
    fit = ivope.regress(x=x, z=score > 0, y=x + score + hidden, covariates=score)
    assert fit.status == "ok" and abs(fit.coef[0] - 1) < 0.15 and "function of the covariates" in str(fit)


def test_an_instrument_that_acts_only_through_its_square_is_used():
    z, hidden = np.random.default_rng(0).normal(size=(2, 1000))
    z = np.r_[z[:500], -z[:500]]
    fit = ivope.regress(x=z**2 + hidden, z=z, y=z**2 + 2 * hidden)
    assert fit.status == "ok" and abs(fit.coef[0] - 1) < 0.1


@pytest.mark.parametrize(("curve", "most"), [("linear", 0.001), ("abs", 0.002), ("sin", 0.003), ("step", 0.005)])
def test_auto_keeps_the_line_only_where_it_holds(curve, most):
    sample = low_dimensional(4000, 7, curve)
    fit = ivope.regress(**sample.train)
    assert fit.chosen == ("2sls" if curve == "linear" else "spline") and sample.error(fit) < most


@pytest.mark.parametrize("estimator", ["auto", "kiv", ivope.KIV(ridge2=1e4), ivope.DeepPairwise(steps=20)])
@pytest.mark.filterwarnings("ignore:did not converge")
def test_a_curve_has_an_average_effect_and_a_band_that_no_penalty_shrinks(estimator, tmp_path):
    rng = np.random.default_rng(0)
    z, hidden = rng.uniform(-2, 2, 1500), rng.normal(size=1500)
    x = 1 + z + hidden
    ivope.regress(x=x, z=z, y=x**2 / 2 + hidden, estimator=estimator).save(tmp_path / "fit")
    fit = ivope.Regression.load(tmp_path / "fit")
    effect, band = fit.average_effect, pd.DataFrame(fit.band)
    assert effect.low < 1 < effect.high < effect.low + 0.5  # plain regression gives 1.4
    assert (band.x**2 / 2).between(band.low, band.high).mean() > 0.8 and band.high[9] < band.low[9] + 1.5
    assert np.polyfit(band.x, band.line, 1)[0] == pytest.approx(np.cov(z, x**2 / 2 + hidden)[0, 1] / np.cov(z, x)[0, 1])
    assert "A straight line gives" in str(fit) and "effect of x" in fit._repr_html_()


def test_the_mean_effect_of_a_treatment_that_the_instrument_moves_most_where_it_works_best():
    rng = np.random.default_rng(0)
    young, z, hidden = rng.integers(2, size=8000), rng.integers(2, size=8000), rng.normal(size=8000)
    x = z * (1 + 2 * young) + hidden > 1
    data = {"x": x, "z": z, "y": x * 2.0 * young + hidden, "covariates": young}
    fit = ivope.regress(**data)
    assert fit.average_effect.low < 1 < fit.average_effect.high < fit.line.low
    assert fit.effect([0], [1], [0, 1]) == pytest.approx([0, 2], abs=0.3)
