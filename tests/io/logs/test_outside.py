"""Logs that other projects published, against the counts known for them."""

import numpy as np

from ivope import load
from ivope.ope.data.resets import reset_rows


def counts(data):
    assert data.runs.broken_share == 0
    assert not reset_rows(data).any()
    return len(data), len(data.start_obs), data.terminated.sum(), data.truncated.sum()


def test_d3rlpy_cartpole(outside):
    data = load(outside / "agilerl/cartpole_v1.1.0.h5")
    assert counts(data) == (99_866, 1_582, 1_448, 1_582 - 1_448)
    assert data.n_actions == 2


def test_d3rlpy_pendulum(outside):
    data = load(outside / "agilerl/pendulum_random_v1.1.0.h5")
    assert counts(data) == (99_500, 500, 0, 500)
    angle = np.arctan2(data.obs[:, 1], data.obs[:, 0])
    cost = angle**2 + 0.1 * data.obs[:, 2] ** 2 + 0.001 * data.action[:, 0] ** 2
    np.testing.assert_allclose(data.reward, -cost, atol=1e-4)


def test_minari_door(outside):
    folder = outside / "agilerl/minari/door/human-v2"
    for source in (folder, folder / "data/main_data.hdf5"):
        data = load(source)
        assert counts(data) == (6_729, 25, 0, 25)
        assert (data.obs.shape[1], data.action.shape[1]) == (39, 28)


def test_imitation_cartpole(outside):
    data = load(outside / "imitation/cartpole_rollouts.npz")
    assert counts(data)[:2] == (26_964, 57)
    lengths = np.bincount(data.episode_index)
    np.testing.assert_array_equal(data.truncated[np.cumsum(lengths) - 1], lengths == 500)
    assert (np.abs(data.next_obs[data.terminated][:, [0, 2]]) > [2.4, 0.209]).any(axis=1).all()
