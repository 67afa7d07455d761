"""Kinds of problem on which a smooth model alone is confidently wrong. Truths are closed forms or rollouts."""

import numpy as np
import pytest

import ivope
from ivope.ope.tails import reach
from ivope.ope.trust.routes import Route, mixed
from tests.problems import always, only


def recorded(start, step, behave, episodes, length, seed=0):
    rng = np.random.default_rng(seed)
    state, ids, rows = start(episodes, rng), np.arange(episodes), []
    for t in range(length):
        action = behave(state, rng)
        after, reward, end = step(state, action, rng)
        end = np.broadcast_to(end, len(state))
        rows.append((state, action, reward, after, end, ~end & (t == length - 1), ids))
        state, ids = after[~end], ids[~end]
    return ivope.Transitions(*map(np.concatenate, zip(*rows, strict=True)))


def rolled(start, step, policy, gamma, episodes=4000):
    data = recorded(start, step, lambda state, rng: policy(state), episodes, round(8 / (1 - gamma)), seed=99)
    order = np.argsort(data.episode, kind="stable")
    ids = data.episode[order]
    return float(gamma ** (np.arange(len(ids)) - np.searchsorted(ids, ids)) @ data.reward[order] / episodes)


def normal(count, rng):
    return rng.normal(size=(count, 1))


def coin(state, rng):
    return rng.integers(2, size=len(state))


def drift(state, action, rng):
    return 0.8 * state[:, :1] + 0.3 * (2 * action[:, None] - 1) + 0.3 * normal(len(state), rng)


def centre(obs):
    return 1 * (obs[:, 0] < 0)


def holds(row, truth, widest):
    return row.status == "ok" and row.low <= truth <= row.high and row.high - row.low < widest


def test_a_policy_does_not_walk_through_a_wall():
    def start(count, rng):
        return rng.random((count, 2)) * [0.4, 1]

    def step(state, action, rng):
        after = (state + 0.12 * np.array([[1, 0], [0, 1], [0, -1]])[action] + rng.normal(0, 0.01, state.shape)).clip(
            0, 1
        )
        hit = (state[:, 0] < 0.5) & (after[:, 0] >= 0.5) & (state[:, 1] < 0.7)
        after[hit] = state[hit]
        return after, 1.0 * (after[:, 0] > 0.8), after[:, 0] > 0.8

    policies = {"straight": lambda obs: np.zeros(len(obs), int), "door": lambda obs: 1 * (obs[:, 1] < 0.8)}
    data = recorded(start, step, lambda state, rng: rng.integers(3, size=len(state)), 250, 40)
    result = ivope.select(data, policies, gamma=0.95)
    assert result.winner == "door"

    def logged(count, rng):
        return np.resize(data.start_obs, (count, 2))

    for row in result.estimates:
        assert holds(row, rolled(logged, step, policies[row.policy], 0.95), 0.25)


def test_the_one_column_that_matters_among_eighty_is_kept():
    def start(count, rng):
        return rng.normal(size=(count, 80)) * np.r_[0.5, np.full(79, 5)]

    def step(state, action, rng):
        return (
            np.c_[drift(state, action, rng), 5 * rng.normal(size=(len(state), state.shape[1] - 1))],
            -(state[:, 0] ** 2),
            False,
        )

    row = only(recorded(start, step, coin, 100, 40), centre, gamma=0.8)
    assert holds(row, rolled(lambda count, rng: 0.5 * normal(count, rng), step, centre, 0.8), 0.3)


def test_a_skewed_state():
    def start(count, rng):
        return np.exp(2 * normal(count, rng))

    def step(state, action, rng):
        return (
            state**0.9 * np.exp(0.2 * (2 * action[:, None] - 1) + 0.8 * normal(len(state), rng)),
            state[:, 0] > 1,
            False,
        )

    assert holds(
        only(recorded(start, step, coin, 150, 30), always(1), gamma=0.8), rolled(start, step, always(1), 0.8), 0.9
    )


def test_visits_past_the_last_logged_clock_are_flagged():
    def step(state, action, rng):
        return np.c_[drift(state, action, rng), state[:, 1] + 1], np.exp(-state[:, 1] / 20), False

    data = recorded(lambda count, rng: np.c_[normal(count, rng), np.zeros(count)], step, coin, 200, 10)
    row = only(data, centre, gamma=0.95)
    assert any("support" in flag for flag in row.flags) and row.low <= 1 / (1 - 0.95 * np.exp(-0.05)) <= row.high


def test_a_deterministic_logger_cannot_show_what_another_action_does():
    def step(state, action, rng):
        return 0.9 * state + 0.5 * action + 0.5 * normal(len(state), rng), 2 * action[:, 0] - state[:, 0] ** 2, False

    data = recorded(normal, step, lambda state, rng: -np.tanh(3 * state), 100, 20)
    same, biased = ivope.evaluate(
        data, [lambda s: -np.tanh(3 * s), lambda s: 0.1 - np.tanh(3 * s)], gamma=0.8
    ).estimates
    assert same.status == "ok" and any("support" in flag for flag in biased.flags)


