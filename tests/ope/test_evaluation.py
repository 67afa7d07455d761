# ruff: noqa: NPY002
import dataclasses
import json
import random

import numpy as np
import pytest
import torch

import ivope
from ivope.iv.fit import Fit
from tests.problems import EVERY, Chain, Regulator, always, only, quick

CHAIN = Chain()


@dataclasses.dataclass(frozen=True, kw_only=True)
class Rigged(ivope.KIV):
    """Answers `times` the rewards' bound, or raises if that is 13."""

    times: float = 1.0

    def fit_all(self, problems, **settings):
        if self.times == 13:
            raise MemoryError("no room")
        value = np.nan if self.times == 7 else self.times * problems[0].bounds[1]
        return [Fit(lambda points: np.full((len(points), 2), value)) for _ in problems]


@pytest.mark.parametrize("times", [13, 7])
def test_a_failure_keeps_the_other_results(times):
    result = ivope.evaluate(
        Chain(0.1).log(1000), {"a": always(0), "b": always(1)}, gamma=0.9, estimator=[Rigged(times=times), "2sls"]
    )
    assert [(row.status, row.value is None) for row in result.estimates] == [("failed", True), ("ok", False)] * 2
    assert result.estimates[0].flags and result.winner is None
    assert "NaN" not in result.to_json()


@pytest.mark.parametrize(("times", "flagged"), [(1.005, False), (1.05, True)])
def test_an_overshoot_is_clipped_and_a_large_one_flagged(times, flagged):
    obs = np.random.default_rng(0).normal(size=(401, 1))
    data = ivope.Transitions(
        obs[:-1], np.arange(400) % 2, np.ones(400), obs[1:], np.zeros(400), np.arange(400) % 10 == 9
    )
    row = only(data, always(1), gamma=0.9, estimator=Rigged(times=times))
    assert (row.value, row.raw_value) == (pytest.approx(10), pytest.approx(10 * times))
    assert any("Out of bounds" in flag for flag in row.flags) == flagged == (row.status != "ok")


def test_an_estimator_that_the_rows_contradict_is_flagged_and_its_interval_still_holds():
    result = ivope.evaluate(Chain(0.1).log(2000), always(1), gamma=0.9, estimator=["2sls", "kiv", Rigged(times=0.9)])
    assert [(row.estimator, row.status) for row in result.estimates] == [
        ("2sls", "ok"),
        ("kiv", "ok"),
        ("kiv#2", "unreliable"),
    ]
    assert "held-out check" in result.estimates[2].flags[0]
    assert all(row.low <= CHAIN.values(1.0)[0] <= row.high for row in result.estimates)


@pytest.mark.parametrize("name", EVERY)
def test_one_seed_gives_one_result_and_globals_are_left_alone(name):
    data = Chain(0.1).log(400)
    before = data.obs.copy()

    def policy(obs):
        obs += 1
        return np.random.rand(len(obs)) + torch.rand(len(obs), device="cpu").numpy() > random.random()

    def state():
        return (
            random.getstate(),
            np.random.get_state()[1].tolist(),
            torch.get_rng_state().tolist(),
            torch.get_num_threads(),
        )

    method = quick(name)
    method = method if isinstance(method, str) else dataclasses.replace(method, steps=100)
    start = state()
    first = only(data, policy, gamma=0.5, estimator=method, seed=3)
    assert state() == start and (data.obs == before).all()
    np.random.rand()
    # Under this default, a tensor made without naming the device cannot be used. On a GPU it would be on the wrong one.
    with torch.device("meta"), torch.no_grad():
        second = only(data, policy, gamma=0.5, estimator=method, seed=3, device="cpu")
    assert first.value is not None
    assert dataclasses.replace(first, seconds=0) == dataclasses.replace(second, seconds=0)


def test_companions_barely_change_an_estimate():
    data, method = Chain(0.1).log(4000), quick("fqe")
    alone = only(data, always(1), gamma=0.9, estimator=method).value
    together = ivope.evaluate(data, [always(0), always(1)], gamma=0.9, estimator=method).estimates[1].value
    assert together == pytest.approx(alone, rel=0.02)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"estimator": "magic"}, "unknown estimator 'magic'; choose from auto, dfiv"),
        ({"estimator": []}, "no estimator"),
        ({"gamma": 1}, "gamma is 1"),
        ({"gamma": float("nan")}, "gamma is nan"),
        ({"seed": -1}, "seed is -1"),
        ({"device": "tpu"}, "unknown device 'tpu'; choose from auto, cpu, cuda"),
        ({"device": "cuda:99"}, "not available"),
    ],
)
def test_bad_settings(settings, message):
    with pytest.raises(ivope.InputError, match=message):
        ivope.evaluate(CHAIN.log(100), always(0), **settings)


def test_bad_estimator_settings():
    with pytest.raises(ivope.InputError, match="DFIV's steps is 0"):
        ivope.DFIV(steps=0)


@pytest.mark.parametrize(
    ("policy", "message"),
    [
        (lambda obs: np.tile([2.0, -1.0], (len(obs), 1)), "logits"),
        (lambda obs: np.full((len(obs), 2), 0.6), "do not sum to 1"),
        (lambda obs: obs[:, 3] > 0, r"shape \(1,\)"),
        (lambda obs: np.full(len(obs), np.nan), "NaN"),
    ],
)
def test_bad_policy_output(policy, message):
    with pytest.raises(ivope.InputError, match=message):
        ivope.evaluate(CHAIN.log(100), policy)


