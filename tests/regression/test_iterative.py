"""The iterative solvers, against dense solves of the loss that they minimise."""

import warnings
from dataclasses import astuple

import numpy as np
import pytest
import scipy.sparse
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import ivope
from ivope import executors
from ivope.bench.designs.sparse import SparseDesign
from ivope.iv.sparse.csr import DeviceSparse, Sparse
from ivope.iv.sparse.pair_loss import PairLoss, Shards
from ivope.iv.sparse.pair_sampler import SAMPLERS
from ivope.regression.data.inputs import Clusters, Inputs, Layout
from ivope.regression.linear.totals import Totals

SOLVERS = ["pairwise", "rowwise", "lbfgs"]
CPU = torch.device("cpu")


def minimiser(data, ridge):
    weight = data.get("weight", np.ones(len(data["y"])))
    x, z = (data[name].toarray() - np.average(data[name].toarray(), 0, weight) for name in "xz")
    x_spread, z_spread = (np.sqrt(np.average(side**2, 0, weight)) for side in (x, z))
    moments = (z / z_spread).T * weight / weight.sum()
    design = moments @ (x / x_spread)
    # The pairs i = j, in the share of the instruments that are spare.
    own = (x / x_spread).T * np.square(moments).sum(0) * max(z.shape[1] - x.shape[1] - 1, 0) / z.shape[1]
    curvature = design.T @ design - own @ (x / x_spread) + ridge * np.eye(x.shape[1])
    return (
        np.linalg.solve(curvature, (design.T @ moments - own) @ (data["y"] - np.average(data["y"], 0, weight)))
        / x_spread
    )


def distance(found, wanted):
    return np.linalg.norm(found - wanted) / np.linalg.norm(wanted)


@pytest.mark.parametrize("on_device", [False, True])
@settings(max_examples=10, deadline=None, derandomize=True, database=None)
@given(seed=st.integers(0, 1000), density=st.sampled_from([0.05, 0.9]))
def test_products_match_scipy(on_device, seed, density):
    rng = np.random.default_rng(seed)
    whole = scipy.sparse.random_array((60, 12), density=density, format="csr", rng=rng)
    rows, vector, values = rng.integers(40, size=30), rng.normal(size=13), rng.normal(size=30)
    matrix = DeviceSparse.of(Sparse.of(whole), CPU) if on_device else Sparse.of(whole)
    matrix, dense = matrix.cut(10, 50).take(torch.from_numpy(rows)), np.c_[whole.toarray()[10 + rows], np.ones(30)]
    np.testing.assert_allclose(matrix.times(torch.from_numpy(vector)), dense @ vector)
    np.testing.assert_allclose(matrix.times(torch.from_numpy(vector), squared=True), dense**2 @ vector)
    np.testing.assert_allclose(matrix.transposed_times(torch.from_numpy(values)), values @ dense)
    for other in () if on_device else (matrix, matrix.cut(0, 30)):
        found = matrix.products(other, torch.from_numpy(values))
        np.testing.assert_allclose(found, (dense.T * values @ dense)[:-1, :-1], atol=1e-12)


def test_threads_share_the_rows(monkeypatch):
    data = SparseDesign("valid", 3000, 40, 40).whole(0)
    alone = [ivope.regress(**data, estimator=name).coef for name in ("2sls", "lbfgs")]
    monkeypatch.setattr("ivope.iv.sparse.csr.THREAD_ENTRIES", 10)
    with executors.alone(threads=3):
        shared = [ivope.regress(**data, estimator=name).coef for name in ("2sls", "lbfgs")]
    np.testing.assert_allclose(shared, alone, atol=1e-4)


@pytest.mark.parametrize("sampler", SAMPLERS)
def test_sampled_pairs_give_an_unbiased_gradient(sampler):
    rng = np.random.default_rng(0)
    x, residual = rng.normal(size=(30, 4)), rng.normal(size=30)
    weighted_z = rng.random((30, 1)) * rng.normal(size=(30, 6)) * (rng.random((30, 6)) < [0.1, 0.2, 0.3, 0.9, 0, 0.5])
    draws = SAMPLERS[sampler](scipy.sparse.csr_array(weighted_z), CPU).draw(
        400_000, 1, torch.Generator().manual_seed(0)
    )
    (left, right), sizes = draws.rows[..., 0].numpy(), draws.factors[..., 0].prod(0).numpy()
    gradients = (sizes * residual[right])[:, None] * x[left]
    exact, error = x.T @ weighted_z @ weighted_z.T @ residual, gradients.std(0) / 400_000**0.5
    assert (np.abs(gradients.mean(0) - exact) < 4 * error).all() and (error < 0.1 * np.abs(exact).max()).all()


