import numpy as np
import pytest

from ivope import InputError, Transitions, load

FIELDS = {
    "obs": [[0.0], [1.0], [2.0], [3.0]],
    "action": [0, 2, 1, 0],
    "reward": [1.0, 2.0, 3.0, 4.0],
    "next_obs": [[1.0], [9.0], [3.0], [4.0]],
    "terminated": [False, True, False, False],
}


def make(**changes):
    return Transitions(**FIELDS | changes)


def test_start_states():
    assert make().start_obs.tolist() == [[0], [2]]
    assert make(truncated=[1, 0, 0, 0]).start_obs.tolist() == [[0], [1], [2]]
    assert make(episode=[7, 7, 7, 7]).start_obs.tolist() == [[0], [2]]  # an id that is used again
    assert make(initial_obs=[5.0]).start_obs.tolist() == [[5]]


def test_interleaving_changes_no_run():
    rng = np.random.default_rng(0)
    for _ in range(20):
        episode = rng.integers(0, 6, 40)
        obs = 100 * episode + [np.sum(episode[:row] == episode[row]) for row in range(40)]
        data = Transitions(obs, obs * 0, obs, obs + 1, obs * 0, episode=episode.astype(str))
        np.testing.assert_array_equal(data.start_obs[data.episode_index], 100 * episode)
        assert data.runs.broken_share == 0


def test_shuffled_rows_need_start_states():
    obs = np.random.default_rng(0).permutation(50)
    rows = obs, obs * 0, obs, obs + 1, obs == 49
    assert "initial_obs" in Transitions(*rows).start_doubt
    assert Transitions(*rows, initial_obs=[0]).start_doubt is None
    assert Transitions(*rows, initial_obs=[0]).episode_index.max() > 40


@pytest.mark.parametrize("action", [[0.0, 2.0, 1.0, 0.0], [[0], [2], [1], [0]], np.uint8([0, 2, 1, 0])])
def test_discrete_actions_in_any_form(action):
    data = make(action=action, terminated=[[0.0], [1.0], [0.0], [0.0]])
    np.testing.assert_array_equal(data.action, np.int64([0, 2, 1, 0]), strict=True)
    np.testing.assert_array_equal(data.terminated, make().terminated, strict=True)
    assert (data.n_actions, data.n_actions_declared) == (3, False)


@pytest.mark.parametrize("changes", [{"action": [0, -1, 1, 0]}, {"action": [0, 0.5, 1, 0]}, {"discrete": False}])
def test_other_actions_are_continuous(changes):
    data = make(**changes)
    assert (data.discrete, data.n_actions, data.action.shape, data.action.dtype.kind) == (False, None, (4, 1), "f")


@pytest.mark.parametrize("bad", [np.nan, np.inf])
@pytest.mark.parametrize("name", [*FIELDS, "truncated", "episode", "weight", "initial_obs"])
def test_non_finite_values_are_located(name, bad):
    with pytest.raises(InputError, match=f"^{name} .*row 2"):
        make(**{name: [1, 1, bad, bad]})


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"reward": [1, 2, 3]}, "reward has 3 rows but obs has 4"),
        ({name: [] for name in FIELDS}, "no rows"),
        ({"next_obs": np.zeros((4, 2))}, r"next_obs is float64 \[2\], but each obs is float64 \[1\]"),
        ({"initial_obs": np.zeros((1, 2))}, "initial_obs is"),
        ({"obs": [[0], [1, 2], [2], [3]]}, "one shape"),
        ({"obs": list("abcd")}, "real numbers"),
        ({"reward": [1, None, 3, 4]}, "row 1"),
        ({"reward": np.ma.array([1, 2, 3, 4], mask=[0, 1, 0, 0])}, "row 1"),
        ({"reward": np.ones((4, 2))}, "one number a row"),
        ({"terminated": [0, 0.5, 0, 0]}, "row 1 holds 0.5"),
        ({"episode": ["a", None, "a", "a"]}, "missing at row 1"),
        ({"weight": [1, -1, 1, 1]}, "negative"),
        ({"weight": [0, 0, 0, 0]}, "zero on every row"),
        ({"n_actions": 2}, "holds 2 at row 1"),
        ({"action": [0, 0.5, 0, 0], "discrete": True}, "whole numbers"),
        ({"action": [0, 10**9, 0, 0]}, "--continuous"),
    ],
)
def test_bad_input(changes, message):
    with pytest.raises(InputError, match=message):
        make(**changes)


PICTURES = {"z/odd key": np.arange(16, dtype=np.uint8).reshape(4, 2, 2), "a": np.float32([1, 2, 3, 4])}


@pytest.mark.parametrize(
    "changes",
    [
        {},
        {"discrete": False, "weight": [1, 2, 0, 4], "notes": ["Assumed."]},
        {"obs": PICTURES, "next_obs": PICTURES, "initial_obs": PICTURES, "n_actions": 9},
        {"episode": np.array(["b", "a", "b", "c"], dtype=object), "truncated": [1, 1, 0, 0]},
    ],
)
def test_a_saved_log_reloads_identically(changes, tmp_path):
    data = make(**changes)
    data.save(tmp_path / "log")
    again = load(tmp_path / "log")
    np.testing.assert_equal(vars(again), vars(data))
    assert (repr(again), again.action.dtype, again.reward.dtype) == (repr(data), data.action.dtype, data.reward.dtype)


def test_a_newer_format_is_refused(tmp_path):
    np.savez(tmp_path / "log.npz", ivope='{"format": 3}')
    with pytest.raises(InputError, match="upgrade ivope"):
        load(tmp_path / "log.npz")
