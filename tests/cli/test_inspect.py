import json

import pytest

from ivope.cli.main import main

TABLE = "x,v,action,gain,done\n0.5,1,0,1,0\n0.6,1,2,1,1\n0.1,2,0,4,1\n"
NAMES = ["--obs", "x,v", "--reward", "gain"]


@pytest.fixture
def log(tmp_path):
    (tmp_path / "log.csv").write_text(TABLE)
    return str(tmp_path / "log.csv")


def test_json(log, capsys):
    assert (
        main(["inspect", log, *NAMES, "--done-means", "terminated", "--n-actions", "4", "--gamma", "0.5", "--json"])
        == 0
    )
    summary = json.loads(capsys.readouterr().out)
    assert [summary[key] for key in ("rows", "episodes", "terminated", "truncated", "unfinished")] == [3, 2, 2, 0, 0]
    assert summary["actions"]["shares"] == pytest.approx([2 / 3, 0, 1 / 3, 0])
    assert summary["log_return"]["value"] == pytest.approx((1.5 + 4) / 2)


def test_readable(log, capsys):
    assert main(["inspect", log, *NAMES, "--time-limit", "2", "--continuous"]) == 0
    text = capsys.readouterr().out
    for expected in ("2: 1 terminated, 1 truncated", "float64 [2]", "continuous [1]", "gamma 0.99, no time limit"):
        assert expected in text


@pytest.mark.parametrize(("options", "flag"), [([], "--reward"), (NAMES, "--done-means")])
def test_errors_name_the_flag(options, flag, log, capsys):
    assert main(["inspect", log, *options]) == 2
    assert flag in capsys.readouterr().err
