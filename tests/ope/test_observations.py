import numpy as np

from ivope.ope.data.observations import Layout, count, take


def test_flatten_and_restore_are_inverse():
    rng = np.random.default_rng(0)
    obs = {
        "image": rng.integers(0, 256, (5, 2, 3), np.uint8),
        "id": np.arange(5) + 2**40,
        "on": rng.random((5, 1)) > 0.5,
    }
    layout = Layout.of(obs)
    assert layout.flatten(obs).shape == (5, layout.size) == (5, 8)
    for key, part in layout.restore(layout.flatten(obs)).items():
        np.testing.assert_array_equal(part, obs[key], strict=True)
    assert layout.describe() == "{image: uint8 [2, 3], id: int64 scalar, on: bool [1]}"
    assert count(take(obs, [0, 3])) == 2


def test_restore_rounds_and_clips():
    layout = Layout.of(np.zeros((1, 3), np.uint8))
    assert layout.flatten(np.zeros((1, 3), np.uint8)).dtype == np.float32
    assert layout.restore(np.float32([[-3, 1.6, 300]])).tolist() == [[0, 2, 255]]
    assert Layout.of(np.zeros(1, np.int64)).restore(np.array([[1e30]]))[0] > 2**62
