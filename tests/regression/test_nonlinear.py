"""Kernel and network estimators on designs with known structural functions."""

import zipfile

import numpy as np
import pandas as pd
import pytest
import torch
from sklearn.base import clone

import ivope
from ivope.bench.designs import causal as causal_designs
from ivope.bench.designs.causal import demand, low_dimensional, sprites

BRIEF = {
    "dfiv": ivope.DFIV(steps=150, width=32),
    "kiv": ivope.KIV(),
    "deepgmm": ivope.DeepGMM(steps=150, width=32),
    "agmm": ivope.AGMM(steps=150, width=32),
    "deepiv": ivope.DeepIV(steps=150, width=32),
    "control_function": ivope.ControlFunction(steps=400, width=32),
}


@pytest.mark.parametrize("name", BRIEF)
def test_confounding_is_removed_and_the_fit_reloads(name, tmp_path):
    sample = low_dimensional(2000, 7, "abs")
    fit = ivope.regress(**sample.train, estimator=BRIEF[name])
    plain = ivope.regress(**sample.train, estimator=ivope.LeastSquares(steps=300, width=16))
    assert fit.status == "ok" and sample.error(fit) < 0.25 * sample.error(plain)
    fit.save(tmp_path / "fit")
    loaded = ivope.Regression.load(tmp_path / "fit")
    assert (loaded.predict(**sample.test) == fit.predict(**sample.test)).all() and loaded.to_dict() == fit.to_dict()


@pytest.mark.parametrize("name", ["dfiv", "deepgmm", "control_function"])
def test_a_confounder_that_control_functions_get_wrong(name):
    rng = np.random.default_rng(0)
    z, hidden = rng.uniform(0, 1, 6000), rng.normal(size=6000)
    x = 4 * z + 2 * (1 - z) * hidden  # the confounder's effect on x depends on z
    fit = ivope.regress(x=x, z=z, y=x + 2 * hidden * (hidden > 0) * (z < 0.5) - 0.8 * (z < 0.5), estimator=BRIEF[name])
    assert fit.effect([1.0], [3.5])[0] == pytest.approx(2.5, abs=0.4)


def test_covariates_frames_effects_and_units():
    sample = demand(600, 7)
    covariates = pd.DataFrame(sample.train["covariates"], columns=["time", "kind"]) * [1e5, 1]
    fit = ivope.regress(**sample.train | {"covariates": covariates}, estimator="kiv")
    at = pd.DataFrame({"kind": [4], "time": [5e5]})
    assert fit.effect([20], [22, 23], at) == pytest.approx([-12, -18], rel=0.2)
    with pytest.raises(AttributeError, match="nonlinear"):
        _ = fit.coef


@pytest.mark.parametrize("name", ["kiv", "dfiv"])
def test_weights_are_honoured(name):
    rng = np.random.default_rng(0)
    z, second = rng.uniform(-2, 2, 1500), np.arange(1500) % 2
    x = z + 0.3 * rng.normal(size=1500)
    fit = ivope.regress(x=x, z=z, y=np.where(second, x, -x), weight=np.where(second, 9.0, 1.0), estimator=BRIEF[name])
    assert fit.effect([-1], [1])[0] == pytest.approx(1.6, abs=0.25)


def test_images_flat_or_not_and_the_confounder_that_they_show():
    sample = sprites(2500, 7)
    small = {"x": sample.train["x"].reshape(-1, 32, 2, 32, 2).mean((2, 4))}
    test = sample.test["x"].reshape(-1, 32, 2, 32, 2).mean((2, 4))
    fit = ivope.regress(**sample.train | small, estimator="kiv")
    flat = ivope.regress(**sample.train | {"x": small["x"].reshape(2500, -1)}, estimator="kiv")
    assert np.mean((fit.predict(test) - sample.truth) ** 2) < 2.5  # plain regression errs by about 90
    np.testing.assert_allclose(flat.predict(test), fit.predict(test), atol=1e-4)


def test_the_real_sprites_are_found_by_their_latents(tmp_path, monkeypatch):
    monkeypatch.setattr(causal_designs, "LATENTS", (2, 2, 2, 2))
    images = np.broadcast_to(np.arange(48, dtype=np.uint8)[:, None, None], (48, 64, 64))
    np.savez_compressed(tmp_path / "all.npz", imgs=images)
    found = causal_designs._real_hearts(np.array([[1, 0, 0, 1], [0, 0, 0, 0], [1, 0, 0, 1]]), tmp_path / "all.npz")
    assert found[:, 0, 0].tolist() == [41, 32, 41]
    zipfile.ZipFile(tmp_path / "other.npz", "w").close()
    with pytest.raises(ivope.InputError, match="dSprites"):
        causal_designs._real_hearts(np.zeros((1, 4), int), tmp_path / "other.npz")


