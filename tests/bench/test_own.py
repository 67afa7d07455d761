"""A user's own environments, policies and estimators in a benchmark."""

import functools
import json
import subprocess
import sys
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context

import gymnasium
import numpy as np
import pytest

import ivope
from ivope.bench.own import digest
from ivope.bench.tasks.rollouts import record
from ivope.bench.tasks.wrapped import GymnasiumTask
from ivope.cli.main import main
from ivope.ope.data.policies import Policy
from tests.bench.cells import timeless

MODULE = '''
import gymnasium, numpy as np

PRIZE = 2.0

class Coin(gymnasium.Env):
    """Pays PRIZE for action 1. It truncates by itself, and never terminates."""
    observation_space, action_space = gymnasium.spaces.Discrete(2), gymnasium.spaces.Discrete(2)
    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.steps = 0
        return 0, {}
    def step(self, action):
        self.steps += 1
        return int(self.np_random.integers(2)), PRIZE * action, False, self.steps >= 7, {}

def one(obs): return np.ones(len(obs), int)
def either(obs): return np.full((len(obs), 2), 0.5)
def guess(): return 3.0
def mine(data, policy, *, gamma, horizon): return guess()

gymnasium.registry.pop("Coin-v0", None)
gymnasium.register("Coin-v0", Coin)
'''


def script(text=MODULE):
    """As if run in a notebook: nothing of it can be imported."""
    names = {"__name__": "__main__"}
    exec(compile(text, "<cell>", "exec"), names)
    return names


def coin(names, **more):
    axes = {"policies": {"one": names["one"]}, "behaviour": names["either"], "estimators": names["mine"], "rows": 300}
    document = ivope.benchmark(tasks="Coin-v0", **{"gamma": 0.5} | axes | more)
    assert not document["failures"]
    return document["rows"]


def test_the_cache_notices_each_change_of_code_and_nothing_else():
    (first,) = coin(script())
    assert (first["estimator"], first["raw_value"], first["truth"]) == ("mine", 3, pytest.approx(4, abs=1e-3))
    assert coin(script("# a comment\n" + MODULE)) == [first]  # even the seconds
    assert coin(script(MODULE.replace("return 3.0", "return 1.0")))[0]["raw_value"] == 1
    assert coin(script(MODULE.replace("PRIZE = 2.0", "PRIZE = 4.0")))[0]["truth"] == pytest.approx(8, abs=2e-3)
    assert coin(script(MODULE.replace("np.ones", "np.zeros")))[0]["truth"] == 0


def test_a_horizon_may_pass_the_environments_own_limit():
    (row,) = coin(script(), gamma=None, horizon=10, estimators="auto")
    assert (row["truth"], row["gamma"], row["horizon"]) == (20, 1, 10) and row["value"] == pytest.approx(20, rel=0.01)


def test_a_subclass_is_run_itself_under_its_own_name():
    class Broken(ivope.TwoSLS):
        def fit(self, *arguments, **options):
            raise FloatingPointError("it was me")

    document = ivope.benchmark(tasks="mountain_car", estimators=[ivope.TwoSLS(), Broken()], rows=500)
    assert [row["estimator"] for row in document["rows"] if row["value"] is not None] == ["2sls"]
    assert [failure["cell"].split()[-1] for failure in document["failures"]] == ["Broken"]
    assert "it was me" in document["failures"][0]["error"] and document["grid"]["estimators"] == ["2sls", "Broken"]


def test_two_functions_of_one_name_are_told_apart():
    rows = coin(script(), estimators=[lambda data, policy, value=value, **_: value for value in (1.0, 2.0)])
    assert [(row["estimator"], row["raw_value"]) for row in rows] == [("<lambda>", 1), ("<lambda>#2", 2)]


def test_a_worker_needs_neither_the_code_nor_the_registration(tmp_path, monkeypatch):
    here = coin(script())
    monkeypatch.setenv("IVOPE_CACHE", str(tmp_path))
    with ProcessPoolExecutor(1, get_context("spawn")) as pool:
        assert timeless(coin(script(), executor=pool)) == timeless(here)


def test_the_command_takes_modules_and_another_process_finds_its_cells(tmp_path, monkeypatch, capsys):
    (tmp_path / "my_coin.py").write_text(MODULE + "print('imported')")
    monkeypatch.chdir(tmp_path)
    words = "benchmark --task my_coin:Coin-v0 --policy my_coin:one --behaviour my_coin:one --behaviour-epsilon 1"
    words = f"{words} --estimator my_coin:mine --rows 700 --horizon 7 --json".split()
    assert main(words) == 0
    (row,) = json.loads(capsys.readouterr().out)["rows"]
    assert (row["truth"], row["raw_value"]) == (14, 3) and row["log_return"] == pytest.approx(7, abs=1)
    again = subprocess.run([sys.executable, "-m", "ivope", *words], capture_output=True, check=True)
    assert json.loads(again.stdout)["rows"] == [row]


def test_digests_follow_closures_weights_and_helpers():
    import torch

    def versions(number):
        layer = torch.nn.Linear(1, 1, bias=False)
        torch.nn.init.constant_(layer.weight, number)
        helper = functools.cache(lambda: number)
        kind = type("Kind", (), {"method": staticmethod(lambda: helper()), "names": {"a", "b"}})
        return [layer, functools.partial(max, number), lambda: np.array([number]), kind(), ivope.FQE(steps=number)]

    first, again, other = (list(map(digest, versions(number))) for number in (1, 1, 2))
    assert first == again and len({*first, *other}) == 10


@pytest.mark.parametrize("name", ["Pendulum-v1", "Blackjack-v1"])
def test_a_wrapped_environment_logs_what_it_does(name):
    task, rng = GymnasiumTask(name), np.random.default_rng(0)
    data, _ = record(task, [Policy("idle", lambda obs: np.zeros(len(obs)))], 400, rng, wave=2)
    env, seed = gymnasium.make(name), int(np.random.default_rng(0).integers(2**31, size=2)[0])
    assert np.array_equal(data.obs[0], env.reset(seed=seed)[0])
    for row in range(data.runs.lengths[0]):
        obs, reward, terminated, truncated, _ = env.step(data.action[row])
        assert np.allclose([*obs, reward], [*data.next_obs[row], data.reward[row]])
        assert (terminated, truncated) == (data.terminated[row], data.truncated[row])
    assert terminated or truncated


@pytest.mark.parametrize(
    ("axes", "message"),
    [
        ({"tasks": "MountainCar-v0"}, "needs --policy and --behaviour"),
        ({"tasks": "MountainCar-v0", "policies": len}, "all three of"),
        ({"tasks": "Absent-v0", "policies": len, "behaviour": len}, "cannot make the task"),
        ({"suites": "gym", "tasks": "CartPole-v1", "policies": len, "behaviour": len}, "brings its own policies"),
        ({"suites": "families", "horizon": 5}, "its own discount"),
        ({"tasks": "catch", "horizon": 0}, "horizon is 0"),
    ],
)
def test_bad_input(axes, message):
    with pytest.raises(ivope.InputError, match=message):
        ivope.benchmark(**axes)
