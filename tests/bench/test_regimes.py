import dataclasses
import pickle
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from ivope import InputError
from ivope.bench import regimes
from ivope.bench.agents import dqn
from ivope.bench.agents.recipe import load_recipe
from ivope.bench.cache import cached
from ivope.bench.regimes import load_agents, load_cases, load_log
from ivope.bench.tasks import TASKS, load_task


@pytest.fixture
def runs(monkeypatch, tmp_path):
    """Counts training runs, in an empty cache."""
    monkeypatch.setenv("IVOPE_CACHE", str(tmp_path))
    finished, train = [], dqn.train

    def counted(*arguments):
        finished.append(train(*arguments))
        return finished[-1]

    monkeypatch.setattr(dqn, "train", counted)
    return finished


@pytest.mark.parametrize("task", TASKS)
def test_a_near_log_holds_whole_episodes_in_order(task):
    data = load_log(task, 0.3, rows=9000)
    ends = np.flatnonzero(data.terminated)
    assert ends[-2] + 1 < 9000 <= ends[-1] + 1 == len(data)
    assert not data.truncated.any()
    going_on = ~data.terminated[:-1]
    np.testing.assert_array_equal(data.next_obs[:-1][going_on], data.obs[1:][going_on])
    assert len(data.start_obs) == len(ends)


def test_a_near_log_holds_the_intended_action():
    (case,) = load_cases("catch", 0.5, rows=30_000)
    assert np.mean(case.data.action == case.policies["dqn"](case.data.obs)) == pytest.approx(0.8 + 0.2 / 3, abs=0.01)


def test_the_stochastic_cartpole_policy_has_its_own_log_with_falls():
    greedy, case = load_cases("cartpole", 0.3, rows=30_000)
    assert (list(greedy.policies), list(case.policies)) == (["dqn"], ["stochastic"])
    assert (case.data.reward == 0).sum() > 50
    probabilities = case.policies["stochastic"](case.data.obs)
    np.testing.assert_allclose(probabilities.sum(axis=1), 1)
    followed = np.mean(case.data.action == probabilities.argmax(axis=1))
    assert followed == pytest.approx(0.8 * probabilities.max() + 0.2 / 3, abs=0.01)


def test_the_seed_sets_the_log_and_nothing_else():
    (first,), (again,), (other,) = (load_cases("mountain_car", 0.3, rows=500, seed=seed) for seed in (1, 1, 2))
    np.testing.assert_array_equal(pickle.loads(pickle.dumps(first)).data.obs, again.data.obs)
    assert not np.array_equal(first.data.obs[0], other.data.obs[0])
    assert first.truth == other.truth


@pytest.mark.parametrize(("task", "gap"), [("catch", 0.1), ("mountain_car", 2), ("cartpole", 5)])
def test_replay_checkpoints_differ_in_value(task, gap):
    agents = list(load_agents(load_task(task, 0.3), "replay").values())
    assert [agent.policy.epsilon for agent in agents] == [0.1] * 5
    assert agents[-1].steps == 180_000
    assert np.diff(sorted(agent.value for agent in agents)).min() > gap
    assert task != "cartpole" or any(60 < agent.value < 95 for agent in agents)


def test_a_replay_log_is_the_whole_buffer_and_is_trained_once(runs):
    (case,) = load_cases("cartpole", 0.3, "replay", rows=4800)
    again = load_log("cartpole", 0.3, "replay", rows=4800)
    (run,) = runs
    np.testing.assert_array_equal(case.data.obs, run.buffer.observations[:300].swapaxes(0, 1).reshape(4800, 6))
    np.testing.assert_array_equal(case.data.obs, again.obs)
    assert case.data.terminated.sum() == run.buffer.dones.sum()
    assert len(case.data.start_obs) == (case.data.obs[:, -1] == 0).sum()
    assert len(case.policies) == 5


def test_other_noises_train_on_first_use_and_again_when_the_recipe_changes(runs, monkeypatch):
    task = load_task("catch", 0.25)
    recipe = dataclasses.replace(load_recipe(task), steps=1600)
    monkeypatch.setattr(regimes, "load_recipe", lambda task: recipe)
    assert load_agents(task)["dqn"].value == load_agents(task)["dqn"].value
    assert len(runs) == 1
    recipe = dataclasses.replace(recipe, learning_rate=0.01)
    load_agents(task)
    assert len(runs) == 2


def test_callers_that_race_make_a_file_once():
    makers, together = [], threading.Barrier(4)

    def make(path):
        makers.append(path)
        threading.Event().wait(0.1)
        path.touch()

    def call(_):
        together.wait()
        return cached("raced", make).exists()

    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(call, range(4)))
    assert len(makers) == 1


def test_shipped_near_cases_need_no_training_library():
    code = (
        "import sys; sys.modules.update(dict.fromkeys(['gymnasium', 'dm_env', 'stable_baselines3', 'torch']));"
        "from ivope.bench.regimes import load_cases; print(len(load_cases('catch', 0.3, rows=90)[0].data))"
    )
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stdout == "90\n"


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"task": "pong"}, "catch, mountain_car, cartpole"),
        ({"noise": 2}, "from 0 to 1"),
        ({"regime": "far"}, "near, replay"),
        ({"rows": 0}, "from 1 to"),
        ({"rows": 10.5}, "whole number"),
        ({"rows": 10**12}, "10,000,000"),
        ({"seed": -1}, "0 or more"),
    ],
)
def test_a_bad_setting_is_refused_before_training(change, message, runs):
    with pytest.raises(InputError, match=message):
        load_cases(**{"task": "catch", "noise": 0.25} | change)
    assert not runs
