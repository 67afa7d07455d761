"""auto on logs in which each row is an episode, against values in closed form."""

import numpy as np
import pytest
import scipy.special
from sklearn.ensemble import ExtraTreesRegressor
from sklearn.linear_model import LogisticRegression

import ivope
from ivope.ope.data.policies import draw_actions
from ivope.ope.importance import glm
from ivope.ope.supervised.folds import Folds

N = 3000
GAIN = 1 / np.sqrt(2 * np.pi)  # the mean of max(x, 0)


@pytest.fixture
def rng():
    return np.random.default_rng(0)


def log(x, action, reward, **more):
    return ivope.Transitions(x, action, reward, x, np.ones(len(x), bool), **more)


def auto(data, policy):
    return ivope.evaluate(data, policy).estimates[0]


def positive(obs):
    return (obs[:, 0] > 0).astype(int)


def holds(found, truth, width):
    return found.status == "ok" and found.low <= truth <= found.high < found.low + width


def test_the_linear_model_nears_maximum_likelihood_on_many_rows(rng):
    x, action = np.c_[np.ones(20_000), rng.normal(size=(20_000, 2))], rng.integers(2, size=20_000)
    y = 1.0 * (rng.random(20_000) < scipy.special.expit((x * np.array([[1, -1, 0.5], [-1, 1, 2]])[action]).sum(1)))
    folds = Folds.of(np.arange(20_000), 2, 20_000, 0)
    theta = glm.cross_fitted(x, np.array([0, 1, 1]), action, 2, y, np.ones(20_000), folds, True)
    rows = (folds.fold == 1) & (action == 1)
    plain = LogisticRegression(C=1e6, fit_intercept=False).fit(x[rows], y[rows])
    assert theta[0, 1] == pytest.approx(plain.coef_[0], abs=0.015)


def test_q_outcomes_and_segments(rng):
    x, action = rng.normal(size=(N, 3)), rng.integers(2, size=N)
    reward = action * x[:, 0] + 0.3 * rng.normal(size=N)
    result = ivope.evaluate(log(x, action, reward, outcomes={"cost": 2.0 * action}, segment=positive(x)), positive)
    assert holds(result.estimates[0], GAIN, 0.1) and "estimated" in result.estimates[0].why
    assert holds(result.outcomes[0], 1.0, 0.15)
    assert [each.value for each in result.segments] == pytest.approx([0, 2 * GAIN], abs=0.05)
    assert result.q()(np.array([[1.0, 0, 0]])) == pytest.approx(np.array([[0, 1]]), abs=0.06)


def test_logged_propensities_undo_a_feature_that_the_log_lacks(rng):
    x, unseen = rng.normal(size=(N, 2)), rng.random(N) < 0.5
    chance = np.where(unseen, 0.85, 0.15)
    action = (rng.random(N) < chance).astype(int)
    data = log(x, action, 2.0 * unseen + 0.3 * rng.normal(size=N), propensity=np.where(action, chance, 1 - chance))
    found = auto(data, lambda obs: np.ones(len(obs), int))
    assert holds(found, 1.0, 0.4) and found.diagnostics["reward_model"] > 1.6


def test_a_tiny_propensity_ruins_ips_and_not_auto(rng):
    x, action, chance = rng.normal(size=(N, 2)), rng.integers(2, size=N), np.r_[1e-6, np.full(N - 1, 0.5)]
    action[0] = positive(x)[0]
    data = log(x, action, action * x[:, 0] + rng.normal(size=N), propensity=chance)
    found, ips = ivope.evaluate(data, positive, estimator=["auto", "ips"]).estimates
    assert holds(found, GAIN, 0.2) and "mean importance weight is" in ips.flags[0]


def test_propensities_of_the_wrong_size_are_flagged(rng):
    x, action = rng.normal(size=(N, 2)), rng.integers(2, size=N)
    assert "far from 1" in auto(log(x, action, x[:, 1], propensity=np.full(N, 0.25)), positive).flags[0]


@pytest.mark.parametrize("logged", [False, True])
def test_a_deterministic_logger_cannot_judge_another_policy(rng, logged):
    x = rng.normal(size=(N, 2))
    data = log(x, positive(x), x[:, 0] + 0.1 * rng.normal(size=N), propensity=np.ones(N) if logged else None)
    same, other = ivope.evaluate(data, {"same": positive, "other": lambda obs: positive(obs - 0.3)}).estimates
    assert holds(same, 0.0, 0.15) and "does not hold in such states" in other.flags[0]