def test_batches_give_an_unbiased_gradient():
    data = SparseDesign("valid", 400, 12, 12, density=0.3).whole(0) | {"weight": np.random.default_rng(0).random(400)}
    layout, generator = Layout.of(lambda: iter([data]), True), torch.Generator().manual_seed(0)
    shards = Shards([Inputs.of(layout, data, Clusters()).rows()])
    totals = Totals.of(layout, shards)
    loss, move = PairLoss(shards, totals.x, totals.z, totals.weight), torch.linspace(-1, 2, 12, dtype=torch.float64)
    exact = loss.gradient(move, loss.moments(move) - loss.moments(0 * move))

    def batch(count):
        return next(loss.samples([count], generator))[0]

    changes = torch.stack([loss.change(move, batch(100), batch(100)) for _ in range(1500)])
    error = changes.std(0) / 1500**0.5
    assert ((changes.mean(0) - exact).abs() < 4 * error).all() and error.max() < 0.03 * exact.abs().max()
    np.testing.assert_allclose(loss.change(move, batch(900), batch(900)), exact)


@pytest.mark.filterwarnings("ignore:not identified", "ignore:the instruments disagree")
@pytest.mark.parametrize("solver", SOLVERS)
@pytest.mark.parametrize("kind", ["valid", "printed", "advertising", "more instruments"])
def test_each_solver_reaches_the_minimiser(solver, kind):
    design = SparseDesign(kind, 20_000, *((330, 40) if kind == "advertising" else (60, 60)))
    data = design.whole(1) | {"weight": np.random.default_rng(0).random(20_000)}
    data["x"] = data["x"][:, :20] if kind == "more instruments" else data["x"]
    fit = ivope.regress(**data, estimator=solver)
    assert fit.converged and (np.diff(fit.curve) <= 1e-12).all()
    assert (fit.diagnostics["ridge"] > 0) == (kind == "advertising") == ("ridge" in "".join(fit.flags))
    assert distance(fit.coef, minimiser(data, fit.diagnostics["ridge"])) < 0.005


@pytest.mark.filterwarnings("ignore:did not converge")
def test_the_papers_sampler_beats_uniform_pairs():
    data = SparseDesign("valid", 30_000, 200, 200, density=0.1).whole(0)
    exact = minimiser(data, 0)
    fits = [ivope.regress(**data, estimator=ivope.Pairwise(sampler=name, epochs=3)) for name in SAMPLERS]
    paper, uniform = (distance(fit.coef, exact) for fit in fits)
    assert paper < 0.5 and uniform > 2 * paper


@pytest.mark.parametrize("kind", [ivope.Pairwise, ivope.Rowwise, ivope.LBFGS])
def test_stopping_short_is_reported(kind):
    with pytest.warns(ivope.RegressionWarning, match="did not converge in 1 epochs"):
        assert not ivope.regress(**SparseDesign("valid", 20_000, 60, 60).whole(0), estimator=kind(epochs=1)).converged


def test_a_weak_treatment_among_strong_covariates_is_not_left_behind():
    rng = np.random.default_rng(0)
    covariates = rng.normal(size=(50_000, 30)) + 2 * rng.normal(size=(50_000, 1))
    z, hidden = rng.normal(size=(50_000, 2)), rng.normal(size=50_000)
    x = 0.03 * z.sum(1) + hidden
    data = {"x": x, "z": z, "y": 2 * x + 100 * covariates.sum(1) + hidden, "covariates": covariates}
    exact = ivope.regress(**data, estimator="2sls")
    for solver in SOLVERS:
        assert abs(ivope.regress(**data, estimator=solver).coef[0] - exact.coef[0]) < 0.2 * exact.std_errors[0]


