import unittest

import gymnasium
import numpy as np
import pytest
from dm_env import test_utils
from gymnasium.utils.env_checker import check_env
from stable_baselines3.common.env_checker import check_env as sb3_check_env

from ivope import GYMNASIUM_IDS as IDS
from ivope import InputError
from ivope.bench.dm_environment import DmEnvironment


class Conforms(test_utils.EnvironmentTestMixin):
    def make_object_under_test(self):
        return DmEnvironment(self.task, noise=0.3, seed=0)

    def make_action_sequence(self):
        return [0] * 1005  # past the end of any episode


class TestDmCatch(Conforms, unittest.TestCase):
    task = "catch"


class TestDmMountainCar(Conforms, unittest.TestCase):
    task = "mountain_car"


class TestDmCartpole(Conforms, unittest.TestCase):
    task = "cartpole"


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("env_id", ["ivope/Catch-v0", "ivope/MountainCar-v0", "ivope/Cartpole-v0"])
def test_gymnasium_and_sb3_checkers_pass(env_id):
    env = gymnasium.make(env_id, noise=0.3).unwrapped
    assert env.task.noise == 0.3
    check_env(env)
    sb3_check_env(env)


@pytest.mark.parametrize("task", IDS)
def test_both_adapters_play_the_same_episode_and_it_terminates(task):
    gym, dm = gymnasium.make(IDS[task], noise=0.3), DmEnvironment(task, noise=0.3, seed=5)
    timestep = dm.reset()
    np.testing.assert_array_equal(gym.reset(seed=5)[0], timestep.observation)
    while not timestep.last():
        timestep = dm.step(2)
        obs, reward, terminated, truncated, _ = gym.step(2)
        np.testing.assert_array_equal(obs, timestep.observation)
        assert (reward, terminated, truncated) == (timestep.reward, timestep.discount == 0, False)
    assert terminated
    with pytest.raises(gymnasium.error.ResetNeeded):
        gym.step(2)


@pytest.mark.parametrize("action", [-1, 3, 0.5, [0, 1], "left", None])
def test_an_action_outside_the_three_is_refused(action):
    env = DmEnvironment("cartpole")
    env.reset()
    with pytest.raises(InputError, match="choose from 0"):
        env.step(action)
