import numpy as np
import pytest

import ivope
from ivope.bench.regimes import load_cases
from ivope.cli.main import main


@pytest.fixture(autouse=True)
def empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def collect(line):
    return main(["collect", "--out", "log.npz", *line.split()])


def test_a_task_gives_the_log_that_the_benchmark_uses(capsys):
    assert collect("--env catch --noise 0.3 --rows 900 --seed 4") == 0
    assert capsys.readouterr().out == "Wrote 900 rows in 100 episodes to log.npz\n"
    (case,) = load_cases("catch", 0.3, rows=900, seed=4)
    np.testing.assert_array_equal(ivope.load("log.npz").obs, case.data.obs)


def test_a_replay_log_needs_no_policies():
    assert collect("--env catch --noise 0.123 --regime replay --rows 320") == 0
    assert len(ivope.load("log.npz")) == 320


def test_a_gymnasium_id_is_recorded_with_random_actions():
    assert collect("--env Pendulum-v1 --rows 250") == 0
    data = ivope.load("log.npz")
    assert (len(data), data.discrete, data.truncated.sum()) == (250, False, 2)


def test_a_gymnasium_id_is_recorded_with_a_policy(tmp_path, monkeypatch):
    (tmp_path / "go_right.py").write_text("def act(obs):\n    return [2] * len(obs)\n")
    monkeypatch.syspath_prepend(tmp_path)
    assert collect("--env ivope/Catch-v0 --rows 900 --policy go_right:act --epsilon 0.3") == 0
    assert np.mean(ivope.load("log.npz").action == 2) == pytest.approx(0.8, abs=0.05)


@pytest.mark.parametrize(
    ("fault", "status"),
    [("raise OSError('the server went away')", 1), ("raise KeyboardInterrupt", 130), ("return [7]", 2)],
)
def test_rows_are_kept_when_a_policy_fails_partway(fault, status, tmp_path):
    rule = f"calls = []\ndef act(obs):\n    calls.append(0)\n    if len(calls) % 41 == 0: {fault}\n    return [1]\n"
    (tmp_path / f"flaky_{status}.py").write_text(rule)
    line = f"--env CartPole-v1 --rows 100 --policy flaky_{status}:act"
    assert collect(line) == status and len(ivope.load("log.npz")) == 40
    assert collect("--env CartPole-v1 --rows 100") == 0 and collect(line) == status
    assert [len(ivope.load(name)) for name in ("log.npz", "log.partial.npz")] == [100, 40]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("--env cartpol", "catch, mountain_car, cartpole"),
        ("--env CartPole-v1 --noise 0.3", "need a benchmark task"),
        ("--env catch --policy a.zip", "ivope/Catch-v0"),
        ("--env catch --epsilon 0.5", "need --policy"),
        ("--env catch --noise 3", "from 0 to 1"),
        ("--env catch --regime far", "near, replay"),
        ("--env catch --rows 0", "from 1 to"),
        ("--env catch --out log.csv", "ends in .npz"),
    ],
)
def test_bad_input_writes_nothing(line, message, capsys, tmp_path):
    assert collect(line) == 2
    assert message in capsys.readouterr().err
    assert not list(tmp_path.iterdir())