@pytest.mark.parametrize("kind", [ivope.DFIV, ivope.DeepGMM])
def test_own_networks_are_copied_trained_and_reloaded(kind, tmp_path):
    sample = low_dimensional(1500, 7, "abs")
    torch.manual_seed(0)
    treatment, instrument = (torch.nn.Sequential(torch.nn.Linear(size, 8), torch.nn.Tanh()) for size in (1, 2))
    before = treatment[0].weight.clone()
    method = kind(steps=300, width=16, treatment_network=treatment, instrument_network=instrument)
    fit = ivope.regress(**sample.train, estimator=method)
    assert sample.error(fit) < 0.03 and torch.equal(treatment[0].weight, before)
    fit.save(tmp_path / "fit")
    with pytest.raises(ivope.InputError, match="network="):
        ivope.Regression.load(tmp_path / "fit")
    assert sample.error(ivope.Regression.load(tmp_path / "fit", treatment)) == sample.error(fit)
    with pytest.raises(ivope.InputError, match="your network failed"):
        ivope.regress(**sample.train, estimator=kind(treatment_network=instrument))


def test_weak_instruments_are_flagged_and_nonlinear_ones_are_not():
    rng = np.random.default_rng(0)
    z, noise = rng.normal(size=(2, 800))
    with pytest.warns(ivope.RegressionWarning):
        assert "weak instruments" in ivope.regress(x=noise + 0.01 * z, z=z, y=noise, estimator="kiv").summary()
    with pytest.warns(ivope.RegressionWarning, match="a slope but no curve"):
        ivope.regress(x=noise + (z > 0), z=z > 0, y=noise, estimator="kiv")
    assert ivope.regress(x=noise + z**2, z=z, y=noise, estimator="kiv").status == "ok"


def test_one_seed_gives_one_fit_and_globals_are_left_alone():
    sample, state, threads = low_dimensional(300, 0, "sin"), torch.get_rng_state(), torch.get_num_threads()
    errors = [sample.error(ivope.regress(**sample.train, estimator=ivope.DFIV(steps=40), seed=s)) for s in (1, 1, 2)]
    assert errors[0] == errors[1] != errors[2]
    assert torch.equal(state, torch.get_rng_state()) and threads == torch.get_num_threads()


def test_the_plot_shows_both_curves(tmp_path):
    train = low_dimensional(1000, 0, "linear").train
    fit = ivope.regress(**train, estimator="2sls")
    causal, plain = (np.polyfit(*line.get_data(), 1)[0] for line in fit.plot(tmp_path / "a.png").axes[0].lines)
    assert [causal, plain] == pytest.approx([fit.coef[0], np.polyfit(train["x"], train["y"], 1)[0]])
    fit.save(tmp_path / "fit")
    assert len(ivope.Regression.load(tmp_path / "fit").plot(x=train["x"], y=train["y"]).axes[0].lines) == 2


def test_scikit_learn_can_clone():
    assert clone(ivope.DFIV(steps=7)) == ivope.DFIV(steps=7)
    train, model = low_dimensional(500, 0, "linear").train, ivope.IVRegressor(ivope.LBFGS(), seed=3)
    copy = clone(model.fit(train["x"], train["y"], z=train["z"])).set_params(estimator__ridge=10.0)
    assert not hasattr(copy, "fit_") and copy.seed == 3
    assert abs(copy.fit(train["x"], train["y"], train["z"]).fit_.coef[0]) < 0.2 * model.fit_.coef[0]


@pytest.mark.parametrize("levels", [2, 1000])
@pytest.mark.parametrize("name", BRIEF)
def test_a_binary_treatment(name, levels):
    rng = np.random.default_rng(0)
    z, hidden = rng.integers(levels, size=2500) / (levels - 1), rng.normal(size=2500)
    x = 2.5 * z + hidden > 1.25
    fit = ivope.regress(x=x, z=z, y=2 * x + 2 * hidden, estimator=BRIEF[name])
    assert fit.effect([0], [1])[0] == pytest.approx(2, abs=0.5)  # plain regression gives over 3.4
