"""Users' estimators go wherever a name does."""

import numpy as np
import pytest

import ivope
from ivope.cli.main import main
from tests.problems import Chain, always, bandit, only

DATA = bandit(np.arange(400) % 2, np.arange(400) % 2, outcomes={"cost": np.full(400, 3.0)})


def matched(data, policy, *, gamma, horizon):
    return np.average(data.reward, weights=policy(data.obs)[np.arange(len(data)), data.action])


class Counting:
    name = "counting"

    def __init__(self):
        self.passes = 0

    def find(self, studies):
        def mean():
            self.passes += 1
            return studies[0].data.reward.mean()

        return [study.shared.once("mean", mean) for study in studies]


def test_a_function_runs_under_its_name_and_is_checked():
    result = ivope.evaluate(DATA, Chain.policy(0.7), estimator=matched)
    (row,), (cost,) = result.estimates, result.outcomes
    assert (row.estimator, row.value, row.status) == ("matched", pytest.approx(0.7), "ok")
    assert row.low <= 0.7 <= row.high and cost.value == pytest.approx(3)


def test_a_function_is_told_what_to_estimate():
    row = only(
        Chain().log(400), always(1), horizon=6, estimator=lambda data, policy, *, gamma, horizon: gamma / horizon
    )
    assert row.value == pytest.approx(1 / 6)


@pytest.mark.parametrize(("answer", "status"), [((0.68, 0.6, 0.72), "ok"), ((0.2, 0.15, 0.3), "unreliable")])
def test_a_functions_own_interval_is_kept(answer, status):
    row = only(DATA, Chain.policy(0.7), estimator=lambda data, policy, *, gamma, horizon: answer)
    assert ((row.value, row.low, row.high), row.status) == (pytest.approx(answer), status)


def test_an_evaluator_shares_work_and_its_wrong_answer_is_flagged():
    method = Counting()
    assert isinstance(method, ivope.Evaluator)
    data = bandit(DATA.action, DATA.reward)
    even, keen = ivope.evaluate(data, [Chain.policy(0.5), always(1)], estimator=method).estimates
    assert (method.passes, even.status, keen.status) == (1, "ok", "unreliable")
    assert keen.low <= 0.5 and keen.high == 1 and any("held-out check" in flag for flag in keen.flags)


@pytest.mark.parametrize(
    ("estimator", "message"),
    [
        (lambda data, policy: 1.0, r"must take \(data, policy"),
        (lambda data, policy, *, gamma, horizon: "one", "return a number"),
        (lambda data, policy, *, gamma, horizon: (1, 2, 3), "low <= value"),
        ("no_such_module:f", "cannot import"),
    ],
)
def test_a_bad_estimator(estimator, message):
    with pytest.raises(ivope.InputError, match=message):
        ivope.evaluate(DATA, always(1), estimator=estimator)


def test_a_policy_that_raises_partway_costs_only_its_own_row():
    calls = []

    def fragile(obs):
        calls.append(1)
        if len(calls) > 2:
            raise OSError("the server went away")
        return np.ones(len(obs))

    lost, kept = ivope.evaluate(Chain().log(2000), [fragile, always(1)], gamma=0.9).estimates
    assert (lost.status, kept.status) == ("failed", "ok") and "went away" in lost.flags[0]


def test_on_the_command_line(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    DATA.save("log.npz")
    source = "def second(obs):\n    return 1 + 0 * obs[:, 0]\n\n"
    source += "def best(data, policy, *, gamma, horizon):\n    return data.reward.max()\n"
    (tmp_path / "research.py").write_text(source)
    assert (
        main(["evaluate", "--data", "log.npz", "--policy", "research:second", "--estimator", "research:best", "--json"])
        == 0
    )
    assert '"estimator": "best"' in capsys.readouterr().out
