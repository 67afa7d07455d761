"""Every estimator, against dynamic programming and closed forms."""

import numpy as np
import pytest

import ivope
from tests.problems import EVERY, Chain, Regulator, always, bandit, only, quick

every = pytest.mark.parametrize("name", EVERY)


@every
def test_noisy_chain_reaches_dynamic_programming(name):
    chain = Chain()
    row = only(chain.log(40_000), chain.policy(0.9), gamma=chain.gamma, estimator=name)
    assert row.value == pytest.approx(chain.values(0.9)[0], rel=0.03)
    assert row.value == pytest.approx(only(chain.log(40_000), chain.policy(0.9), gamma=chain.gamma).value, rel=1e-4)
    assert row.status == "ok"


def test_least_squares_misses_on_the_chain():
    chain = Chain()
    data, cells = chain.log(40_000), np.eye(2 * chain.states)
    state, following = 2 * data.obs[:, 0].astype(int), 2 * data.next_obs[:, 0].astype(int)
    stencil = cells[state + data.action] - chain.gamma * (0.1 * cells[following] + 0.9 * cells[following + 1])
    q = np.linalg.lstsq(stencil, data.reward)[0]
    assert abs((0.1 * q[0] + 0.9 * q[1]) / chain.values(0.9)[0] - 1) > 0.2


@every
def test_chain_whose_observations_never_repeat(name):
    chain = Chain(blur=0.1)
    row = only(chain.log(20_000), chain.policy(0.9), gamma=chain.gamma, estimator=quick(name))
    assert row.chosen != "tabular"
    assert row.value == pytest.approx(chain.values(0.9)[0], rel=0.06)
    assert row.status == "ok"


@every
def test_continuous_actions(name):
    task = Regulator()
    policies = {"firm": lambda obs: -0.6 * obs, "shaky": lambda obs, rng: rng.normal(-0.3 * obs, 0.4)}
    firm, shaky = ivope.evaluate(task.log(10_000), policies, gamma=task.gamma, estimator=quick(name)).estimates
    assert firm.value == pytest.approx(task.value(0.6), rel=0.08)
    assert shaky.value == pytest.approx(task.value(0.3, 0.4), rel=0.08)
    assert firm.status == shaky.status == "ok"


@every
def test_one_state_that_never_ends(name):
    obs = np.zeros((50, 1))
    data = ivope.Transitions(obs, np.zeros(50), np.ones(50), obs, np.zeros(50), np.arange(50) == 49)
    row = only(data, always(0), estimator=name)
    assert (row.value, row.status) == (pytest.approx(100), "ok")


@every
@pytest.mark.parametrize("smooth", [False, True])
def test_truncation_does_not_end_the_value(name, smooth):
    obs = np.random.default_rng(0).normal(size=(201, 1)) * smooth
    data = ivope.Transitions(obs[:-1], np.zeros(200), np.ones(200), obs[1:], np.zeros(200), np.arange(200) % 5 == 4)
    assert only(data, always(0), gamma=0.9, estimator=quick(name)).value == pytest.approx(10, rel=1e-3)


@every
def test_both_flags_mean_terminated(name):
    step = np.arange(200) % 5
    data = ivope.Transitions(step, np.zeros(200), np.ones(200), step + 1, step == 4, step == 4)
    assert only(data, always(0), gamma=0.9, estimator=name).value == pytest.approx(4.0951, abs=1e-4)


@every
def test_one_step_episodes_under_a_stochastic_policy(name):
    data = bandit(np.arange(100) % 2, np.arange(100) % 2)
    assert only(data, Chain.policy(0.7), estimator=name).value == pytest.approx(0.7, abs=1e-4)


def test_a_policy_that_samples_is_averaged_over_many_draws():
    data = bandit(np.arange(20) % 2, np.arange(20) % 2)
    assert only(data, lambda obs, rng: rng.random(len(obs)) < 0.7).value == pytest.approx(0.7, abs=0.01)


@every
@pytest.mark.parametrize("smooth", [False, True])
def test_skewed_rewards_give_their_mean(name, smooth):
    obs = np.random.default_rng(0).normal(size=(2000, 2)) * smooth
    data = bandit(np.zeros(2000), 10.0 * (np.arange(2000) % 10 == 0), obs)
    assert only(data, always(0), estimator=quick(name)).value == pytest.approx(1.0, abs=0.08 if smooth else 1e-4)


