import pickle

import numpy as np
import pytest
from gymnasium import spaces
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import VecNormalize

from ivope import InputError, load
from ivope.io import pickles


@pytest.mark.parametrize("protocol", [2, 3, 4, 5])
def test_arrays_and_spaces(protocol):
    grid = np.arange(24.0).reshape(2, 3, 4)
    arrays = {"c": grid, "f": grid.T, "turned": grid.transpose(1, 0, 2), "big": grid.astype(">i4"), "flags": grid > 3}
    space = spaces.Dict(box=spaces.Box(-1, 2, (3,)), choice=spaces.Discrete(4), seed=0)
    read = pickles.loads(pickle.dumps(arrays | {"space": space}, protocol), "test")
    for name, array in arrays.items():
        assert type(read[name]) is np.ndarray
        np.testing.assert_array_equal(read[name], array)
    box, choice = read["space"].spaces.values()
    assert (box.kind, box.shape, box.dtype, box.high.tolist(), choice.n) == ("Box", (3,), np.float32, [2, 2, 2], 4)


def test_vecnormalize(tmp_path):
    env = VecNormalize(make_vec_env("CartPole-v1", 2, seed=0))
    env.reset()
    env.save(tmp_path / "stats.pkl")
    read = pickles.load(tmp_path / "stats.pkl")
    assert pickles.is_a(read, "VecNormalize")
    assert not isinstance(read, VecNormalize)
    np.testing.assert_array_equal(read.obs_rms.var, env.obs_rms.var)


def test_an_old_gym_file(outside):
    read = pickles.load(outside / "rl-trained-agents/ppo-Acrobot-v1/Acrobot-v1/vecnormalize.pkl")
    assert (read.obs_rms.mean.shape, read.observation_space.shape, read.action_space.n) == ((6,), (6,), 3)


def test_a_function_outside_the_allow_list_never_runs(tmp_path):
    class Writes:
        def __reduce__(self):
            return open, (str(tmp_path / "ran"), "w")

    for content in (Writes(), {"obs": np.array([Writes()])}):
        (tmp_path / "buffer.pkl").write_bytes(pickle.dumps(content))
        with pytest.raises(InputError, match=r"buffer\.pkl.*allow-list"):
            load(tmp_path / "buffer.pkl")
    assert not (tmp_path / "ran").exists()
