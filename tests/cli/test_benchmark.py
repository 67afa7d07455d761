import json
import subprocess
import sys

import pytest

from ivope.bench.grid import accuracy
from ivope.bench.regimes import load_agents
from ivope.bench.tasks import load_task
from ivope.cli.main import main
from ivope.report import scores


def test_suites_share_rows_and_make_their_tables_and_plot(tmp_path, capsys):
    plot, out = tmp_path / "plot.png", tmp_path / "result.json"
    words = ["gym", "calibration", "--task", "FrozenLake-v1", "--plot", str(plot), "--out", str(out)]
    assert main(["benchmark", *words]) == 0
    document, printed = json.loads(out.read_text()), capsys.readouterr().out
    rows = [row for row in document["rows"] if "calibration" in row["suites"]]
    held = sum(row["low"] <= row["truth"] <= row["high"] for row in rows) / len(rows)
    assert f"| FrozenLake-v1 | {len(rows)} | {held:.0%} |" in printed and "over the allowance" in printed
    assert held >= 0.8 and plot.read_bytes().startswith(b"\x89PNG")
    assert sum(row["suites"] == ["gym", "calibration"] for row in rows) == 5
    assert list(document) == ["format", "kind", "grid", "machine", "rows", "failures"]


def test_flags_override_a_file_and_a_cached_grid_needs_no_torch(tmp_path, capsys):
    grid = tmp_path / "grid.toml"
    grid.write_text('tasks = "catch"\nnoises = [0, 0.3]\nestimators = ["2sls"]\nseeds = [7]\nrows = 500')
    words = ["benchmark", str(grid), "--seed", "1", "2", "--device", "cpu", "--json"]
    assert main(words) == 0
    printed = capsys.readouterr().out
    assert [(row["noise"], row["seed"]) for row in json.loads(printed)["rows"]] == [(0, 1), (0, 2), (0.3, 1), (0.3, 2)]
    script = f"import sys; from ivope.cli.main import main; main({words}); sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout == printed


def test_failures_are_listed_without_paths(tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("IVOPE_CACHE", str(tmp_path))
    monkeypatch.setattr(accuracy.Setting, "cases", lambda setting: (tmp_path / "absent").read_bytes())
    assert main(["benchmark", "--task", "catch", "--estimator", "kiv", "--json"]) == 1
    (failure,) = json.loads(capsys.readouterr().out)["failures"]
    assert failure["cell"].endswith("seed 0: kiv") and "'CACHE/absent'" in failure["error"]


def test_near_takes_the_median_over_seeds_and_then_the_mean_over_noises():
    errors = {0.0: [1, 2, 90], 0.1: [11, 11, 11], 0.3: [3, 3, 3], 0.5: [3, -4, None]}
    known = {"task": "t", "regime": "near", "rows": 9, "policy": "dqn", "estimator": "e", "status": "ok", "bound": 7}
    known |= {"truth": 0, "population_truth": 0, "seconds": 1} | dict.fromkeys(["low", "high", "tabular", "log_return"])
    rows = [
        known | {"noise": noise, "seed": seed, "raw_value": value}
        for noise in errors
        for seed, value in enumerate(errors[noise])
    ]
    every, three = (table.markdown() for table in scores.near_tables(scores.frame_of(rows)))
    assert "| e | 5 | 12 of 12 |" in every and "| e | 3 | 9 of 9 |" in three and "| (bound) | 7 |" in three


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("", "nothing to measure"),
        ("nearly", "unknown suite"),
        ("gym --task pong", "unknown task"),
        ("gym --task catch", "has no cell in gym"),
        ("gym --noise 0.1", "take a noise"),
        ("--task catch --noise 2", "from 0 to 1"),
        ("--task catch --seed -1", "whole number"),
        ("--task catch --estimator ols", "unknown estimator"),
        ("near --seed 1 --first-seed 2", "both seeds"),
        ("near --plot a.png", "--plot goes with"),
        ("near --jobs 0", "1 or more"),
        ("near --device tpu", "unknown device"),
        ("near --scheduler foo://127.0.0.1:1", "Dask"),
        ("calibration --estimator kiv", "leave out"),
        ("absent.toml", "cannot read"),
    ],
)
def test_bad_input(words, message, capsys):
    assert main(["benchmark", *words.split()]) == 2 and message in capsys.readouterr().err


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("tasks = [", "not valid TOML"),
        ("task = 'catch'", "unknown grid key 'task'"),
        ("estimators = [{name = 'kiv', steps = 3}]", "kiv has no setting 'steps'"),
        ("estimators = [{name = 'fqe', steps = 0}]", "positive whole number"),
        ("estimators = [{name = 'fqe', steps = [1, 2]}]", "positive whole number"),
    ],
)
def test_bad_file(text, message, tmp_path, capsys):
    (tmp_path / "grid.toml").write_text(text)
    assert main(["benchmark", str(tmp_path / "grid.toml")]) == 2 and message in capsys.readouterr().err


def test_episode_reward_is_judged_under_its_horizon(capsys):
    assert main(["benchmark", "episodes", "--task", "catch", "--rows", "2000", "--estimator", "tabular", "--json"]) == 0
    rows = json.loads(capsys.readouterr().out)["rows"]
    shipped = load_agents(load_task("catch", 0.3), "replay")  # the one reward comes on the ninth step
    assert [row["truth"] for row in rows] == pytest.approx([agent.value / 0.99**8 for agent in shipped.values()], 1e-5)
    (table,) = scores.tables_of(rows, "episodes")
    assert "| tabular | catch, horizon 1000 | 5 | 1.14 |" in table.markdown()
