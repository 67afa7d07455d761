import json

import pytest

from ivope.cli.main import main
from ivope.report import scores


def test_calibration_makes_its_table_and_plot(tmp_path, capsys):
    plot, out = tmp_path / "plot.png", tmp_path / "rows.json"
    assert main(["benchmark", "calibration", "--task", "FrozenLake-v1", "--plot", str(plot), "--out", str(out)]) == 0
    rows = json.loads(out.read_text())
    held = sum(row["low"] <= row["truth"] <= row["high"] for row in rows) / len(rows)
    assert f"| FrozenLake-v1 | {len(rows)} | {held:.0%} |" in capsys.readouterr().out
    assert held >= 0.8 and plot.read_bytes().startswith(b"\x89PNG")


def test_near_takes_the_median_over_seeds_and_then_the_mean_over_noises():
    errors = {0.0: [1, 2, 90], 0.5: [3, -4, None]}
    known = {
        "task": "t",
        "policy": "dqn",
        "estimator": "e",
        "status": "ok",
        "truth": 0,
        "population_truth": 0,
        "seconds": 1,
    }
    unknown = dict.fromkeys(["low", "high", "tabular", "log_return"])
    rows = [
        known | unknown | {"bound": 7, "noise": noise, "raw_value": value}
        for noise in errors
        for value in errors[noise]
    ]
    (table,) = scores.near_tables(scores.frame_of(rows))
    assert "| e | 3 | 6 of 6 |" in table and "| (bound) | 7 |" in table


@pytest.mark.parametrize("words", ["gym --task pong", "near --plot a.png", "calibration --estimator kiv"])
def test_bad_input(words):
    assert main(["benchmark", *words.split()]) == 2
