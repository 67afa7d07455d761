"""What commands keep of a log for the next."""

import json

import numpy as np
import pytest

import ivope
from ivope.cli.main import main
from ivope.ope import disk_cache
from ivope.ope.model.dynamics import Dynamics
from ivope.ope.supervised.behaviour import Behaviour
from tests.problems import Chain, Regulator


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("IVOPE_CACHE", str(tmp_path / "cache"))
    monkeypatch.delenv("IVOPE_NO_CACHE", raising=False)
    monkeypatch.setattr(Dynamics, "STEPS", 200)
    return tmp_path / "cache" / "learned"


def first_action(obs):
    return np.zeros(len(obs), int)


def awkward(wide):
    """Counts, a category, a wall, a reward with steps and ends; if `wide`, many more columns, and one that rests."""
    rng, n = np.random.default_rng(0), 1500
    obs = np.c_[rng.integers(5, size=n), rng.integers(2, size=n), rng.random((n, 10 if wide else 2))]
    action = (rng.random(n) < 0.2 + 0.6 * (obs[:, 2] > 0.5)).astype(int)
    after = np.c_[rng.integers(5, size=n), 1 - obs[:, 1], (obs[:, 2:] + rng.normal(0, 0.1, obs[:, 2:].shape)).clip(0)]
    after[:, -1] *= rng.random(n) < 0.4
    return ivope.Transitions(
        obs, action, 1.0 * (obs[:, 2] > 0.3) + action, after, rng.random(n) < 0.3, np.ones(n, bool)
    )


def row(data, policy=first_action, **settings):
    found = ivope.evaluate(ivope.prepare(data, cache=True), policy, **{"gamma": 0.8} | settings).estimates[0]
    assert found.value is not None, found.flags
    return found.value, found.low, found.high, found.flags


def refuse_to_fit(monkeypatch):
    monkeypatch.setattr(Dynamics, "fit", lambda *given: pytest.fail("the model was learned again"))
    monkeypatch.setattr(Behaviour, "_fit", lambda self: pytest.fail("the logging policy was learned again"))


@pytest.mark.parametrize("wide", [False, True])
def test_a_second_call_learns_nothing_and_gives_the_same(wide, monkeypatch, folder):
    first = row(awkward(wide))
    refuse_to_fit(monkeypatch)
    assert row(awkward(wide)) == first
    assert folder.stat().st_mode & 0o077 == 0


def test_other_rows_settings_or_code_are_learned_anew(folder, monkeypatch):
    data, changed = Regulator().log(300), Regulator().log(300)
    changed.reward[7] += 1
    for log, settings in (data, {}), (data, {}), (changed, {}), (data, {"seed": 1}), (data, {"gamma": 0.5}):
        row(log, lambda obs: -obs / 2, **settings)
    monkeypatch.setattr(disk_cache, "source_digest", lambda patterns: "later")
    row(data, lambda obs: -obs / 2)
    assert len(list(folder.iterdir())) == 5


def test_a_damaged_entry_is_learned_again(folder):
    data = Chain(0.1).log(600)
    first = row(data)
    for path in folder.iterdir():
        content = path.read_bytes()
        path.write_bytes(content[:-400] + bytes(range(200)) * 2)
    assert row(data) == first


def test_the_longest_unused_entries_go_first(folder, monkeypatch):
    logs, policy = [Regulator().log(300, seed) for seed in range(3)], lambda obs: -obs / 2
    row(logs[0], policy)
    (oldest,) = folder.iterdir()
    monkeypatch.setattr(disk_cache, "MOST_BYTES", 2.5 * oldest.stat().st_size)
    for index in 1, 0, 2:
        row(logs[index], policy)
    assert len(list(folder.iterdir())) == 2 and oldest.exists()


def test_a_folder_that_cannot_be_made_costs_only_time(folder):
    folder.parent.write_text("a file in the way")
    assert row(Chain(0.1).log(600))[0] > 0


def test_commands_keep_it_unless_told_not_to(folder, tmp_path, monkeypatch, capsys):
    def value(*words):
        assert main([*words, "--data", str(tmp_path / "log.npz"), "--gamma", "0.8", "--json"]) == 0
        return json.loads(capsys.readouterr().out)["estimates"][0]["value"]

    Chain(0.1).log(600).save(tmp_path / "log.npz")
    policy = f"{__name__}:first_action"
    plain = value("evaluate", "--policy", policy, "--no-cache")
    with monkeypatch.context() as patch:
        patch.setenv("IVOPE_NO_CACHE", "1")
        value("select", policy)
    assert not folder.exists()
    assert value("evaluate", "--policy", policy) == plain
    refuse_to_fit(monkeypatch)
    assert value("select", policy) == plain
