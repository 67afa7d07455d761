import json
import subprocess
import sys

import pytest

import ivope
from ivope.bench.regimes import load_cases
from ivope.bench.truth import tabular_estimate
from ivope.cli.main import main
from tests.problems import Chain


@pytest.fixture
def folder(tmp_path, monkeypatch):
    Chain().log(2000).save(tmp_path / "log.npz")
    (tmp_path / "chain_rules.py").write_text(
        "def left(obs):\n    print('chatter')\n    return obs[:, 0] < 0\n\ndef right(obs):\n    return obs[:, 0] >= 0\n"
    )
    monkeypatch.chdir(tmp_path)
    return tmp_path


def test_a_task_runs_five_estimators_at_the_tabular_answer(capsys, tmp_path):
    assert (
        main(
            [
                "evaluate",
                "--env",
                "catch",
                "--noise",
                "0.3",
                "--rows",
                "20000",
                "--json",
                "--out",
                str(tmp_path / "r.json"),
            ]
        )
        == 0
    )
    printed = capsys.readouterr()
    document = json.loads(printed.out)
    (case,) = load_cases("catch", 0.3, rows=20_000)
    assert [row["estimator"] for row in document["estimates"]] == ["dfiv", "kiv", "deepgmm", "pairwise", "fqe"]
    for row in document["estimates"]:
        assert row["raw_value"] == pytest.approx(tabular_estimate(case.data, case.policies["dqn"]), abs=0.003)
        assert row["truth"] == case.truth["dqn"]
    assert ivope.Result.load(tmp_path / "r.json").to_dict() == document
    assert "pairwise" in printed.err


def test_the_cartpole_table_has_a_stochastic_policy_and_baselines(capsys):
    assert main(["evaluate", "--env", "cartpole", "--noise", "0.3", "--rows", "20000", "--estimator", "2sls"]) == 0
    table = capsys.readouterr().out
    assert all(word in table for word in ("stochastic", "truth", "error", "seconds", "its own return", "(bound)"))
    assert table.count("The log could have missed") == table.count("On the log of ") > 0


def test_json_is_alone_on_standard_output(folder, capsys):
    assert (
        main(
            ["evaluate", "--data", "log.npz", "--policy", "chain_rules:left", "--policy", "chain_rules:right", "--json"]
        )
        == 0
    )
    document = json.loads(capsys.readouterr().out)
    assert "right" in document["ranking"][0] and document["estimates"][0]["chosen"] == "tabular"


def test_select_prints_only_the_winner(folder, capsys):
    assert main(["select", "chain_rules:left", "chain_rules:right", "--data", "log.npz", "--winner"]) == 0
    assert capsys.readouterr().out == "chain_rules:right\n"


def test_no_estimate_is_status_1(folder, monkeypatch):
    monkeypatch.setattr(ivope.KIV, "fit_all", lambda *args, **settings: 1 / 0)
    assert main(["evaluate", "--data", "log.npz", "--policy", "chain_rules:right", "--estimator", "kiv"]) == 1


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("--env pong", "choose from catch, mountain_car, cartpole"),
        ("--env catch --noise 1.5", "noise"),
        ("--env catch --regime far", "choose from near, replay"),
        ("--env catch --estimator magic", "choose from auto, dfiv"),
        ("--env catch --device cuda:99", "choose cpu or auto"),
        ("--env catch --out .", "is a folder"),
        ("--env catch --policy a.zip", "its own policies"),
        ("--data log.npz", "needs at least one --policy"),
        ("--data log.npz --policy chain_rules:left --noise 0.1", "goes with --env"),
        ("--data missing.npz --policy chain_rules:left", "missing.npz"),
    ],
)
def test_bad_input_is_status_2(folder, capsys, words, message):
    assert main(["evaluate", *words.split()]) == 2
    printed = capsys.readouterr()
    assert message in printed.err and not printed.out


def test_outside_checkpoints_on_an_outside_log(outside, capsys):
    policies = map(str, sorted((outside / "rl-trained-agents").glob("*CartPole-v1.zip")))
    assert main(["select", *policies, "--data", str(outside / "agilerl/cartpole_v1.1.0.h5"), "--json"]) == 0
    rows = json.loads(capsys.readouterr().out)["estimates"]
    # Each balances to the time limit of 500 steps, so it is worth at least 99.3.
    assert len(rows) == 3 and all(row["value"] > 95 and row["high"] > 99.3 for row in rows)


def fresh_python(code):
    return subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout


def test_help_loads_nothing_heavy():
    code = "import sys\nfrom ivope.cli.main import main\ntry: main(['evaluate', '-h'])\nexcept SystemExit: pass"
    loaded = fresh_python(f"{code}\nprint(list(sys.modules))")
    assert "'ivope.cli.evaluate'" in loaded
    assert not any(f"'{name}'" in loaded for name in ("torch", "gymnasium"))


@pytest.mark.parametrize("imports", ["ivope, gymnasium", "gymnasium, ivope"])
def test_tasks_are_registered_in_either_order(imports):
    assert (
        fresh_python(f"import {imports}; print(gymnasium.make('ivope/Catch-v0', noise=0.3).reset()[0].shape)")
        == "(50,)\n"
    )


def test_the_main_job_needs_no_rl_library():
    blocked = "import sys; sys.modules.update(dict.fromkeys(['gymnasium', 'dm_env', 'stable_baselines3']))"
    assert "pairwise" in fresh_python(
        f"{blocked}\nfrom ivope.cli.main import main\nmain('evaluate --env catch --rows 2000'.split())"
    )