def test_a_small_region_in_which_an_action_is_never_taken_is_found(rng):
    x = rng.normal(size=(N, 3))
    chances = np.where(x[:, :1] > 1.3, [0, 1 / 3, 1 / 3, 1 / 3], 1 / 4)
    action = draw_actions(chances, rng)
    found = auto(log(x, action, x[:, 1], propensity=chances[np.arange(N), action]), lambda obs: 0 * positive(obs))
    assert "does not hold in such states" in found.flags[0]


def test_columns_that_matter_only_under_some_actions_are_kept(rng):
    x, action, slopes = rng.normal(size=(N, 90)), rng.integers(60, size=N), np.linspace(-2, 2, 60)
    data = log(x, action, slopes[action] * x[:, 40] + 0.1 * rng.normal(size=N), propensity=np.full(N, 1 / 60))
    found = auto(data, lambda obs: 59 * positive(obs[:, 40:]))
    assert found.diagnostics["reward_model"] == pytest.approx(4 * GAIN, abs=0.1)


def test_a_smooth_policy_that_knows_more_than_the_log_keeps_its_gain(rng):
    def gain(obs):
        return np.sin(3 * obs[:, 0] * obs[:, 1] + 2 * obs[:, 2]) / 2

    x, action = rng.normal(size=(N, 6)), rng.integers(2, size=N)
    data = log(x, action, (2 * action - 1) * gain(x) + rng.normal(size=N), propensity=np.full(N, 0.5))
    found = auto(data, lambda obs: (gain(obs) > 0).astype(int))
    assert found.diagnostics["reward_model"] < 0.2 and found.value == pytest.approx(1 / np.pi, abs=0.06)


def test_an_action_that_was_never_logged_is_named(rng):
    x = rng.normal(size=(N, 2))
    found = auto(log(x, rng.integers(2, size=N), x[:, 1], n_actions=3), lambda obs: 2 * positive(obs - 2))
    assert "action 2, which the log never holds" in found.flags[0]


def test_sparse_revenue_is_not_shrunk_to_the_logs_mean(rng):
    slopes, x, action = rng.normal(0, 0.35, (8, 20)), rng.normal(size=(10_000, 8)), rng.integers(20, size=10_000)
    chance = scipy.special.expit(x @ slopes - 4)
    reward = 30 * (rng.random(10_000) < chance[np.arange(10_000), action]) * rng.lognormal(-0.72, 1.2, 10_000)
    found = auto(log(x, action, reward), lambda obs: (obs @ slopes).argmax(1))
    assert holds(found, 30 * chance.max(1).mean(), 8) and found.value > 2 * reward.mean()


def test_a_price_just_under_a_cliff(rng):
    x, price = rng.normal(size=(N, 2)).clip(-2, 2), 2 * rng.random((N, 1))
    data = log(x, price, (price * (price <= 1 + 0.3 * x[:, :1]))[:, 0])
    found = auto(data, lambda obs: 0.97 + 0.3 * obs[:, :1])
    assert holds(found, 0.97, 0.35) and found.value == pytest.approx(0.97, abs=0.04)


def test_a_continuous_action_that_the_logger_never_nears_is_flagged(rng):
    x = rng.normal(size=(N, 1))
    data = log(x, np.tanh(x), np.tanh(x[:, 0]) + 0.1 * rng.normal(size=N))
    same, other = ivope.evaluate(data, {"same": np.tanh, "other": lambda obs: np.tanh(obs) + 0.1}).estimates
    assert holds(same, 0.0, 0.1) and "leaves the log's support" in other.flags[0]


@pytest.mark.parametrize("learner", ["cells", "lines", "forest"])
def test_a_policy_fitted_on_the_log_gets_no_credit_for_noise(rng, learner):
    x = rng.integers(50, size=(N, 1)) if learner == "cells" else rng.normal(size=(N, 12))
    action, reward = draw_actions(np.full((N, 8), 1 / 8), rng), rng.normal(size=N)
    coded = (lambda obs: np.eye(50)[obs[:, 0]]) if learner == "cells" else (lambda obs: obs)
    parts = [(coded(x[action == a]), reward[action == a]) for a in range(8)]
    if learner == "forest":
        models = [ExtraTreesRegressor(5, min_samples_leaf=3, random_state=0).fit(*part).predict for part in parts]
    else:
        models = [np.linalg.lstsq(*part)[0].__rmatmul__ for part in parts]
    data = log(x, action, reward, propensity=np.full(N, 1 / 8))
    result = ivope.select(data, {"fitted": lambda obs: np.argmax([model(coded(obs)) for model in models], axis=0)})
    found = result.estimates[0]
    assert found.diagnostics["doubly_robust"] > 0.15 and "fitted on this log" in found.why
    assert found.low <= 0 <= found.high and abs(found.value) < 0.08 and not result.beats_log