@every
def test_an_unfinished_last_episode_is_used(name):
    # Only its rows show what state 2 earns.
    obs, following = [0, 1, 0, 0, 2, 2], [1, 9, 9, 2, 2, 2]
    data = ivope.Transitions(obs, [0] * 6, [0, 1, 0, 0, 3, 3], following, [0, 1, 1, 0, 0, 0])
    assert only(data, always(0), gamma=0.5, estimator=name).value == pytest.approx(0.5 * (1 + 0 + 6) / 3, abs=1e-4)


@every
@pytest.mark.parametrize("smooth", [False, True])
def test_row_weights_count(name, smooth):
    rng = np.random.default_rng(0)
    reward = np.arange(2000) % 2
    data = bandit(np.zeros(2000), reward, rng.normal(size=(2000, 1)) * smooth, weight=1e6 * (1 + 3 * reward))
    assert only(data, always(0), estimator=quick(name)).value == pytest.approx(0.8, abs=0.02)


@pytest.mark.parametrize("name", ["dfiv", "kiv", "deepgmm", "pairwise", "fqe", "2sls", "auto"])
def test_units_and_redundant_columns_change_nothing(name):
    chain = Chain(blur=0.1)
    data = chain.log(4000)

    def widened(obs):
        return np.column_stack([obs * 1e4 + 5e4, np.full(len(obs), 7.0), obs, obs])

    clean = only(data, chain.policy(0.8), gamma=0.9, estimator=quick(name)).value
    for factor in (1e6, 1e-6):
        changed = ivope.Transitions(
            widened(data.obs),
            data.action,
            data.reward * factor,
            widened(data.next_obs),
            data.terminated,
            data.truncated,
        )
        assert only(changed, chain.policy(0.8), gamma=0.9, estimator=quick(name)).value / factor == pytest.approx(
            clean, rel=0.05
        )


@every
def test_two_hundred_actions(name):
    rng = np.random.default_rng(0)
    obs, action = rng.normal(size=(12_000, 2)), rng.integers(200, size=12_000)
    data = bandit(action, action / 100 + 0.5 * obs[:, 0], obs)
    row = only(data, lambda obs: np.where(obs[:, 1] > 0, 150, 190), estimator=quick(name))
    assert row.value == pytest.approx(1.7, abs=0.1)


@pytest.mark.parametrize("name", ["fqe", "auto"])
def test_dict_observations_with_an_image(name):
    chain, rng = Chain(), np.random.default_rng(0)
    data = chain.log(6000)

    def seen(obs):
        image = rng.integers(20, size=(len(obs), 9, 9), dtype=np.uint8)
        image[np.arange(len(obs)), obs[:, 0].astype(int)] += 200
        return {"image": image, "flag": obs[:, 0] > 2}

    def policy(obs):
        assert obs["image"].dtype == np.uint8 and obs["image"].shape[1:] == (9, 9) and obs["flag"].dtype == bool
        return chain.policy(0.7)(obs["flag"])

    pictured = ivope.Transitions(
        seen(data.obs), data.action, data.reward, seen(data.next_obs), data.terminated, episode=data.episode_index
    )
    assert only(pictured, policy, gamma=0.9, estimator=quick(name)).value == pytest.approx(
        chain.values(0.7)[0], rel=0.12
    )


def test_shuffled_rows_with_start_states_give_the_same_value():
    chain = Chain()
    data, order = chain.log(2000), np.random.default_rng(0).permutation(2000)
    columns = (column[order] for column in (data.obs, data.action, data.reward, data.next_obs, data.terminated))
    shuffled = ivope.Transitions(*columns, initial_obs=[[0.0]])
    assert only(shuffled, chain.policy(0.9)).value == pytest.approx(only(data, chain.policy(0.9)).value)


def test_reset_observations_stored_at_truncations_are_dropped():
    position = np.tile(np.arange(10.0), 30)
    ends = position == 9
    data = ivope.Transitions(
        position, np.zeros(300), position == 0, np.where(ends, 0, position + 1), np.zeros(300), ends
    )
    result = ivope.evaluate(data, always(0), gamma=0.5)
    assert result.logs[0]["rows"] == 270
    assert "30 truncated rows were dropped" in str(result)
