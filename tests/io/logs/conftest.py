import numpy as np
import pandas as pd
import pytest

from ivope import Transitions

LENGTHS = [3, 6, 4, 6, 2]  # two time out at 6 steps, two fall, and the last is unfinished


@pytest.fixture
def clean():
    rng = np.random.default_rng(0)
    paths = [rng.normal(size=(length + 1, 2)).round(4) for length in LENGTHS]
    rows = np.arange(sum(LENGTHS))
    return Transitions(
        obs=np.concatenate([path[:-1] for path in paths]),
        action=rows % 3,
        reward=rng.normal(size=len(rows)).round(4),
        next_obs=np.concatenate([path[1:] for path in paths]),
        terminated=np.isin(rows, [2, 12]),
        truncated=np.isin(rows, [8, 18]),
        episode=np.repeat(np.arange(len(LENGTHS)), LENGTHS),
    )


@pytest.fixture
def frame(clean):
    columns = {"episode": clean.episode, "obs_0": clean.obs[:, 0], "obs_1": clean.obs[:, 1]}
    columns |= {name: getattr(clean, name) for name in ("action", "reward", "terminated", "truncated")}
    return pd.DataFrame(columns | {"next_obs_0": clean.next_obs[:, 0], "next_obs_1": clean.next_obs[:, 1]})


@pytest.fixture
def assert_clean(clean):
    """Checks a log against `clean`. Without next observations, rows 8, 18 and 20 borrow theirs."""

    def check(data, has_next_obs=True):
        expected = {name: getattr(clean, name).copy() for name in ("obs", "action", "reward", "next_obs", "terminated")}
        expected["truncated"] = clean.truncated.copy()
        if not has_next_obs:
            expected["next_obs"][[2, 12]] = clean.obs[[2, 12]]
            assert np.flatnonzero(data.borrowed).tolist() == [8, 18, 20]
            expected["next_obs"][data.borrowed], expected["truncated"][20] = data.next_obs[data.borrowed], True
        for name, array in expected.items():
            np.testing.assert_array_equal(getattr(data, name), array, err_msg=name)
        np.testing.assert_array_equal(data.start_obs, clean.obs[[0, 3, 9, 13, 19]])
        assert data.n_actions == 3

    return check
