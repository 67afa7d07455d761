import pickle
import subprocess
import sys
import zipfile

import dm_env
import h5py
import numpy as np
import pytest

from ivope import InputError, load
from ivope.io.logs import limits


@pytest.fixture
def arrays(clean):
    return {"observations": clean.obs, "actions": clean.action, "rewards": clean.reward}


def save_hdf5(path, **arrays):
    with h5py.File(path, "w") as file:
        file.update(arrays)


def save_pickle(path, **arrays):
    path.write_bytes(pickle.dumps(arrays))


@pytest.mark.parametrize(("name", "save"), [("a.npz", np.savez), ("a.hdf5", save_hdf5), ("a.pkl", save_pickle)])
def test_d4rl_layout(name, save, arrays, clean, assert_clean, tmp_path):
    arrays |= {"terminals": clean.terminated.astype(np.float32), "timeouts": clean.truncated}
    save(tmp_path / name, **arrays)
    assert_clean(load(tmp_path / name), has_next_obs=False)
    save(tmp_path / name, **arrays, next_observations=clean.next_obs)
    assert_clean(load(tmp_path / name))


@pytest.mark.parametrize(
    "marks",
    [
        {"dones": np.isin(np.arange(21), [2, 8, 12, 18])},
        {"terminal": np.isin(np.arange(21), [2, 8, 12, 18])},
        {"episode_starts": np.isin(np.arange(21), [0, 3, 9, 13, 19])},
        {"episode": np.repeat(list("abcde"), [3, 6, 4, 6, 2])},
        {"done": np.isin(np.arange(21), [2, 8, 12, 18]), "timeouts": np.isin(np.arange(21), [8, 18])},
        {"done": np.isin(np.arange(21), [2, 8, 12, 18]), "terminated": np.isin(np.arange(21), [2, 12])},
    ],
    ids=lambda marks: "+".join(marks),
)
def test_ways_to_mark_ends(marks, arrays, clean, assert_clean):
    assert_clean(load(arrays | marks), has_next_obs=False)
    assert_clean(load(arrays | marks | {"next_obs": clean.next_obs}))


def test_unflagged_time_outs_show_as_breaks(arrays, clean, assert_clean):
    assert_clean(load(arrays | {"next_obs": clean.next_obs, "terminals": clean.terminated}))


@pytest.mark.parametrize(
    "marks",
    [{"indices": [2, 5], "terminal": [True] * 3}, {"episode_ends": [2, 5, 8]}, {"episode_lengths": [2, 3, 3]}],
)
def test_split_indices_with_final_observations(marks):
    data = load({"obs": np.arange(11), "acts": [0] * 8, "rews": [1.0] * 8} | marks)
    assert data.obs.tolist() == [0, 1, 3, 4, 5, 7, 8, 9]
    assert (data.next_obs == data.obs + 1).all()
    assert np.flatnonzero(data.terminated).tolist() == [1]
    assert data.start_obs.tolist() == [0, 3, 7]


@pytest.mark.parametrize("lengths", [[4, 4, 4], [2, 3, 4], [4]])
def test_lengths_that_do_not_tell_need_an_option(lengths):
    obs = np.arange(sum(lengths))
    log = {
        "obs": obs,
        "next_obs": obs + 1,
        "action": obs * 0,
        "reward": obs,
        "done": np.isin(obs + 1, np.cumsum(lengths)),
    }
    with pytest.raises(InputError, match=r"done_means='terminated' \(--done-means terminated\)"):
        load(log)
    assert load(log, done_means="terminated").terminated.sum() == len(lengths)
    assert load(log, done_means="truncated").truncated.sum() == len(lengths)
    assert load(log, time_limit=4).truncated.sum() == lengths.count(4)
    with pytest.raises(InputError, match="an episode has 4 steps"):
        load(log, time_limit=3)


def test_a_log_with_no_ends_must_say_so(arrays):
    with pytest.raises(InputError, match="nothing marks where episodes end"):
        load(arrays)
    assert len(load(arrays, done_means="truncated")) == 21


def test_options_override_actions_and_starts(clean, tmp_path):
    np.save(tmp_path / "starts.npy", [[5.0, 5.0]])
    assert load(clean) is clean
    assert load(clean, discrete=False).action.shape == (21, 1)
    assert load(clean, n_actions=7).n_actions == 7
    assert load(clean, initial_obs=tmp_path / "starts.npy").start_obs.tolist() == [[5, 5]]
    for options, message in [({"rewards": "r"}, "unknown log option"), ({"reward": "r"}, "fixed fields")]:
        with pytest.raises(InputError, match=message):
            load(clean, **options)


def test_d3rlpy_2(clean, assert_clean, tmp_path):
    arrays = {"num_episodes": 5, "version": "2.1"}
    for number in range(5):
        rows = clean.episode == number
        arrays[f"observations_{number}"] = clean.obs[rows]
        arrays[f"actions_{number}"] = clean.action[rows, None]
        arrays[f"rewards_{number}"] = clean.reward[rows, None]
        arrays[f"terminated_{number}"] = clean.terminated[rows].any()
    save_hdf5(tmp_path / "log.h5", **arrays)
    assert_clean(load(tmp_path / "log.h5"), has_next_obs=False)


