"""The learned model's draws and rollouts, against answers in closed form."""

import numpy as np
import pytest
import torch

import ivope
from ivope.ope.data.log import Log
from ivope.ope.data.policies import Policy
from ivope.ope.model import deep
from ivope.ope.model.dynamics import Dynamics
from ivope.ope.model.ends import find_limits
from ivope.ope.model.rollouts import roll_out
from ivope.ope.model.state_space import StateSpace
from ivope.ope.returns import Return
from tests.pretend_gpu import GPU, Generator, PretendGpu

CPU = torch.device("cpu")
ZERO = Policy("zero", lambda obs: np.zeros(len(obs), int))


def log_of(obs, next_obs, reward=None, terminated=None, returns=None, action=None, **more):
    n = len(obs)
    reward = next_obs[:, 0] if reward is None else reward
    terminated = np.zeros(n, bool) if terminated is None else terminated
    action = np.arange(n) % 2 if action is None else action
    more.setdefault("truncated", ~terminated)
    return Log.of(ivope.Transitions(obs, action, reward, next_obs, terminated, **more), [], returns or Return(0.9))


def drawn(log, steps=500):
    """One draw for each logged row."""
    dynamics = Dynamics.fit(log, 0, CPU, steps)
    return dynamics, dynamics.step(log.obs, log.action, torch.Generator().manual_seed(0))


@pytest.fixture
def rng():
    return np.random.default_rng(0)


def test_counts_and_one_hot_groups_keep_their_values_and_their_link(rng):
    queue, kind = rng.integers(6, size=3000), rng.integers(4, size=3000)
    arrives = rng.random(3000) < 0.3
    after = np.c_[np.clip(queue + 2 * arrives - 1, 0, 5), np.eye(4)[(kind + arrives) % 4]]
    _, step = drawn(log_of(np.c_[queue, np.eye(4)[kind]], after), 1000)
    assert np.isin(step.next_obs[:, 1:], [0, 1]).all() and (step.next_obs[:, 1:].sum(1) == 1).all()
    arrived = step.next_obs[:, 1:].argmax(1) != kind
    assert abs(arrived.mean() - 0.3) < 0.04
    assert np.mean(step.next_obs[:, 0] == np.clip(queue + 2 * arrived - 1, 0, 5)) > 0.97


def test_a_column_lands_exactly_on_its_wall_as_often_as_in_the_log(rng):
    stock = rng.exponential(size=(3000, 1))
    after = (stock + rng.normal(-0.5, 0.5, stock.shape)).clip(0)
    _, step = drawn(log_of(stock, after))
    assert step.next_obs.min() == 0 and abs(np.mean(step.next_obs == 0) - np.mean(after == 0)) < 0.03


def test_a_lognormal_state_is_drawn_with_its_noise_in_the_logarithm(rng):
    wealth = np.exp(2 * rng.normal(size=(3000, 1)))
    _, step = drawn(log_of(wealth, wealth**0.9 * rng.lognormal(0, 0.8, wealth.shape), 1.0 * (wealth[:, 0] > 1)))
    noise = np.log(step.next_obs.clip(1e-3) / wealth**0.9)
    assert abs(noise.mean()) < 0.08 and abs(noise.std() - 0.8) < 0.08
    assert np.abs(step.reward[:, 0] - (wealth[:, 0] > 1)).mean() < 0.02


def test_a_speed_that_rests_near_zero_is_not_taken_for_a_logarithm(rng):
    speed, push = rng.normal(size=(2, 2, 3000, 1)).prod(0)
    size = np.where(rng.random(speed.shape) < 0.7, 1e-4, 1)
    speed, after = size * speed, size * (0.5 * speed + push)
    assert StateSpace.of([speed, after], speed, after).knee[0] > 0.1
    assert StateSpace.of([abs(speed), abs(after)], abs(speed), abs(after)).knee[0] < 1e-3


