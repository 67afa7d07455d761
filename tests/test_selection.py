import json
from dataclasses import replace

import numpy as np
import pytest
import scipy.stats

import ivope
from ivope.cli.main import main
from ivope.ope.choice import episodes_to_tell
from ivope.ope.result import Difference, Estimate, Result
from tests import documents
from tests.problems import always, bandit

LOG = {"rows": 100, "start_states": 100, "return": 10.0, "low": 9.0, "high": 11.0, "bounds": [0, 99]}


def made(leads, error=1.0, reach=0.0, **more):
    """Candidates that lead the log by these amounts."""
    names, half = [f"p{index}" for index in range(len(leads))], 1.96 * error + reach
    rows = [Estimate(name, "auto", 10 + lead) for name, lead in zip(names, leads, strict=True)]
    gains = [
        Difference(name, None, lead, lead - half, lead + half, error) for name, lead in zip(names, leads, strict=True)
    ]
    return Result(0.9, rows, gains, [LOG | {"policies": names}], selected=True, **more)


def words(result):
    return " ".join(str(result).split())


@pytest.mark.parametrize("count", [1, 3, 10])
def test_the_gate_allows_for_the_number_of_candidates(count):
    needed = 2 * scipy.stats.norm.isf(min(0.025, 0.05 / count)) + 0.5 + 3
    for excess in (-0.01, 0.01):
        result = made([needed + excess] + [0] * (count - 1), error=2.0, reach=0.5, margin=3.0)
        assert (result.better, result.passed, result.beats_log) == (excess > 0, ["p0"] * (excess > 0), True)
        assert result.leads[0].low == pytest.approx(3 + excess, abs=1e-3)


def test_an_interval_of_unknown_parts_is_scaled_whole():
    result = made([3.0] * 10, reach=0.5)
    old = replace(result, differences=[replace(gain, standard_error=None) for gain in result.differences])
    assert old.leads[0].low == pytest.approx(3 - 2.46 / 1.96 * scipy.stats.norm.isf(0.005), abs=1e-3)


def test_an_unreliable_candidate_never_passes():
    result = made([9.0])
    flagged = replace(result, estimates=[replace(result.estimates[0], status="unreliable", low=17.0, high=21.0)])
    assert result.better and not flagged.better
    assert "no candidate's estimate is reliable" in words(flagged)


def test_the_lead_is_in_percent_unless_the_baseline_may_be_zero():
    result = made([4.0])
    costs = replace(result, logs=[result.logs[0] | {"return": -8.0, "low": -9.0, "high": -7.0}])
    around_zero = replace(result, logs=[result.logs[0] | {"return": 0.1, "low": -0.9, "high": 1.1}])
    assert [case.leads[0].percent for case in (result, costs, around_zero)] == [40, 50, None]
    assert "+4.00 (+40.0%)" in str(result)


def test_advice_on_logging_would_settle_it_four_times_in_five():
    (lead,) = made([1.5], reach=0.5).leads
    error = 1 / np.sqrt(lead.more_data)
    assert scipy.stats.norm.sf(0.5 + 1.96 * error, 1.5, error) == pytest.approx(0.8, abs=1e-3)
    assert "about 8 times as long" in words(made([1.5], reach=0.5))
    assert "Log episodes of p0 itself" in words(made([1.5], reach=2.0))
    first, second = np.random.default_rng(0).normal(0, 3, (2, 4000, episodes_to_tell(1.0, 3.0)))
    assert np.mean(scipy.stats.ttest_ind(first + 1, second, axis=1).pvalue < 0.05) == pytest.approx(0.8, abs=0.025)


def test_no_worse_is_told_from_unknown_and_the_safe_choice_from_the_best_guess():
    result = documents.selection()
    assert (result.winner, result.best_guess, result.passed) == ("new", "bold", ["new", "twin"])
    assert (result.no_worse, result.unknown, result.tied) == (["twin"], ["bold"], ["twin", "bold"])
    for said in [
        "the episode reward over the first 500 steps",
        "as far as the log shows: twin (at most 13.8 behind).",
        "far better or far worse: bold.",
        "Worse than the winner: deployed.",
        "Best guess: bold",
        "new is the safe choice. To settle it, log about 77 episodes of each",
        "new dr 440.0 425.0 to 455.0 +40.0 (+10.0%) 812",
        "crash (the log) 3.00% 2.90% to 3.10%",
        "north new dr 448.8",
    ]:
        assert said in words(result)


