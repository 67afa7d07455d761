"""What `Log.of` makes of copies, deadlines and actions that are not numbered from 0."""

import gymnasium as gym
import numpy as np
import pytest

import ivope
from ivope import InputError, Transitions
from ivope.ope.data.log import Log
from ivope.ope.data.log_return import log_return
from ivope.ope.data.policies import Policy, PolicyFailed
from ivope.ope.returns import Return

RNG = np.random.default_rng(0)


def rollouts(kind, episodes=60, length=10, ends=False):
    rng = np.random.default_rng(1)
    shape = episodes, length + 1
    path = rng.normal(size=shape).cumsum(1) if kind == "continuous" else rng.integers(4, size=shape)
    last, action = np.arange(episodes * length) % length == length - 1, rng.integers(2, size=episodes * length)
    return [path[:, :-1].ravel(), action, path[:, 1:].ravel() * 1.0, path[:, 1:].ravel(), last & ends, last]


@pytest.mark.parametrize("kind", ["continuous", "finite"])
@pytest.mark.parametrize("repeated", [600, 200])
def test_copies_add_weight_and_no_certainty(kind, repeated):
    columns = rollouts(kind)
    weighted = Transitions(*columns, weight=1 + (np.arange(600) < repeated))
    data = Transitions(*(np.r_[column, column[:repeated]] for column in columns))
    log, expected = Log.of(data, [], Return()), Log.of(weighted, [], Return())
    np.testing.assert_array_equal(log.obs, expected.obs)
    np.testing.assert_allclose(log.weight, expected.weight)
    assert log.start_episode.tolist() == [*range(60), *range(repeated // 10)]
    assert f"{repeated // 10} of" in log.notes[0]
    own, truth = (log_return(each, Return(0.9)) for each in (data, weighted))
    assert (own.value, own.standard_error) == pytest.approx((truth.value, truth.standard_error))
    first, second = (set(map(bytes, part.obs.reshape(-1, 10))) for part in ivope.split(data))
    assert not first & second


def test_repeats_that_chance_explains_stay():
    rng = np.random.default_rng(0)
    contexts = rng.normal(size=(500, 3))[rng.integers(500, size=1000)]
    resampled = [contexts, rng.integers(2, size=1000), np.ones(1000), contexts, np.ones(1000)]
    same = [np.tile(column, 50) for column in rollouts("continuous", 1)]
    for columns in (rollouts("finite", 3000, 3), rollouts("finite", 3000, 1, True), resampled, same):
        assert len(Log.of(Transitions(*columns), [], Return())) == len(columns[0])
    twice = Transitions(*(np.tile(column, 2) for column in rollouts("finite", 3000, 2)))
    assert len(Log.of(twice, [], Return())) == 6000


def test_a_hidden_deadline_joins_the_state():
    """Reward 1 for five steps in one state. Without the step, that reads as a chance of a fifth of ending."""
    last = np.arange(100) % 5 == 4
    data = Transitions(np.zeros(100), np.zeros(100), np.ones(100), np.zeros(100), last)
    result = ivope.evaluate(data, lambda obs: obs.reshape(len(obs)), gamma=0.9)
    assert result.estimates[0].value == pytest.approx(4.0951, abs=1e-4)
    assert "step 5" in result.notes[0]


def test_no_clock_is_added_where_none_is_needed():
    obs, action, reward, after, ends, _ = rollouts("continuous", ends=True)
    step = np.arange(600) % 10
    assert Log.of(Transitions(obs, action, reward, after, ends), [], Return()).layout.clock
    timed = Transitions(np.c_[obs, 1 - step / 10], action, reward, np.c_[after, 1 - (step + 1) / 10], ends)
    by_chance = Transitions(obs, action, reward, np.roll(obs, -1), np.random.default_rng(0).random(600) < 0.3)
    for data in (timed, by_chance, Transitions(*rollouts("continuous"))):
        assert not Log.of(data, [], Return()).layout.clock


class Choices(gym.Env):
    observation_space = gym.spaces.Discrete(1)

    def __init__(self, space):
        self.action_space = space

    def reset(self, seed=None, options=None):
        return 0, {"mask": [1, 1, 0]}

    def step(self, action):
        return 0, float(np.sum(action)), True, False, {"is_success": True} if np.sum(action) > 0 else {}


@pytest.mark.parametrize(
    ("space", "action"),
    [
        (gym.spaces.Discrete(3, start=-1), -1),
        (gym.spaces.Discrete(3, start=1), 2),
        (gym.spaces.MultiDiscrete([2, 3], start=[1, 0]), [2, 1]),
        (gym.spaces.MultiBinary(2), [1, 1]),
    ],
)
def test_a_policy_returns_the_environments_own_actions(space, action, tmp_path):
    env = ivope.RecordTransitions(Choices(space), outcomes="is_success")
    space.seed(0)
    for _ in range(100):
        env.reset()
        env.step(space.sample())
    env.save(tmp_path / "log.npz")
    result = ivope.evaluate(tmp_path / "log.npz", lambda obs: np.array([action] * len(obs)), estimator="tabular")
    assert result.estimates[0].value == pytest.approx(np.sum(action))
    assert result.outcomes[0].value == pytest.approx(float(np.sum(action) > 0))


def test_the_recorder_keeps_the_allowed_actions():
    env = ivope.RecordTransitions(Choices(gym.spaces.Discrete(3)), allowed="mask")
    env.reset()
    env.step(1)
    assert env.transitions().allowed.tolist() == [[True, True, False]]


def test_a_policy_that_fails_partway_is_not_bad_input():
    policy = Policy("p", lambda obs: np.zeros(len(obs)) + 0 * (1 // (len(obs) - 1)))
    with pytest.raises(InputError, match="ZeroDivisionError"):
        policy.probabilities(np.zeros(1), 2, RNG)
    policy.probabilities(np.zeros(2), 2, RNG)
    with pytest.raises(PolicyFailed, match="ZeroDivisionError"):
        policy.probabilities(np.zeros(1), 2, RNG)
