import numpy as np
import pytest

from ivope import InputError, Transitions
from ivope.ope.data import log_return as own
from ivope.ope.returns import Return


def log_return(data, gamma=None, horizon=None, **options):
    return own.log_return(data, Return.of(gamma, horizon), **options)


def episodes(lengths, ended, reward=lambda step: np.ones(len(step)), **extras):
    step = np.concatenate([np.arange(length) for length in lengths])
    last, obs = np.roll(step == 0, -1), np.c_[np.repeat(np.arange(len(lengths)), lengths), step]
    return Transitions(
        obs, step * 0, reward(step), obs + np.array([0, 1]), last & np.repeat(ended, lengths), last, **extras
    )


def test_closed_forms():
    assert log_return(episodes([50], [False]), 0.99).value == pytest.approx(100)
    assert log_return(episodes([5] * 9, [False] * 9), 0.9).value == pytest.approx(10)
    assert log_return(episodes([5] * 9, [False] * 9), 0.9).standard_error == pytest.approx(0, abs=1e-9)
    assert log_return(episodes([5] * 9, [True] * 9), 0.9).value == pytest.approx(4.0951)
    assert log_return(episodes([5] * 9, [True] * 9), 0.0).value == 1
    with pytest.raises(InputError, match="gamma"):
        log_return(episodes([5], [False]), 1.0)


def test_whole_episodes_give_the_plain_mean_and_its_error():
    rng = np.random.default_rng(0)
    data = episodes(rng.integers(1, 20, 30), [True] * 30, lambda step: rng.normal(size=len(step)))
    returns = np.bincount(data.episode_index, data.reward * 0.9 ** data.obs[:, 1])
    result = log_return(data, 0.9)
    assert result.value == pytest.approx(returns.mean())
    assert result.standard_error == pytest.approx(returns.std(ddof=1) / 30**0.5)
    assert result.influence.sum() == pytest.approx(0, abs=1e-12)
    assert result.episode_ids.tolist() == list(range(30))

    order = np.argsort(data.obs[:, 1], kind="stable")
    columns = (getattr(data, name)[order] for name in ("obs", "action", "reward", "next_obs", "terminated"))
    weight = 1e9 * rng.random(30)
    mixed = Transitions(*columns, episode=data.episode_index[order], weight=weight[data.episode_index[order]])
    assert log_return(mixed, 0.9).value == pytest.approx(np.average(returns, weights=weight))


def test_intervals_cover_when_most_episodes_are_cut_short():
    rng, truth, scores = np.random.default_rng(1), 1 / (1 - 0.99 * 0.98), []
    for _ in range(200):
        life, limit = rng.geometric(0.02, 150), rng.integers(10, 30, 150)
        result = log_return(
            episodes(np.minimum(life, limit), life <= limit, lambda step: rng.normal(1, 1, len(step))), 0.99
        )
        scores.append((result.value - truth) / result.standard_error)
    assert np.mean(np.abs(scores) < 1.96) > 0.9
    assert 0.8 < np.std(scores) < 1.2


def test_a_trend_at_the_cut_widens_the_error():
    result = log_return(episodes([20] * 10, [False] * 10, lambda step: step * 1.0), 0.9)
    assert 0.2 < abs(result.value - 0.9 / 0.1**2) / result.standard_error < 2


def test_only_runs_from_start_states_count():
    data = episodes([3, 1, 2], [True] * 3, initial_obs=[[0, 0], [2, 0]])
    assert log_return(data, 0.5).value == pytest.approx((1.75 + 1.5) / 2)
    assert log_return(data, 0.5).episode_ids.tolist() == [0, 2]
    assert log_return(episodes([3, 2], [True] * 2, initial_obs=[[9, 9]]), 0.5) is None
    obs = np.random.default_rng(0).permutation(50)
    assert log_return(Transitions(obs, obs * 0, obs, obs + 1, obs == 49, initial_obs=[0]), 0.5) is None


def test_a_horizon_within_or_past_the_records():
    counting = episodes([5] * 9, [False] * 9, lambda step: step + 1.0)
    assert log_return(counting, horizon=3).value == pytest.approx(6)
    assert log_return(counting, horizon=5).standard_error == pytest.approx(0, abs=1e-9)
    assert log_return(counting, 0.5, horizon=2).value == pytest.approx(2)
    assert log_return(episodes([5] * 9, [False] * 9), horizon=500).value == pytest.approx(500)
    assert log_return(episodes([2, 6], [True] * 2), 1.0).value == pytest.approx(4)


@pytest.mark.parametrize(("horizon", "truth"), [(60, (1 - 0.95**60) / 0.05), (None, 20)])
def test_undiscounted_intervals_cover_past_the_longest_record(horizon, truth):
    rng, scores = np.random.default_rng(2), []
    for _ in range(150):
        life = rng.geometric(0.05, 300)
        result = log_return(episodes(np.minimum(life, 20), life <= 20), 1.0, horizon)
        scores.append((result.value - truth) / result.standard_error)
    assert np.mean(np.abs(scores) < 1.96) > 0.9
    assert 0.75 < np.std(scores) < 1.2


def test_any_signal_on_any_episodes():
    data = episodes([2, 4, 4, 3], [True, False, False, True])
    crashes = data.terminated * 1.0
    assert log_return(data, horizon=4, values=crashes).value == pytest.approx(0.5)
    assert log_return(data, horizon=4, episodes=np.array([0, 3])).value == pytest.approx(2.5)
    assert data.time_limit == 4
