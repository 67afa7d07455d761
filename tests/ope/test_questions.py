"""Horizons, outcomes and segments, against dynamic programming."""

import numpy as np
import pytest

import ivope
from ivope.ope.model.dynamics import Dynamics
from ivope.ope.returns import Return
from tests.problems import EVERY, Chain, always, only, quick


def walk(rows, blur=0.0, seed=0):
    """A walk on 0..4 from 1 or 3. It crashes off the left and succeeds off the right, and each step costs 0.1."""
    rng, records = np.random.default_rng(seed), []
    while len(records) < rows:
        state = start = 1 + 2 * rng.integers(2)
        for step in range(12):
            action = rng.integers(2)
            following = state + 2 * (action ^ (rng.random() < 0.2)) - 1
            end = not 0 <= following <= 4
            records.append((state, action, following, end, step == 11, start))
            if end:
                break
            state = following
    state, action, following, end, cut, start = np.array(records).T
    noise = blur * rng.uniform(-1, 1, len(state) + 1)
    outcomes = {"crash": following < 0}
    reward = (following > 4) - 0.1
    return ivope.Transitions(
        state + noise[:-1],
        action,
        reward,
        following + noise[1:],
        end,
        cut,
        outcomes=outcomes,
        segment=np.where(start == 1, "left", "right"),
    )


def walk_values(chance_right, steps):
    """Each state's return and chance of a crash, `[7, 2]` with the two ends."""
    right, values = 0.8 * chance_right + 0.2 * (1 - chance_right), np.zeros((7, 2))
    for _ in range(steps):
        arriving = values - np.array([0.1, 0])
        arriving[0, 1], arriving[6, 0] = 1, 0.9
        values[1:6] = right * arriving[2:] + (1 - right) * arriving[:5]
    return values


@pytest.mark.parametrize("name", [*EVERY, "tabular"])
def test_a_horizon_reaches_dynamic_programming(name):
    chain = Chain()
    row = only(chain.log(6000, length=10), chain.policy(0.8), horizon=14, estimator=quick(name))
    truth = chain.values(0.8, gamma=1, steps=14)[0]
    assert row.value == pytest.approx(truth, rel=0.08)
    assert row.low <= truth <= row.high and row.status == "ok"


@pytest.mark.parametrize("horizon", [1, 2, 7, 5000])
def test_the_exact_answer_under_any_horizon(horizon):
    step = np.arange(300) % 3
    data = ivope.Transitions(step, np.zeros(300), step, (step + 1) % 3, np.zeros(300), np.arange(300) % 30 == 29)
    for gamma in (1, 0.9):
        wanted = sum(gamma**t * (t % 3) for t in range(horizon))
        assert only(data, always(0), gamma=gamma, horizon=horizon).value == pytest.approx(wanted, rel=1e-4)


@pytest.mark.parametrize(("blur", "estimator"), [(0, "auto"), (0.1, "auto"), (0, "2sls")])
@pytest.mark.parametrize("horizon", [4, None])
def test_outcomes_and_segments(blur, estimator, horizon):
    result = ivope.evaluate(walk(6000, blur), Chain.policy(0.6), gamma=1, horizon=horizon, estimator=estimator)
    truth = walk_values(0.6, horizon or 500)
    (crash,), (left, right) = result.outcomes, result.segments
    assert (crash.outcome, left.segment, right.segment, result.horizon) == ("crash", "left", "right", horizon)
    rows = [*result.estimates, crash, left, right]
    for row, wanted in zip(rows, [*truth[[2, 4]].mean(0), *truth[[2, 4], 0]], strict=True):
        assert row.value == pytest.approx(wanted, abs=0.08)
        assert row.low - 0.01 <= wanted <= row.high + 0.01 and row.high - row.low < 0.3
    assert crash.diagnostics["chance"] and 0 <= crash.low <= crash.high <= 1


def test_the_policy_never_sees_a_clock():
    def policy(obs):
        assert obs.shape[1:] == (1,)
        return np.ones(len(obs))

    result = ivope.evaluate(Chain(0.1).log(1000), policy, horizon=5, estimator="kiv")
    assert result.estimates[0].value is not None
    assert result.q()(np.zeros((3, 1))).shape == (3, 2)


def test_an_undiscounted_policy_that_never_ends_is_flagged():
    action = np.arange(400) % 2
    data = ivope.Transitions(np.zeros(400), action, np.ones(400), np.zeros(400), action == 1)
    forever, once = ivope.evaluate(data, [always(0), always(1)], gamma=1).estimates
    assert any("Endless" in flag for flag in forever.flags)
    assert (once.value, once.status) == (pytest.approx(1), "ok")


def test_a_time_limit_names_the_option():
    assert "--horizon 20" in " ".join(ivope.evaluate(Chain().log(400), always(1)).notes)
    assert "--horizon" not in " ".join(ivope.evaluate(Chain().log(400), always(1), horizon=20).notes)


@pytest.mark.parametrize("horizon", [0, 2.5, True, 10**9])
def test_a_bad_horizon(horizon):
    with pytest.raises(ivope.InputError, match="horizon is"):
        ivope.evaluate(Chain().log(100), always(0), horizon=horizon)


@pytest.mark.parametrize("seed", range(5))
def test_likely_bounds_are_those_of_the_best_and_worst_episodes(seed):
    rng = np.random.default_rng(seed)
    reward, ended, returns = rng.normal(size=6), np.arange(6) < 3, Return(rng.choice([1, 0.8]), 6)
    totals = [0.0] + [step * returns.steps for step in reward[3:]]
    totals += [
        step * returns.discounted(t) + returns.gamma**t * end
        for t in range(6)
        for step in [0, *reward[3:]]
        for end in reward[:3]
    ]
    assert returns.likely_bounds(reward, ended) == pytest.approx((min(totals), max(totals)))


def test_a_prepared_log_is_learned_once_and_gives_the_same_answers(monkeypatch):
    fits, fit = [], Dynamics.fit
    monkeypatch.setattr(Dynamics, "fit", lambda *arguments: fits.append(1) or fit(*arguments))
    data = Chain(0.1).log(400)
    prepared = ivope.prepare(data)
    only(prepared, always(0), gamma=0.5)
    again = only(prepared, always(1), gamma=0.5)
    assert len(fits) == 1
    assert again.value == only(data, always(1), gamma=0.5).value