@pytest.mark.parametrize("bfloat16", [False, True])
def test_members_that_train_on_threads_of_their_own_learn_the_same(rng, monkeypatch, bfloat16):
    monkeypatch.setattr(deep, "_has_bfloat16", lambda device: bfloat16)
    monkeypatch.setattr(deep, "APART_BATCH", 1)
    obs = rng.normal(size=(1200, 8))
    log, before, found = log_of(obs, np.abs(obs)), torch.get_num_threads(), []
    try:
        for threads in (1, 2):
            torch.set_num_threads(threads)
            found.append(drawn(log, 200)[1].next_obs)
    finally:
        torch.set_num_threads(before)
    np.testing.assert_allclose(*(np.abs(own - log.next_obs).mean() for own in found), rtol=0.1)


def test_only_the_columns_that_bear_on_the_reward_are_kept_however_small(rng):
    obs = rng.normal(size=(3000, 80)) * np.r_[1e-3, 1, np.full(78, 50)]
    after = 0.5 * obs + rng.normal(size=obs.shape) * obs.std(0) * 0.75**0.5
    after[:, 0] += 1e-3 * obs[:, 1]
    dynamics, step = drawn(log_of(obs, after, -((1e3 * obs[:, 0]) ** 2)), 200)
    assert {0, 1} <= set(dynamics.states[0].numbers) and len(dynamics.states[0].numbers) < 6
    np.testing.assert_allclose(step.next_obs.std(0), after.std(0), rtol=0.1)


def test_noise_in_many_columns_is_drawn_where_it_is(rng):
    obs = rng.normal(size=(4200, 8))
    bent = obs + np.abs(np.roll(obs, 1, 1))
    noise = 0.5 * rng.normal(size=obs.shape) * (np.arange(8) < 4)
    log = log_of(obs, bent + noise)
    dynamics, step = drawn(log, 800)
    again = dynamics.step(log.obs, log.action, torch.Generator().manual_seed(1))
    spread = (step.next_obs - again.next_obs).std(0) / 2**0.5
    np.testing.assert_allclose(spread[:4], 0.5, rtol=0.2)
    error = ((step.next_obs + again.next_obs) / 2 - bent)[:, 4:].std()
    assert error < 0.2 and spread[4:].max() < 0.2


def test_among_many_columns_one_at_rest_is_exactly_so(rng):
    obs = rng.normal(size=(4200, 10))
    after, touches = 0.8 * obs + 0.2 * rng.normal(size=obs.shape), obs[:, 0] > 0.8
    after[:, 8] = touches * (2 + obs[:, 1] / 4)  # a contact force
    after[:, 9] = obs[:, 9] + (rng.random(4200) < 0.25)  # a total that mostly stays put
    drawn_obs = drawn(log := log_of(obs, after), 800)[1].next_obs
    assert np.mean((drawn_obs[:, 8] != 0) == touches) > 0.95
    assert np.median(np.abs(drawn_obs - after)[touches, 8]) < 0.1
    assert np.mean(drawn_obs[:, 9] == log.obs[:, 9]) == pytest.approx(0.75, abs=0.04)


@pytest.mark.parametrize("stored", ["final state", "zeros", "next start"])
def test_an_end_is_read_off_the_next_state_only_if_that_was_stored(rng, stored):
    height = rng.uniform(0.7, 1.2, (3000, 1))
    after = height + rng.normal(0, 0.03, height.shape)
    fell = after[:, 0] < 0.7
    after[fell] = {"final state": after[fell], "zeros": 0, "next start": 1.1}[stored]
    limits, passed, _ = find_limits(log_of(height, after, np.ones(3000), fell))
    if stored == "final state":
        assert abs(limits.low[0] - 0.7) < 0.002 and (passed == fell).all()
    else:
        assert not passed.any() and not len(limits.columns)