@pytest.mark.parametrize(("shown", "flagged"), [(1, True), (2, False)])
def test_a_hidden_speed_is_flagged(shown, flagged):
    def step(state, action, rng):
        speed = 0.8 * state[:, 1:] + 0.2 * (2 * action[:, None] - 1) + 0.05 * normal(len(state), rng)
        return np.c_[0.8 * state[:, :1] + state[:, 1:], speed], state[:, 0], False

    full = recorded(lambda count, rng: rng.normal(0, 0.2, (count, 2)), step, coin, 150, 20)
    columns = full.obs[:, :shown], full.action, full.reward, full.next_obs[:, :shown], full.terminated, full.truncated
    row = only(ivope.Transitions(*columns, full.episode), lambda obs: np.tile([0.3, 0.7], (len(obs), 1)), gamma=0.8)
    assert any("not Markov" in flag for flag in row.flags) == flagged


def noise_log(seed, rows=6000):
    """Forty states and four actions that change nothing, so every policy is worth 0."""
    rng = np.random.default_rng(seed)
    state, ends = rng.integers(40, size=rows + 1), np.arange(rows) % 30 == 29
    return ivope.Transitions(state[:-1], rng.integers(4, size=rows), rng.normal(size=rows), state[1:], 0 * ends, ends)


def test_a_policy_fitted_on_a_finite_log_gets_no_credit_for_noise():
    found = []
    for seed in range(20):
        data, other = noise_log(seed), noise_log(seed + 100)
        tables = (np.bincount(own.obs * 4 + own.action, own.reward).reshape(40, 4).argmax(1) for own in (data, other))
        result = ivope.select(data, {name: table.take for name, table in zip("ab", tables, strict=True)}, gamma=0.9)
        fitted, fair = result.estimates
        found.append(
            [fitted.low <= 0 <= fitted.high, fair.low <= 0 <= fair.high, "noise" in fitted.why, "noise" in fair.why]
        )
    assert (np.mean(found, 0)[:3] >= 0.85).all() and not np.any(found, 0)[3]


def test_a_policy_that_memorised_a_continuous_log_gets_no_credit_for_noise():
    def step(state, action, rng):
        return rng.normal(size=state.shape), rng.normal(size=len(state)), False

    data = recorded(lambda count, rng: rng.normal(size=(count, 2)), step, coin, 150, 20)
    from sklearn.neighbors import KNeighborsRegressor

    memory = KNeighborsRegressor(5).fit(data.obs, data.reward * (2 * data.action - 1))
    result = ivope.select(data, lambda obs: memory.predict(obs) > 0, gamma=0.8, estimator=["auto", "kiv"])
    assert all(row.low <= 0 <= row.high for row in result.estimates)
    assert abs(result.estimates[0].value) < 0.4 and not result.beats_log


def test_the_best_rule_in_a_deterministic_log_is_not_taken_for_a_fitted_one():
    def step(state, action, rng):
        after = np.minimum(state + (action == state[:, 0] % 4)[:, None], 5)
        return after, 1.0 * (after[:, 0] == 5), after[:, 0] == 5

    data = recorded(
        lambda count, rng: np.zeros((count, 1), int), step, lambda s, rng: rng.integers(4, size=len(s)), 200, 30
    )
    row = only(data, lambda obs: obs[:, 0] % 4, gamma=0.9)
    assert row.value == pytest.approx(0.9**4) and "noise" not in row.why


def test_an_interval_over_much_of_the_range_is_never_ok():
    state = np.random.default_rng(0).integers(2, size=41)
    data = ivope.Transitions(state[:-1], np.zeros(40), (np.arange(40) % 8 == 3), state[1:], np.arange(40) % 4 == 3)
    assert any("Too uncertain" in flag for flag in only(data, always(0)).flags)


def test_the_output_says_how_rare_an_event_could_be_missed():
    data = ivope.Transitions(np.zeros(3000), np.zeros(3000), np.ones(3000), np.zeros(3000), np.zeros(3000))
    assert "rarer than 1 in 1,000 " in " ".join(ivope.evaluate(data, always(0)).notes)


@pytest.mark.parametrize("draw", ["lognormal", "rare"])
def test_skewed_means_are_covered(draw):
    rng, held = np.random.default_rng(0), []
    for _ in range(400):
        values, mean = (
            (rng.lognormal(0, 2, 1000), np.exp(2)) if draw == "lognormal" else (rng.random(1000) < 0.004, 0.004)
        )
        influence = (values - values.mean()) / 1000
        (down, up), margin, error = reach(influence), 1.96 * np.linalg.norm(influence), mean - values.mean()
        held.append([-margin - down <= error <= margin + up, abs(error) <= margin])
    allowed, plain = np.mean(held, 0)
    assert allowed > 0.94 > plain


def test_routes_mix_by_their_errors_and_an_unsettled_gap_stays():
    first, second = Route(0.0, np.array([1.0, 0]), 0.0), Route(1.0, np.array([0, 2.0]), 0.0)
    mix, share = mixed(first, second)
    assert (share, mix.deviation, mix.bias) == (pytest.approx(0.2), pytest.approx(0.8**0.5), 0)
    far, _ = mixed(Route(0.0, np.zeros(2), 0.1), Route(10.0, np.zeros(2), 0.1))
    assert far.value == pytest.approx(5) and far.bias > 3
