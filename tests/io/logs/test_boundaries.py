"""End flags that disagree with the rows, and records that stop while the episode goes on."""

import gymnasium as gym
import numpy as np
import pandas as pd
import pytest

from ivope import InputError, Transitions, load
from ivope.ope.data.log_return import log_return
from ivope.ope.returns import Return

FIELDS = ("obs", "action", "reward", "next_obs", "terminated", "truncated")


def walks(episodes=100, length=30, goal=10):
    """A walk that drifts from 0 to `goal`, as D4RL stores it but with no flags."""
    rng, place = np.random.default_rng(0), np.zeros(episodes, int)
    rows = []
    for _ in range(length):
        action = (rng.random(episodes) < 0.8).astype(int)
        rows.append((place, action, place := np.clip(place + 2 * action - 1, 0, goal)))
    obs, action, after = (np.array(column).T.ravel() for column in zip(*rows, strict=True))
    log = {"obs": obs, "action": action, "reward": obs / goal, "terminals": np.zeros(len(obs), bool)}
    return log, after, np.arange(len(obs)) % length == length - 1


def assert_same(found, expected):
    for name in FIELDS:
        np.testing.assert_array_equal(getattr(found, name), getattr(expected, name), err_msg=name)


def test_resets_with_no_flag():
    log, _, ends = walks()
    with pytest.raises(InputError, match="--time-limit 30"):
        load(log)
    assert_same(load(log, time_limit=30), load(log | {"timeouts": ends}))
    assert len(load(log, as_flagged=True).start_obs) == 1
    hours = np.c_[np.arange(3000) % 24, np.random.default_rng(0).normal(size=3000).cumsum()]
    assert len(load(log | {"obs": hours}).start_obs) == 1


@pytest.mark.parametrize("offset", [-1, 1])
@pytest.mark.parametrize("flag", ["timeouts", "terminals"])
@pytest.mark.parametrize("has_next", [False, True])
def test_flags_one_row_out(offset, flag, has_next):
    log, after, ends = walks()
    log |= {"next_obs": after} if has_next else {}
    ends[-1] = False
    assert_same(load(log | {flag: np.roll(ends, offset)}), load(log | {flag: ends}))


@pytest.mark.parametrize("marks", ["timeouts", "episode", "time_limit"])
def test_a_walk_that_goes_on_at_the_goal(marks):
    log, after, ends = walks(length=40)
    log |= {"terminals": after == 10}
    if marks == "time_limit":
        with pytest.raises(InputError, match="go on at the goal"):
            load(log)
    extra = {"timeouts": {"timeouts": ends}, "episode": {"episode": np.arange(4000) // 40}}.get(marks, {})
    data = load(log | extra, time_limit=None if extra else 40)
    arrivals = (after == 10).reshape(100, 40)
    assert data.start_obs.tolist() == [0] * 100
    assert data.runs.lengths.tolist() == np.where(arrivals.any(1), arrivals.argmax(1) + 1, 40).tolist()


def recorded(name, mode, steps=1200, **settings):
    env = gym.vector.SyncVectorEnv([lambda: gym.make(name, **settings)], autoreset_mode=mode)
    env.action_space.seed(0)
    (obs, _), rows = env.reset(seed=0), []
    for _ in range(steps):
        after, *outcome, _ = env.step(action := env.action_space.sample())
        rows.append([part[0] for part in (obs, action, outcome[0], after, *outcome[1:])])
        obs = after
    return dict(zip(FIELDS, map(np.array, zip(*rows, strict=True)), strict=True))


@pytest.mark.parametrize("name", ["CartPole-v1", "FrozenLake-v1", "Pendulum-v1"])
def test_the_reset_step_of_a_vector_environment(name):
    log = recorded(name, "NextStep", max_episode_steps=30)
    real = ~np.r_[False, (log["terminated"] | log["truncated"])[:-1]]
    expected = Transitions(**{field: values[real] for field, values in log.items()})
    for source in (log, Transitions(**log)):
        assert_same(load(source), expected)
    assert len(load(load(log, as_flagged=True))) == 1200
    assert len(load(recorded(name, "SameStep", max_episode_steps=30))) == 1200


def test_the_reset_step_with_no_next_observations():
    log = recorded("CartPole-v1", "NextStep")
    del log["next_obs"]
    assert load(log).reward.tolist() == [1] * int(log["reward"].sum())


@pytest.mark.parametrize(("name", "limit"), [("Acrobot-v1", 60), ("FrozenLake-v1", 6), ("Taxi-v4", 50)])
def test_resets_that_move_no_further_than_a_step(name, limit):
    log = recorded(name, "SameStep", 3000, max_episode_steps=limit)
    del log["next_obs"]
    flags = {flag: np.r_[log.pop(flag)[:-1], False] for flag in ("terminated", "truncated")}
    assert_same(load(log | {flag: np.roll(ends, 1) for flag, ends in flags.items()}), load(log | flags))
    if name != "FrozenLake-v1":
        with pytest.raises(InputError, match=f"--time-limit {limit}"):
            load(log | {"terminated": flags["terminated"]})


def test_ends_that_always_come_from_the_first_rows_state_stay():
    rng = np.random.default_rng(0)
    obs = np.r_[1, rng.integers(2, size=999)]
    log = {"obs": obs, "action": obs * 0, "reward": obs * 0, "terminated": (obs == 1) & (rng.random(1000) < 0.3)}
    np.testing.assert_array_equal(load(log).terminated, log["terminated"])


def test_pieces_with_no_reward_keep_their_rows():
    log, after, _ = walks(1, 600, goal=1000)
    assert len(load(log | {"next_obs": after, "reward": after * 0, "timeouts": np.arange(600) % 20 == 19})) == 600


@pytest.mark.parametrize("most", [2, 5])
def test_customers_still_active_at_the_export(most):
    rng = np.random.default_rng(0)
    life = rng.geometric(0.1, 4000)
    user = np.repeat(np.arange(4000), np.minimum(life, most))
    table = pd.DataFrame({"episode": user, "city": np.array(list("abc"))[user % 3], "reward": 1.0})
    step = table.groupby("episode").cumcount()
    table = table.assign(action=rng.integers(2, size=len(user)), terminated=step + 1 == life[user])
    table = table.assign(spend=rng.normal(size=4000)[user] * 10 + step + table.groupby("episode").action.cumsum())
    data = load(table.assign(spend=table.spend - table.action), obs=["city", "spend"])
    own = log_return(data, Return(0.95))
    assert len(data) == len(table)
    assert abs(own.value - 1 / (1 - 0.95 * 0.9)) < 2.5 * np.linalg.norm(own.influence)
    rows = data.borrowed
    assert rows.sum() == (life > most).sum() == data.truncated.sum()
    np.testing.assert_array_equal(data.next_obs[rows, 0], data.obs[rows, 0])
    assert np.quantile(np.abs(data.next_obs[rows, 1] - data.obs[rows, 1] - 1 - data.action[rows]), 0.99) < 0.05