def test_a_one_step_result_names_no_discount_and_each_reason_once():
    rows = [Estimate(name, by, 1.0, why="as logged.") for name in "ab" for by in ("dr", "ips")]
    rows += [Estimate(name, "auto", 1.0, why=f"{name}'s own.") for name in "ab"]
    text = str(Result(0.99, rows, logs=[LOG | {"policies": ["a", "b"], "one_step": True}]))
    assert text.endswith("dr, ips: as logged.\nauto for a: a's own.\nauto for b: b's own.") and "gamma" not in text


def test_the_document_keeps_the_gate_the_outcomes_and_the_segments(tmp_path):
    result = documents.selection()
    result.save(tmp_path / "r.json")
    document = json.loads((tmp_path / "r.json").read_text())
    assert ivope.Result.load(tmp_path / "r.json") == result
    assert (document["horizon"], document["baseline"], document["better"]) == (500, "deployed", True)
    plain = set(document["estimates"][0])
    assert [set(document[rows][0]) ^ plain for rows in ("outcomes", "segments")] == [{"outcome"}, {"segment"}]
    assert set(result.to_frame("outcomes").outcome) == {"crash", "=cost"}


@pytest.fixture(scope="module")
def arms():
    """Four actions, worth exactly 1, 2, 2.02 and 0 in the log. No row holds a fifth."""
    action, noise = np.arange(4000) % 4, np.random.default_rng(0).normal(size=(1000, 4))
    return bandit(action, np.array([1, 2, 2.02, 0])[action] + (noise - noise.mean(0)).ravel(), n_actions=5)


def test_a_baseline_is_a_policy_or_a_name(arms):
    old = always(0)
    results = [
        ivope.select(arms, {"new": always(1)}, baseline=old),
        ivope.select(arms, {"new": always(1), "old": old}, baseline=old),
        ivope.select(arms, {"new": always(1), "old": old}, baseline="old"),
        ivope.select(arms, {"baseline": always(1)}, baseline=old),
    ]
    assert [result.baseline for result in results] == ["baseline", "old", "old", "baseline_1"]
    for result in results:
        (lead,) = result.leads
        assert result.better is True and (lead.value, lead.percent) == pytest.approx((1, 100), rel=0.02)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"margin": float("nan")}, "margin"),
        ({"margin": "5%"}, "margin"),
        ({"baseline": "nwe"}, "one of new"),
        ({"baseline": "new"}, "only policy"),
    ],
)
def test_a_bad_gate_is_refused(arms, options, cause):
    with pytest.raises(ivope.InputError, match=cause):
        ivope.select(arms, {"new": always(1)}, **options)


@pytest.mark.parametrize(
    ("line", "status", "printed"),
    [
        ("arms:a1 --require-better", 0, "logging policy: arms:a1."),
        ("arms:a0 --require-better", 3, "logging policy: none."),
        ("arms:a0", 0, "Winner: arms:a0"),
        ("arms:a1 arms:a3 --baseline arms:a0 --require-better --margin 0.5", 0, "by over 0.5: arms:a1."),
        ("arms:a1 arms:a3 --baseline arms:a0 --require-better --margin 0.95", 3, "by over 0.95: not shown."),
        ("arms:a1 arms:a2 --baseline arms:a1 --require-better", 3, "not shown"),
        ("arms:a1 --baseline arms:a2 --require-better --margin -0.3", 0, "(the baseline)"),
        ("arms:a4 --require-better", 3, "no candidate's estimate is reliable"),
        ("arms:a4 --winner", 3, "arms:a4\n"),
        ("arms:a1 --baseline arms:a2 --require-better --margin -0.3 --winner", 0, "arms:a1\n"),
        ("arms:a0 --require-better --winner", 3, ""),
        ("arms:a1 --baseline gone.zip", 2, ""),
    ],
)
def test_exit_statuses(arms, line, status, printed, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    arms.save("log.npz")
    (tmp_path / "arms.py").write_text("".join(f"a{k} = lambda obs: [{k}] * len(obs)\n" for k in range(5)))
    assert main(["select", *line.split(), "--data", "log.npz"]) == status
    out = capsys.readouterr().out
    assert out == printed if "--winner" in line or not printed else printed in out