@pytest.mark.parametrize("clustered", [False, True])
def test_the_bootstrap_agrees_with_the_sandwich(clustered):
    rng = np.random.default_rng(0)
    z, hidden = (np.repeat(rng.normal(size=300), 5) for _ in range(2))
    data = {"x": z + hidden, "z": z, "y": z + 3 * hidden, "cluster": np.arange(1500) // 5 if clustered else None}
    exact, fit = ivope.regress(**data, estimator="2sls"), ivope.regress(**data, estimator="lbfgs", bootstrap=200)
    np.testing.assert_allclose(fit.to_frame().std_error, exact.to_frame().std_error, rtol=0.2)


def test_auto_leaves_the_exact_solve_when_columns_are_many():
    design = SparseDesign("uncorrelated", 300_000, 4000, 4000, density=0.3)
    fit = ivope.regress(**design.whole(0))
    assert (fit.chosen, fit.status) == ("lbfgs", "ok") and distance(fit.coef, design.truth(0)) < 0.3


def judged(count, cases, strength, seed=0):
    """The effect is 1, and plain regression gives about 1.8."""
    rng, judge = np.random.default_rng(seed), np.arange(count * cases) // cases
    hidden, noise = rng.normal(size=(2, len(judge)))
    x = strength * rng.normal(size=count)[judge] + hidden
    z = scipy.sparse.csr_array((np.ones(len(x)), (np.arange(len(x)), judge)))
    return {"x": x, "z": z, "y": 5 + x + 0.8 * hidden + 0.6 * noise}


@pytest.mark.filterwarnings("ignore:weak instruments")
@pytest.mark.parametrize("kind", [ivope.Pairwise, ivope.Rowwise, ivope.LBFGS])
def test_rare_instruments_do_not_bias_the_jackknife_loss(kind):
    data = judged(10_000, 4, 0.5)
    data |= {
        "covariates": (w := np.random.default_rng(1).normal(size=40_000)),
        "x": data["x"] + w,
        "y": data["y"] + 3 * w,
    }
    fit, plain = (ivope.regress(**data, estimator=kind(jackknife_share=share)) for share in (None, 0))
    effect = fit.average_effect
    assert fit.status == "ok" and effect.low < 1 < effect.high < effect.low + 0.15 and plain.coef[0] > 1.3


def test_an_iterative_interval_is_the_exact_one_with_one_instrument():
    rng = np.random.default_rng(0)
    (z, hidden), w = rng.normal(size=(2, 2000)), rng.normal(size=(2000, 3))
    data = {
        "x": z + hidden + w[:, 0],
        "z": z + w[:, 1],
        "y": hidden * z,
        "covariates": w,
        "cluster": np.arange(2000) // 50,
    }
    found, wanted = (ivope.regress(**data, estimator=name).average_effect for name in ("lbfgs", "2sls"))
    assert astuple(found) == pytest.approx(astuple(wanted), rel=1e-3)


def test_a_jackknife_loss_with_no_minimum_is_given_up():
    data = judged(9000, 2, 0.0)
    data["x"] = data["x"][::2].repeat(2) * np.tile([1, -0.5], 9000)  # a judge's two cases move apart
    with pytest.warns(ivope.RegressionWarning) as caught:
        fit = ivope.regress(**data)
    assert any("no minimum" in str(own.message) for own in caught) and np.isfinite(fit.coef).all()


@pytest.mark.parametrize("spoiled", [False, True])
def test_large_fits_test_their_instruments(spoiled):
    data = SparseDesign("uncorrelated", 100_000, 1500, 1500, density=0.3).whole(0)
    if spoiled:  # one treatment's instrument is moved to other rows
        data["z"] = scipy.sparse.hstack([data["z"][::-1][:, :1], data["z"][:, 1:]], "csr")
    with warnings.catch_warnings(action="ignore"):
        fit = ivope.regress(**data, estimator="lbfgs")
    assert bool(fit.identified) == (fit.status == "ok") == (not spoiled) == (fit.diagnostics["first_stage_f"] > 10)


def test_repeated_entries_are_added_and_the_input_is_left_alone():
    data = SparseDesign("valid", 2000, 20, 20).whole(0)
    z = data["z"]
    split = scipy.sparse.csr_array((np.repeat(z.data / 2, 2), np.repeat(z.indices, 2), 2 * z.indptr), z.shape)
    np.testing.assert_allclose(ivope.regress(**data | {"z": split}).std_errors, ivope.regress(**data).std_errors)
    assert split.nnz == 2 * z.nnz


@pytest.mark.parametrize("own", [None, "dense", "sparse"])
def test_a_network_under_the_pairwise_loss_learns_what_no_line_can(own):
    rng = np.random.default_rng(0)
    offered, hidden = rng.integers(4, size=(8000, 2)), rng.normal(size=8000)
    taken = np.where(np.abs(hidden[:, None]) > 1.2, 3 * (hidden[:, None] > 0), offered)
    x = scipy.sparse.csr_array(np.hstack([np.eye(4)[column] for column in taken.T]))
    truth = 2.0 * (taken[:, 0] == taken[:, 1])
    torch.manual_seed(0)
    network = own and torch.nn.Sequential(torch.nn.Linear(8, 32), torch.nn.SiLU(), torch.nn.Linear(32, 1))
    method = ivope.DeepPairwise(network=network, sparse_input=own == "sparse", steps=500, rate=0.02)
    z = scipy.sparse.csr_array(np.eye(16)[offered @ [4, 1]])
    fit = ivope.regress(x=x, z=z, y=truth + hidden, estimator=method)
    assert fit.converged and np.mean((fit.predict(x) - truth) ** 2) < 0.1