def clocked(rng, returns):
    """Episodes cut at 20 steps. The state is a clock and a level that never changes, which is the reward."""
    level, clock = np.repeat(rng.normal(size=60) + 3 * (np.arange(60) < 6), 20), np.tile(np.arange(20.0), 60)
    more = {"truncated": clock == 19, "outcomes": {"steps": np.ones(1200)}, "segment": np.arange(1200) < 120}
    return log_of(np.c_[clock, level], np.c_[clock + 1, level], level, returns=returns, **more), level[::20]


@pytest.mark.parametrize("returns", [Return(0.95), Return(1.0, 50), Return(0.9, 7)])
def test_rollouts_sum_each_signal_for_each_segment(rng, returns):
    log, level = clocked(rng, returns)
    rollouts = roll_out(log, Dynamics.fit(log, 0, CPU, 50), ZERO, 3600, 0)
    assert np.abs(rollouts.values.mean(0) / returns.steps - [level.mean(), 1]).max() < 0.02
    by_segment = rollouts.segment_values.mean(0)[:, 0] / returns.steps
    np.testing.assert_allclose(by_segment, [level[6:].mean(), level[:6].mean()], atol=0.1)
    assert abs(rollouts.visits.weight.sum() / returns.steps - 1) < 0.01


def test_a_clock_runs_on_past_the_log_and_is_reported(rng):
    log, _ = clocked(rng, Return(1.0, 50))
    visits = roll_out(log, Dynamics.fit(log, 0, CPU, 50), ZERO, 600, 0).visits
    np.testing.assert_array_equal(visits.obs[:, 0], visits.step)
    np.testing.assert_allclose(visits.excess, (visits.step - 20).clip(0) / 20, atol=1e-6)


def test_the_monte_carlo_error_is_the_spread_over_seeds(rng):
    obs = rng.normal(size=(2000, 1))
    log = log_of(obs, 0.8 * obs + 0.6 * rng.normal(size=obs.shape), 5 + obs[:, 0], returns=Return(0.8))
    dynamics = Dynamics.fit(log, 0, CPU, 50)
    runs = [roll_out(log, dynamics, ZERO, 100, seed) for seed in range(16)]
    assert 0.6 < np.std([run.values.mean() for run in runs]) / np.mean([run.error for run in runs]) < 1.5


@pytest.mark.parametrize("rows", [1, 5, 70])
@pytest.mark.parametrize("columns", [1, 9, 30])
def test_a_log_of_a_few_rows_gives_a_number(rng, rows, columns):
    obs, after = rng.normal(size=(2, rows, columns))
    log = log_of(obs, after, terminated=np.arange(rows) % 3 == 2)
    assert np.isfinite(roll_out(log, Dynamics.fit(log, 0, CPU, 20), ZERO, 100, 0).values).all()


@pytest.mark.parametrize("columns", [2, 9])
def test_every_part_keeps_its_tensors_on_the_device(rng, monkeypatch, columns):
    monkeypatch.setattr(torch, "Generator", Generator)
    obs = np.c_[rng.normal(size=(720, columns)).clip(-1), rng.integers(3, size=(720, 2))]
    after = np.c_[(obs[:, :-2] + rng.normal(size=(720, columns))).clip(-1), rng.integers(3, size=(720, 2))]
    log = log_of(obs, after, 1.0 * (obs[:, 0] > 0), rng.random(720) < 0.1, Return(0.3))
    with PretendGpu() as mode:
        assert np.isfinite(roll_out(log, Dynamics.fit(log, 0, GPU, 20), ZERO, 100, 0).value)
    assert mode.operations > 100


def test_a_reward_that_the_state_fixes_is_exact_whichever_rows_are_checked(rng, monkeypatch):
    monkeypatch.setattr("ivope.ope.model.heads.CHECK_NUMBERS", 64 * 50)
    obs = rng.normal(size=(1200, 2))
    _, step = drawn(log_of(obs, obs, obs[:, 0] * obs[:, 1], np.ones(1200, bool)), 20)
    np.testing.assert_allclose(step.reward[:, 0], obs[:, 0] * obs[:, 1], atol=1e-3)
