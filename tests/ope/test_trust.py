"""Intervals, diagnostics and selection."""

import numpy as np
import pytest

import ivope
from ivope.bench.families import load_family
from ivope.bench.gym_cases import load_case
from ivope.ope.result import Estimate, Result
from ivope.ope.trust import reference
from ivope.ope.trust.model_check import ModelCheck
from tests.problems import EVERY, Chain, Regulator, always, bandit, only, quick

CHAIN = Chain()


def test_intervals_hold_their_share_of_truths():
    truth = {"a": CHAIN.values(0.9)[0], "b": CHAIN.values(0.8)[0], None: CHAIN.values(0.5)[0]}
    held, errors, widths = [], [], []
    for seed in range(100):
        data = CHAIN.log(4000, seed, length=50)
        result = ivope.evaluate(data, {"a": CHAIN.policy(0.9), "b": CHAIN.policy(0.8)}, gamma=0.9)
        row, gap, gain = result.estimates[0], result.difference("a", "b"), result.difference("a")
        wanted = zip((row, gap, gain), (truth["a"], truth["a"] - truth["b"], truth["a"] - truth[None]), strict=True)
        held.append([found.low <= value <= found.high for found, value in wanted])
        errors.append(row.value - truth["a"])
        widths.append([found.high - found.low for found in (row, gap)])
    assert (np.mean(held, 0) >= 0.89).all()
    value_width, gap_width = np.median(widths, 0)
    assert value_width < 5 * np.sqrt(np.mean(np.square(errors)))
    assert gap_width < 0.4 * value_width  # the two policies share their data


def test_auto_on_a_smooth_problem_is_narrow_and_right():
    task = Regulator()
    result = ivope.select(
        task.log(10_000), {"idle": lambda obs: 0 * obs, "firm": lambda obs: -0.6 * obs}, gamma=task.gamma
    )
    for row, gain in zip(result.estimates, (0, 0.6), strict=True):
        assert row.low <= task.value(gain) <= row.high < row.low + 0.4
        assert (row.interval, row.status) == ("total", "ok") and row.chosen and row.why
    assert (result.winner, result.tied, result.beats_log) == ("firm", [], True)


def test_a_policy_that_keeps_bumping_where_the_logger_seldom_tries():
    case = load_family("doors", 110)
    hurried, careful = (only(case.data, case.policies[name], gamma=case.gamma) for name in ("hurried", "narrow_door"))
    assert hurried.low < case.truth["hurried"] < hurried.high
    assert careful.high - careful.low < 0.3


def test_a_gap_between_the_routes_that_the_check_cannot_settle_widens_both_sides(monkeypatch):
    values, terms = reference.member_values, ModelCheck.terms
    monkeypatch.setattr(reference, "member_values", lambda *given: values(*given) - 1)
    # As when a model's rollouts leave the logged states, and the weights that stand for them are wild.
    monkeypatch.setattr(ModelCheck, "terms", lambda *given: (0.0, 1e4 * terms(*given)[1]))
    task = Regulator()
    row = only(task.log(2000), lambda obs: -0.6 * obs, gamma=task.gamma)
    assert row.diagnostics["model_free_share"] > 0.99
    assert row.high - row.value > 0.8 and row.value - row.low > 0.8


@pytest.mark.parametrize("name", EVERY)
@pytest.mark.parametrize("blur", [0, 0.1])
def test_an_action_that_the_log_never_holds(name, blur):
    row = only(Chain(blur).log(600, chance_right=0), always(1), gamma=0.9, estimator=quick(name))
    assert row.status == "unreliable"
    assert any("action 1" in flag and "never" in flag for flag in row.flags)
    assert row.low is None or row.high - row.low == pytest.approx(
        10 * Chain(blur).log(600, chance_right=0).reward.max()
    )


@pytest.mark.parametrize("name", ["2sls", "auto"])
def test_an_action_that_the_log_holds_only_elsewhere(name):
    obs = np.random.default_rng(0).normal(size=(4000, 2))
    data = bandit(obs[:, 0] > 0, obs[:, 1] > 0, obs)
    same, opposite = ivope.evaluate(data, [lambda o: o[:, 0] > 0, lambda o: o[:, 0] < 0], estimator=name).estimates
    assert (same.status, opposite.status) == ("ok", "unreliable")
    assert opposite.low == 0 and opposite.high == 1 and any("in such states" in flag for flag in opposite.flags)


@pytest.mark.parametrize("name", ["kiv", "auto"])
def test_continuous_actions_that_the_log_lacks(name):
    task = Regulator()
    row = only(task.log(3000, spread=0.05), lambda obs: -1.2 * obs, gamma=task.gamma, estimator=name)
    assert row.status == "unreliable" and any("support" in flag for flag in row.flags)
    assert row.low <= task.value(1.2) <= row.high


