"""A synthetic log of any size and width, for timing."""

import numpy as np

import ivope


def drifting_log(rows, width, continuous, seed):
    """A damped linear system in episodes of 100 steps, and a policy that steers it to 0."""
    rng, count = np.random.default_rng(seed), rows // 100
    mixing = 0.9 * np.linalg.qr(rng.normal(size=(width, width)))[0].astype(np.float32)
    action = rng.standard_normal((count, 100, 1), np.float32) if continuous else rng.integers(3, size=(count, 100, 1))
    states = rng.standard_normal((count, 101, width), np.float32)
    for step in range(100):
        states[:, step + 1] = states[:, step] @ mixing + 0.3 * states[:, step + 1]
        states[:, step + 1, :1] += 0.5 * (action[:, step] - (not continuous))
    obs, next_obs = states[:, :-1].reshape(rows, -1), states[:, 1:].reshape(rows, -1)
    ends = {"terminated": np.zeros(rows, bool), "truncated": np.arange(rows) % 100 == 99}
    data = ivope.Transitions(obs, action.reshape(rows, 1), np.exp(-(obs[:, 0] ** 2)), next_obs, **ends)
    return data, lambda obs: -(obs @ mixing[:, :1]) if continuous else 1 - np.sign(obs @ mixing[:, 0]).astype(int)
