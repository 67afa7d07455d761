import itertools
import pickle

import gymnasium
import numpy as np
import pytest
from gymnasium.utils.env_checker import check_env
from scipy.stats import ks_2samp

from ivope import InputError
from ivope.bench.gym_cases import TASKS, coverage_log, load_case
from ivope.bench.tasks import values
from ivope.bench.tasks.pendulum_row_env import PendulumRowEnv
from ivope.bench.tasks.rollouts import rollout_returns
from ivope.ope.data.policies import Policy
from ivope.ope.returns import Return


@pytest.mark.parametrize("name", ["CartPole-v1", "Pendulum-v1", "Acrobot-v1", "PendulumRow-v0"])
def test_a_simulator_matches_the_real_environment(name):
    task, env, rng = TASKS[name].task, gymnasium.make(name), np.random.default_rng(0)
    behaviour, ends = TASKS[name].noisy(list(TASKS[name].policies)[2], 0.3), 0
    assert task.time_limit == env.spec.max_episode_steps
    obs, _ = env.reset(seed=0)
    for _ in range(600):
        action = task.draw(behaviour, obs[None], rng)
        same_draws = pickle.loads(pickle.dumps(env.np_random))
        state, *outcome = task.step(np.array([env.unwrapped.state], float), action, same_draws)
        obs, reward, terminated, truncated, _ = env.step(action[0])
        assert np.allclose(task.observe(state)[0], obs, atol=1e-5)
        assert np.allclose(np.ravel(outcome), [reward, terminated])
        if terminated or truncated:
            obs, ends = env.reset()[0], ends + 1
    assert ends >= 2
    starts = task.observe(task.start(2000, rng))
    assert ks_2samp(starts, np.array([env.reset()[0] for _ in range(2000)])).pvalue.min() > 1e-3


@pytest.mark.filterwarnings("ignore:.*infinity")
def test_the_pendulum_row_passes_gymnasiums_checks():
    check_env(PendulumRowEnv(), skip_render_check=True)


def test_frozen_lakes_exact_value_matches_the_real_environment_and_the_simulator():
    chosen, rng = TASKS["FrozenLake-v1"], np.random.default_rng(0)
    task, hasty, truth = chosen.task, chosen.policies["hasty"], load_case("FrozenLake-v1", 10, 0).truth
    env, table, real = gymnasium.make("FrozenLake-v1").unwrapped, hasty(np.arange(16)), []
    for seed in range(1500):
        (square, _), ended, steps = env.reset(seed=seed), False, 0
        while not ended:
            square, reward, ended, *_ = env.step(table[square])
            steps += 1
        real.append(reward * 0.99 ** (steps - 1))
    simulated = rollout_returns(task, Policy("hasty", hasty), task.start(20_000, rng), Return(), rng)
    for returns in (real, simulated):
        assert np.mean(returns) == pytest.approx(truth["hasty"], abs=3.5 * np.std(returns) / len(returns) ** 0.5)


@pytest.mark.parametrize("name", TASKS)
def test_policies_differ_clearly_and_come_best_first(name):
    chosen, values = pickle.loads(pickle.dumps(TASKS[name])), []
    for policy in itertools.starmap(Policy, chosen.policies.items()):
        rng = np.random.default_rng(0)
        values.append(rollout_returns(chosen.task, policy, chosen.task.start(300, rng), Return(), rng).mean())
    assert len(values) == 5
    assert -np.diff(values).max() > 0.04 * np.ptp(values)


@pytest.mark.parametrize("coverage", ["good", "poor"])
@pytest.mark.parametrize("name", TASKS)
def test_logs_are_episodes_under_the_time_limit(name, coverage):
    task = TASKS[name].task
    log, starts = coverage_log(TASKS[name], 5001, 3, coverage)
    assert len(log) == 5001
    assert not log.runs.broken.any()
    assert np.array_equal(log.start_obs, task.observe(starts))
    lengths, fell = log.runs.lengths[:-1], log.terminated[log.runs.starts[1:] - 1]
    assert (lengths[~fell] == task.time_limit).all() and lengths.max() <= task.time_limit


def test_truth_is_precise_free_of_the_time_limit_and_cached(monkeypatch):
    case = load_case("CartPole-v1", 100, 0)
    assert case.truth["balance"] == pytest.approx(100, abs=0.011)  # 99.34 under the time limit
    assert max(case.truth_error.values()) <= 0.002 * np.ptp(list(case.truth.values()))
    monkeypatch.delattr(values, "roll_out")
    again = load_case("CartPole-v1", 100, 0)
    assert again.truth == case.truth and np.array_equal(again.data.obs, case.data.obs)


def test_pendulums_truth_is_from_the_logs_own_starts(monkeypatch):
    monkeypatch.setattr(TASKS["Pendulum-v1"].task, "batch", 300)
    case, env = load_case("Pendulum-v1", 200, 0), gymnasium.make("Pendulum-v1").unwrapped
    obs, total = case.data.obs[0], 0.0
    env.state = np.array([np.arctan2(obs[1], obs[0]), obs[2]], float)
    for step in range(917):
        obs, reward, *_ = env.step(case.policies["brake"](obs[None])[0])
        total += 0.99**step * reward
    assert case.truth["brake"] == pytest.approx(total, rel=1e-4)


@pytest.mark.parametrize("arguments", [("Chess-v0", 10, 0), ("CartPole-v1", 0, 0), ("CartPole-v1", 10, 0, "fair")])
def test_bad_requests_are_refused(arguments):
    with pytest.raises(InputError):
        load_case(*arguments)