def test_dm_env_timesteps(clean, assert_clean):
    timesteps, led_here = [], []
    for row in range(len(clean)):
        if row in clean.start_rows:
            timesteps.append(dm_env.restart(clean.obs[row]))
            led_here.append(None)
        make = (
            dm_env.termination
            if clean.terminated[row]
            else dm_env.truncation
            if clean.truncated[row]
            else dm_env.transition
        )
        timesteps.append(make(clean.reward[row], clean.next_obs[row]))
        led_here.append(clean.action[row])
    taken_here = [*led_here[1:], None]
    assert_clean(load(timesteps, actions=clean.action))
    for actions in (led_here, taken_here):
        assert_clean(load(zip(timesteps, actions, strict=True)))
    assert_clean(load(list(zip(timesteps, [action or 0 for action in taken_here], strict=True))))
    assert_clean(load(list(zip([action or 0 for action in led_here], timesteps, strict=True))))
    with pytest.raises(InputError, match="actions="):
        load(timesteps)
    with pytest.raises(InputError, match=r"discount 0\.5"):
        load([timesteps[0], timesteps[1]._replace(discount=0.5)], actions=[0])


@pytest.mark.parametrize("way", ["external link", "soft link", "external storage", "virtual"])
def test_hdf5_never_reads_other_files(way, arrays, clean, tmp_path):
    other, raw = str(tmp_path / "other.h5"), tmp_path / "raw.bin"
    save_hdf5(other, rewards=arrays.pop("rewards"))
    raw.write_bytes(clean.reward.tobytes())
    save_hdf5(tmp_path / "log.h5", **arrays, terminals=clean.terminated)
    with h5py.File(tmp_path / "log.h5", "a") as file:
        if way == "external link":
            file["rewards"] = h5py.ExternalLink(other, "rewards")
        elif way == "soft link":
            file["elsewhere"] = h5py.ExternalLink(other, "/")
            file["rewards"] = h5py.SoftLink("/elsewhere/rewards")
        elif way == "external storage":
            file.create_dataset("rewards", (21,), float, external=[(raw, 0, 21 * 8)])
        else:
            layout = h5py.VirtualLayout((21,), float)
            layout[:] = h5py.VirtualSource(other, "rewards", (21,))
            file.create_virtual_dataset("rewards", layout)
    with pytest.raises(InputError, match="copy the data into the file"):
        load(tmp_path / "log.h5")


def test_declared_sizes_are_refused_unread(frame, tmp_path, monkeypatch):
    with h5py.File(tmp_path / "log.h5", "w") as file, zipfile.ZipFile(tmp_path / "log.npz", "w") as archive:
        for name in ("obs", "action", "reward"):
            file.create_dataset(name, (10**13,), "f4", chunks=(1024,))
            with archive.open(f"{name}.npy", "w") as entry:
                np.lib.format.write_array_header_1_0(
                    entry, {"descr": "<f4", "fortran_order": False, "shape": (10**13,)}
                )
    for name in ("log.h5", "log.npz"):
        with pytest.raises(InputError, match="declares at least"):
            load(tmp_path / name)
    frame.to_parquet(tmp_path / "log.parquet")
    with pytest.raises(InputError, match="--max-gb"):
        load(tmp_path / "log.parquet", max_gb=1e-7)
    monkeypatch.setattr(limits, "machine_memory", lambda: 1000)
    with pytest.raises(InputError, match="this machine has"):
        load(tmp_path / "log.parquet")


def test_cut_off_empty_and_wrong_files_are_named(arrays, clean, frame, tmp_path):
    clean.save(tmp_path / "log.npz")
    frame.to_parquet(tmp_path / "log.parquet")
    save_hdf5(tmp_path / "log.h5", **arrays)
    save_pickle(tmp_path / "log.pkl", **arrays)
    for path in list(tmp_path.iterdir()):
        whole = path.read_bytes()
        for content in (whole[:3], whole[:9], whole[: len(whole) // 2], whole[:-20], b"", b"hello", b"\x89PNG\r\n\x00"):
            path.write_bytes(content)
            with pytest.raises(InputError, match=path.name):
                load(path)
    for path in (tmp_path, tmp_path / "absent.csv"):
        with pytest.raises(InputError, match=path.name):
            load(path)


def test_pickled_arrays_in_an_npz_are_not_loaded(arrays, tmp_path):
    np.savez(tmp_path / "log.npz", **arrays | {"observations": np.array([{"x": 1}] * 21)})
    with pytest.raises(InputError, match="pickled Python objects"):
        load(tmp_path / "log.npz")


def test_inspecting_a_log_loads_no_rl_library(clean, tmp_path):
    clean.save(tmp_path / "log.npz")
    code = "import sys; from ivope.cli.main import main; assert not main(sys.argv[1:]); assert not {'torch', "
    code += "'gymnasium', 'stable_baselines3', 'minari'} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", code, "inspect", tmp_path / "log.npz"], check=True, capture_output=True)
