import functools

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces
from stable_baselines3 import A2C, DQN, PPO
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import VecNormalize

from ivope import InputError
from ivope.io.recorder import RecordTransitions, collect


class Counter(gymnasium.Env):
    """Counts to 3 and terminates, reusing one buffer for its observations."""

    observation_space = spaces.Dict(inner=spaces.Dict(count=spaces.Box(0, 9, (1,))), flag=spaces.Discrete(2))
    action_space = spaces.Discrete(3, start=-1)

    def __init__(self):
        self.count = np.zeros(1, np.float32)

    def reset(self, *, seed=None, options=None):
        self.count[:] = 0
        return {"inner": {"count": self.count}, "flag": 0}, {}

    def step(self, action):
        self.count += 1
        return {"inner": {"count": self.count}, "flag": 1}, action, bool(self.count[0] == 3), False, {}


def assert_chained(log):
    ends = log.terminated | log.truncated
    assert ends[-1]
    assert np.array_equal((log.next_obs[:-1] != log.obs[1:]).any(axis=1), ends[:-1])


def test_a_reset_in_mid_episode_is_a_truncation():
    env = RecordTransitions(Counter())
    for actions in ([-1, 0], [], [1, 1, 1], [0]):
        env.reset()
        for action in actions:
            env.step(action)
    log = env.transitions()
    assert log.obs["inner.count"].ravel().tolist() == [0, 1, 0, 1, 2, 0]
    assert log.next_obs["inner.count"].ravel().tolist() == [1, 2, 1, 2, 3, 1]
    assert (log.action.tolist(), log.reward.tolist(), log.n_actions) == ([0, 1, 2, 2, 2, 1], [-1, 0, 1, 1, 1, 0], 3)
    assert (log.terminated.tolist(), log.truncated.tolist()) == ([0, 0, 0, 0, 1, 0], [0, 1, 0, 0, 0, 1])
    env.step(0)
    assert env.transitions().truncated.tolist() == [0, 1, 0, 0, 0, 0, 1]


def test_the_step_that_only_resets_is_not_recorded():
    env = RecordTransitions(gymnasium.wrappers.Autoreset(Counter()))
    env.reset()
    for _ in range(7):
        env.step(0)
    assert env.transitions().obs["inner.count"].ravel().tolist() == [0, 1, 2, 0, 1, 2]


def test_the_log_is_what_sb3s_own_buffer_holds():
    envs = make_vec_env("CartPole-v1", 2, seed=0, env_kwargs={"max_episode_steps": 20}, wrapper_class=RecordTransitions)
    buffer = DQN("MlpPolicy", envs, buffer_size=4000, learning_starts=4000, seed=0).learn(2400).replay_buffer
    log = RecordTransitions.merge(envs)

    def column(array):
        return array[: buffer.pos].swapaxes(0, 1).reshape(2400, -1).squeeze()

    assert np.array_equal(log.obs, column(buffer.observations))
    assert np.array_equal(log.next_obs, column(buffer.next_observations))
    assert np.array_equal(log.action, column(buffer.actions))
    assert np.array_equal(log.terminated, column(buffer.dones * (1 - buffer.timeouts)))
    assert_chained(log)


@pytest.mark.parametrize("algorithm", [functools.partial(PPO, n_epochs=1), A2C])
def test_on_policy_training_is_recorded_raw(algorithm, tmp_path):
    envs = VecNormalize(make_vec_env("Pendulum-v1", 2, seed=0, wrapper_class=RecordTransitions))
    algorithm("MlpPolicy", envs, n_steps=128, seed=0).learn(512)
    log = RecordTransitions.merge(envs)
    assert (len(log), log.discrete, np.flatnonzero(log.truncated).tolist()) == (512, False, [199, 255, 455, 511])
    assert np.allclose(np.hypot(log.obs[:, 0], log.obs[:, 1]), 1)
    envs.venv.envs[1].save(tmp_path / "second.npz")
    with np.load(tmp_path / "second.npz") as second:
        assert np.array_equal(second["obs"], log.obs[256:])


@pytest.mark.parametrize(("mode", "reset"), [("sync", "NextStep"), ("sync", "SameStep"), ("async", "NextStep")])
def test_gymnasiums_vectors_leave_no_bogus_rows(mode, reset):
    options = {"autoreset_mode": gymnasium.vector.AutoresetMode(reset)}
    envs = gymnasium.make_vec("CartPole-v1", 2, mode, vector_kwargs=options, wrappers=[RecordTransitions])
    envs.reset(seed=0)
    total = sum(envs.step(np.array([0, 1]))[1].sum() for _ in range(40))
    log = RecordTransitions.merge(envs)
    envs.close()
    assert len(log) == log.reward.sum() == total
    assert log.terminated.sum() >= 6
    assert_chained(log)


def test_misuse_is_refused_with_the_remedy():
    for envs in (gymnasium.make_vec("CartPole-v1", 2), make_vec_env("CartPole-v1", 2)):
        with pytest.raises(InputError, match="wrapper_class=RecordTransitions"):
            RecordTransitions(envs)
        with pytest.raises(InputError, match="wrap each one"):
            RecordTransitions.merge(envs)
    envs = [RecordTransitions(gymnasium.make(task)) for task in ("Acrobot-v1", "MountainCar-v0")]
    with pytest.raises(InputError, match="nothing has been recorded"):
        RecordTransitions.merge(envs)
    for env in envs:
        env.reset(seed=0)
        env.step(0)
    with pytest.raises(InputError, match="different observations"):
        RecordTransitions.merge(envs)
    with pytest.raises(InputError, match="NoSuchTask"):
        collect("NoSuchTask-v0", None, 10)
    with pytest.raises(InputError, match="at least 1 row"):
        collect("CartPole-v1", None, 0)


@pytest.mark.parametrize("task", ["FrozenLake-v1", "Blackjack-v1", "Pendulum-v1"])
def test_collect_repeats_with_its_seed(task):
    first, again, other = (collect(task, None, 50, seed) for seed in (1, 1, 2))
    assert len(first) == 50
    np.testing.assert_equal((first.obs, first.action), (again.obs, again.action))
    assert not np.array_equal(first.action, other.action)


def test_collect_follows_the_policy():
    log = collect("CartPole-v1", lambda obs: np.tile([0.2, 0.8], (len(obs), 1)), 1500)
    assert log.action.mean() == pytest.approx(0.8, abs=0.04)
    assert_chained(log)
    log = collect("Pendulum-v1", lambda obs: obs[:, 1], 20)
    assert np.array_equal(log.action[:, 0], log.obs[:, 1])
