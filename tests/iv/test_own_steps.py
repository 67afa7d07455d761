"""Each trained method finds an answer that it misses without its own steps, and borrows no other method's."""

import gc
import weakref

import numpy as np
import pytest

import ivope
from ivope.bench.designs.causal import demand
from tests.problems import Chain, Regulator


@pytest.fixture(autouse=True)
def no_warm_start(monkeypatch):
    for setup in ("fixed_point.FixedPoint", "held_out.HeldOut"):
        monkeypatch.setattr(f"ivope.iv.setups.{setup}.warm_start", None)


@pytest.mark.parametrize(
    ("kind", "steps"),
    [(ivope.DFIV, 150), (ivope.DeepGMM, 250), (ivope.AGMM, 250), (ivope.DeepIV, 250), (ivope.ControlFunction, 400)],
)
def test_on_demand(kind, steps, monkeypatch):
    monkeypatch.setattr("ivope.regression.nonlinear.problem.DENSITY_STEPS", 300)
    sample = demand(1200, 7)
    trained, untrained = (sample.error(ivope.regress(**sample.train, estimator=kind(steps=n))) for n in (steps, 1))
    assert trained < 2500 < untrained  # KIV's authors report 4,947 with 1,000 rows


@pytest.mark.parametrize("kind", [ivope.DFIV, ivope.DeepGMM, ivope.AGMM, ivope.DeepIV, ivope.LSTD, ivope.FQE])
def test_on_a_bellman_problem(kind):
    """Beside columns of noise, a few random features cannot hold the regulator's quadratic Q. Learned ones can."""
    task, gain = Regulator(), 0.6
    log, noise = task.log(4000), np.random.default_rng(1).normal(size=(2, 4000, 4))
    obs, next_obs = np.c_[log.obs, noise[0]], np.c_[log.next_obs, noise[1]]
    data = ivope.Transitions(obs, log.action, log.reward, next_obs, log.terminated, log.truncated)
    problem = ivope.to_iv(data, lambda obs: -gain * obs[:, :1], task.gamma)
    points = problem.z[np.abs(problem.z[:, [0, -1]]).max(1) < 1.2]
    state, action = points[:, 0], points[:, -1]
    curve = (1 + 0.1 * gain**2) / (1 - task.gamma * (0.8 - 0.5 * gain) ** 2)
    following = task.value(gain) + curve * (1.01 - task.noise**2 - (0.8 * state + 0.5 * action) ** 2)
    q = -(state**2) - 0.1 * action**2 + task.gamma * following
    fits = (kind(steps=steps, width=8).fit(problem) for steps in (400 if kind in (ivope.LSTD, ivope.FQE) else 150, 1))
    trained, untrained = (np.std(fit(points)[:, 0] - q) / q.std() for fit in fits)
    assert trained < 0.45 and trained < untrained / 2


@pytest.mark.parametrize("kind", [ivope.DFIV, ivope.DeepGMM, ivope.DeepIV, ivope.LSTD])
def test_a_finite_log_is_not_handed_to_the_counts(kind):
    chain = Chain()
    problem = ivope.to_iv(chain.log(4000), chain.policy(0.9), chain.gamma)
    states = np.arange(5.0)[:, None]
    exact = ivope.TwoSLS().fit(problem)(states)
    assert np.abs(kind(steps=30, width=16).fit(problem)(states) - exact).max() < 0.1
    assert np.abs(kind(steps=1, width=1).fit(problem)(states) - exact).max() > 0.2


def test_a_ridge_shrinks_kiv_on_a_finite_log():
    problem = ivope.to_iv(Chain().log(4000), Chain.policy(0.9), 0.9)
    spreads = [np.ptp(ivope.KIV(ridge2=ridge).fit(problem)(np.arange(5.0)[:, None])) for ridge in (None, 1e-4, 1e3)]
    assert spreads[1] == pytest.approx(spreads[0], rel=1e-3) and spreads[2] < 0.5 * spreads[0]


@pytest.mark.parametrize(("blur", "horizon"), [(0, 30), (0.1, 5)])
def test_a_horizon_gives_dynamic_programmings_answer(blur, horizon):
    chain, values, counts = Chain(blur), np.zeros(5), np.zeros((5, 2, 5))
    data = chain.log(3000)
    np.add.at(counts, (data.obs[:, 0].round().astype(int), data.action, data.next_obs[:, 0].round().astype(int)), 1)
    for _ in range(horizon):
        values = chain.rewards + counts / counts.sum(2, keepdims=True) @ values @ [0.1, 0.9]
    problem = ivope.to_iv(data, chain.policy(0.9), horizon=horizon)
    networks = [kind(steps=60, width=32) for kind in (ivope.DFIV, ivope.DeepGMM, ivope.LSTD, ivope.FQE)]
    fits = [method.fit(problem) for method in (ivope.TwoSLS(), ivope.KIV(centres=60), ivope.Pairwise(), *networks)]
    found = [fit.apply((problem.target,)).mean() for fit in fits]
    assert found == pytest.approx([values[0]] * len(fits), rel=0.03)


def test_a_problem_is_freed_without_the_cycle_collector():
    gc.disable()
    try:
        problem = ivope.to_iv(Chain(0.1).log(400), Chain.policy(0.9), 0.9)
        fit, gone = ivope.DFIV(steps=2).fit(problem), weakref.ref(problem)
        del problem
        assert gone() is None and np.isfinite(fit(np.zeros((1, 1)))).all()
    finally:
        gc.enable()