def test_too_many_actions_are_refused():
    with pytest.raises(ivope.InputError, match="limit is 2,000"):
        ivope.evaluate(CHAIN.log(100), always(10**4))


def test_q_is_the_action_value():
    result = ivope.evaluate(CHAIN.log(40_000), {"p": CHAIN.policy(0.9)}, gamma=0.9, estimator="fqe")
    states = np.arange(5.0)[:, None]
    q = result.q("p", "fqe")
    np.testing.assert_allclose(q(states) @ [0.1, 0.9], CHAIN.values(0.9), rtol=0.03)
    np.testing.assert_array_equal(q(states, [1] * 5), q(states)[:, 1])
    with pytest.raises(ivope.InputError, match="no Q-function"):
        result.q("p", "kiv")
    with pytest.raises(ivope.InputError, match=r"batch of float64 \[1\]"):
        q(np.zeros((3, 2)))


def test_q_takes_continuous_actions():
    task = Regulator()
    q = ivope.evaluate(task.log(5000), lambda obs: -0.6 * obs, gamma=task.gamma, estimator="kiv").q()
    assert q([[1.0]], [-0.6])[0] == pytest.approx(task.value(0.6), rel=0.08)


def test_to_iv_shows_the_regression_and_any_solver_takes_it():
    data = CHAIN.log(2000)
    problem = ivope.to_iv(data, CHAIN.policy(0.9), 0.9)
    np.testing.assert_array_equal(problem.z, np.column_stack([data.obs, data.action]))
    np.testing.assert_allclose(
        problem.x, np.column_stack([data.next_obs, CHAIN.policy(0.9)(data.obs), data.obs, data.action])
    )
    np.testing.assert_array_equal(problem.y, data.reward)
    value = ivope.KIV().fit(problem).apply((problem.target,)).mean()
    assert value == pytest.approx(only(data, CHAIN.policy(0.9), gamma=0.9).value)


def test_a_saved_result_reloads_identically(tmp_path):
    policies = {"<b>x</b>": always(0), "[red]x": always(1), "=1+1": CHAIN.policy(0.5), "\x1b[2Jx": CHAIN.policy(0.2)}
    result = ivope.select(CHAIN.log(1000), policies, gamma=0.9, estimator=["auto", "fqe"])
    result.save(tmp_path / "r.json")
    loaded = ivope.Result.load(tmp_path / "r.json")
    assert loaded == result and loaded.to_dict() == result.to_dict() and str(loaded) == str(result)
    document = json.loads((tmp_path / "r.json").read_text(), parse_constant=pytest.fail)
    assert (document["format"], document["winner"]) == (1, "[red]x")
    assert list(result.to_frame().policy[::2]) == list(policies)
    assert all(name in str(result) for name in list(policies)[:3]) and "\x1b" not in str(result)
    assert "discounted at gamma 0.9, no time limit" in str(result)


@pytest.mark.parametrize(
    "text", ["", "[]", '{"format": 2}', '{"format": 1, "gamma": 0.9, "estimates": [{}]}', '{"format": 1, "gam']
)
def test_a_wrong_result_file_is_named(tmp_path, text):
    (tmp_path / "r.json").write_text(text)
    with pytest.raises(ivope.InputError, match=r"r\.json"):
        ivope.Result.load(tmp_path / "r.json")


def test_the_first_format_opens(tmp_path):
    row = {
        "policy": "new",
        "estimator": "auto",
        "value": 93.1,
        "low": 92.2,
        "high": 94.0,
        "truth": None,
        "seconds": 7.4,
    }
    (tmp_path / "r.json").write_text(
        json.dumps({"format": 1, "gamma": 0.99, "estimates": [row | {"status": "ok", "flags": []}]})
    )
    assert "92.20 to 94.00" in str(ivope.Result.load(tmp_path / "r.json"))


@pytest.mark.parametrize("rows", [1, 3])
def test_a_log_of_a_few_rows_is_unreliable_and_not_a_crash(rows):
    obs = np.random.default_rng(0).normal(size=(rows + 1, 2))
    data = ivope.Transitions(obs[:-1], np.arange(rows) % 2, np.ones(rows), obs[1:], np.arange(rows) == 2)
    result = ivope.evaluate(data, always(0), gamma=0.5, estimator=["auto", "kiv", "pairwise", "2sls"])
    assert {row.status for row in result.estimates} == {"unreliable"}


def test_state_ids_are_never_read_as_amounts():
    ids = np.random.default_rng(0).integers(500, size=601)
    data = ivope.Transitions(ids[:-1], np.arange(600) % 2, ids[:-1] % 2, ids[1:], np.arange(600) % 10 == 9)
    row = only(data, always(0))
    assert (row.chosen, row.status) == ("tabular", "unreliable")


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")
@pytest.mark.parametrize("name", EVERY)
@pytest.mark.parametrize("blur", [0, 0.1])
def test_cuda_reaches_dynamic_programming(name, blur):
    row = only(Chain(blur).log(20_000), CHAIN.policy(0.9), gamma=0.9, estimator=quick(name), device="cuda")
    assert row.value == pytest.approx(CHAIN.values(0.9)[0], rel=0.06)
