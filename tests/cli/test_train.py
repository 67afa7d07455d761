import dataclasses

import pytest

from ivope.bench import regimes
from ivope.bench.agents.agent import read_agents
from ivope.bench.agents.recipe import load_recipe
from ivope.bench.tasks import load_task
from ivope.bench.truth import catch_value
from ivope.cli.main import main


@pytest.fixture(autouse=True)
def short_runs(monkeypatch):
    monkeypatch.setattr(regimes, "load_recipe", lambda task: dataclasses.replace(load_recipe(task), steps=6400))


def test_a_shipped_setting_prints_its_values_without_training(capsys):
    assert main(["train", "--env", "cartpole", "--noise", "0.3"]) == 0
    output = capsys.readouterr()
    assert f"{regimes.load_agents(load_task('cartpole', 0.3))['stochastic'].value:.4f}" in output.out
    assert "training" not in output.err


@pytest.mark.parametrize(("regime", "count"), [("near", 1), ("replay", 5)])
def test_out_holds_the_weights_and_their_true_values(regime, count, tmp_path, capsys):
    line = f"train --env catch --noise 0.3 --regime {regime} --seed 3 --out"
    assert main([*line.split(), str(tmp_path)]) == 0
    assert "training a DQN on catch" in capsys.readouterr().err
    agents = read_agents(tmp_path / "catch" / f"{regime}_0.3.json")
    assert len(agents) == count
    for agent in agents.values():
        assert (agent.seed, agent.value) == (3, catch_value(load_task("catch", 0.3), agent.policy))


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("--env pong", "catch, mountain_car, cartpole"),
        ("--env catch --noise -1", "from 0 to 1"),
        ("--env catch --regime far", "near, replay"),
        ("--env catch --seed 1", "--out"),
    ],
)
def test_bad_input(line, message, capsys):
    assert main(["train", *line.split()]) == 2
    assert message in capsys.readouterr().err