def test_a_rare_unlogged_action_widens_the_interval_by_its_chance():
    data = bandit(np.zeros(1000), np.ones(1000), n_actions=2)
    row = only(data, Chain.policy(0.1), gamma=0)
    assert (row.status, row.low, row.high) == ("unreliable", pytest.approx(0.9, abs=1e-4), 1)


def test_weak_instruments():
    rng = np.random.default_rng(0)
    action = np.arange(3000) < 6
    row = only(bandit(action, rng.normal(size=3000), rng.normal(size=(3000, 1))), always(1), estimator="2sls")
    assert any("rests on the equivalent of" in flag for flag in row.flags)


def test_no_convergence():
    row = only(Chain(0.1).log(2000), always(1), estimator=ivope.Pairwise(epochs=1))
    assert any("No convergence" in flag for flag in row.flags)


def test_too_few_start_states():
    data = Regulator().log(600, length=200)
    assert any(
        "Too few start states" in flag for flag in only(data, lambda obs: 0 * obs, gamma=0.8, estimator="kiv").flags
    )


def test_rows_out_of_order_are_not_trusted():
    data, order = CHAIN.log(2000), np.random.default_rng(0).permutation(2000)
    shuffled = ivope.Transitions(
        *(c[order] for c in (data.obs, data.action, data.reward, data.next_obs, data.terminated))
    )
    row = only(shuffled, always(1), gamma=0.9)
    assert (row.status, row.low, row.high) == ("unreliable", 0, pytest.approx(10))


def test_select_passes_over_a_high_unsupported_estimate():
    # Unlogged actions are valued at the log's level, which here is above the supported candidate's.
    data = bandit(np.arange(1000) % 2, 1.0 + 8 * (np.arange(1000) % 2))
    result = ivope.select(data, {"unknown": always(2), "modest": always(0)})
    unknown, modest = result.estimates
    assert unknown.value > modest.value
    assert (result.winner, result.tied, result.beats_log) == ("modest", ["unknown"], False)


def test_select_ties_what_it_cannot_tell_apart():
    action, noise = np.arange(3000) % 3, np.random.default_rng(0).normal(size=(1000, 3))
    result = ivope.select(
        bandit(action, np.array([1, 1.02, 0])[action] + (noise - noise.mean(0)).ravel()),
        {str(a): always(a) for a in range(3)},
    )
    assert {result.winner, *result.tied} == {"0", "1"} and result.beats_log


def test_ranking_puts_unreliable_rows_at_their_low_end():
    rows = [
        Estimate("failed", "e", None, status="failed"),
        Estimate("no interval", "e", 99, status="unreliable"),
        Estimate("wide", "e", 90, 10, 100, status="unreliable"),
        Estimate("sound", "e", 50, 5, 60),
    ]
    assert Result(0.99, rows).ranking == ["sound", "wide", "no interval", "failed"]


def test_thinly_logged_cells_widen_the_interval():
    # The careful policy leans on actions that this log took once or twice, and whose outcomes are random.
    cases = [load_case("FrozenLake-v1", 20_000, seed, "poor") for seed in range(100, 110)]
    rows = [only(case.data, case.policies["careful"]) for case in cases]
    assert sum(row.low <= cases[0].truth["careful"] <= row.high for row in rows) >= 8


def test_a_policy_that_leaves_the_log_only_late_is_still_covered():
    # Past x = 1 the episode ends, which this log never shows. The policy drifts there after 24 steps.
    rng, x, rows = np.random.default_rng(0), np.zeros(300), []
    for step in range(20):
        action = np.where(rng.random(300) < 0.1, x < 0, rng.random(300) < np.clip(0.5 - x * 0.6, 0, 1))
        following = x + np.where(action, 0.042, -0.042) + rng.normal(0, 0.003, 300)
        rows.append((x, action, np.ones(300), following, np.zeros(300), np.full(300, step == 19), np.arange(300)))
        x = following
    data = ivope.Transitions(*map(np.concatenate, zip(*rows, strict=True)))
    assert np.abs(data.next_obs).max() < 1
    row = only(data, always(1), gamma=0.84)
    assert row.low <= (1 - 0.84**24) / 0.16 <= row.high


def test_one_action_that_is_better_everywhere_is_not_taken_for_luck():
    for seed in range(20):
        rng = np.random.default_rng(seed)
        state, action = rng.integers(5, size=(2, 6000, 1)), rng.integers(11, size=6000)
        reward = rng.normal(0.26 * (action == 1))  # six standard errors
        data = ivope.Transitions(state[0], action, reward, state[1], np.zeros(6000, bool), np.ones(6000, bool))
        row = only(data, always(1), gamma=0.1)
        assert row.value == pytest.approx(reward[action == 1].mean() / 0.9, abs=0.02) and row.low > 0


@pytest.mark.parametrize("seed", [2, 105])
def test_an_action_is_not_carried_past_the_last_state_where_it_was_logged(seed):
    case = load_family("press", seed)
    row = only(case.data, case.policies["run_longer"], gamma=case.gamma)
    assert row.status == "unreliable" and row.low <= case.truth["run_longer"] <= row.high
