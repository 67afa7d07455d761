import gymnasium as gym
import numpy as np
import pytest

from ivope import Transitions
from ivope.ope.data.resets import reset_rows


def balance(obs):
    return int(obs[2] + 0.5 * obs[3] > 0)


@pytest.mark.parametrize(
    ("task", "limit", "policy"),
    [
        ("CartPole-v1", 50, balance),
        ("Pendulum-v1", 200, None),
        ("MountainCar-v0", 100, None),
        ("FrozenLake-v1", 6, None),
    ],
)
def test_only_stored_resets_are_dropped(task, limit, policy):
    env = gym.make(task, max_episode_steps=limit)
    env.action_space.seed(0)
    obs, rows = env.reset(seed=0)[0], []
    for _ in range(3000):
        action = policy(obs) if policy else env.action_space.sample()
        next_obs, reward, terminated, truncated, _ = env.step(action)
        onward = env.reset()[0] if terminated or truncated else next_obs
        rows.append((obs, action, reward, next_obs, terminated, truncated, onward))
        obs = onward
    obs, action, reward, next_obs, terminated, truncated, onward = map(np.array, zip(*rows, strict=True))

    assert not reset_rows(Transitions(obs, action, reward, next_obs, terminated, truncated)).any()
    faulty = Transitions(obs, action, reward, onward, terminated, truncated)
    np.testing.assert_array_equal(reset_rows(faulty), truncated & ~terminated)
    pieces = truncated | (np.arange(3000) % 7 == 6)
    assert not reset_rows(Transitions(obs, action, reward, next_obs, terminated, pieces)).any()


def test_a_single_state_in_pieces_is_kept():
    zeros = np.zeros(50)
    assert not reset_rows(Transitions(zeros, zeros, zeros + 1, zeros, zeros, np.arange(50) % 5 == 4)).any()
