"""Other libraries' layouts. `written/make.py` says what the stored files hold."""

import base64
import json
import os
import pickle
from pathlib import Path

import h5py
import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

from ivope import InputError, load

WRITTEN = Path(__file__).parent / "written"


def packed(value):
    return base64.b64encode(pa.Codec("lz4").compress(pickle.dumps(value), asbytes=True)).decode()


def episodes(clean):
    return [np.flatnonzero(clean.episode == number) for number in range(5)]


def assert_counts(data):
    """Each row is a step of `make.Counter`."""
    episode, step = data.obs[:, 1], data.obs[:, 2]
    going = ~data.terminated if data.borrowed is None else ~(data.terminated | data.borrowed)
    np.testing.assert_array_equal(data.next_obs[going], data.obs[going] + [0, 0, 1])
    np.testing.assert_array_equal(data.terminated, (step == 2) & (episode % 2 == 0))
    np.testing.assert_array_equal(data.reward, data.action)
    np.testing.assert_array_equal(data.outcomes["cost"], 10 * (step + 1))
    assert data.truncated[step == 3].all()


def test_a_tianshou_buffer_is_read_ring_by_ring():
    data = load(WRITTEN / "tianshou_wrapped.hdf5", outcomes="cost")
    assert_counts(data)
    assert len(data) == 20 and data.obs[[0, 10]].tolist() == [[0, 1, 2], [1, 1, 2]]
    assert data.start_obs.tolist() == [[env, episode, 0] for env in (0, 1) for episode in (2, 3, 4)]


def test_a_tianshou_buffer_with_empty_rows_and_no_next_observations():
    data = load(WRITTEN / "tianshou_unfilled.hdf5", outcomes="cost")
    assert_counts(data)
    assert len(data) == 10 and data.start_obs[:, 1].tolist() == [0, 1, 2]


@pytest.mark.parametrize("name", ["rllib_batches.json", "rllib_episodes.parquet"])
def test_rllib_fragments_are_joined_in_time_order(name):
    data = load(WRITTEN / name, outcomes="cost")
    assert_counts(data)
    assert data.obs[:, 1:].tolist() == [[1, 0], [1, 1], [1, 2], [1, 3], [0, 0], [0, 1], [0, 2], [2, 1], [2, 2]]
    assert data.start_obs[:, 1].tolist() == [1, 0] and data.weight is None
    np.testing.assert_allclose(data.propensity, (data.obs[:, 2] + 1) / 8, rtol=1e-6)


@pytest.mark.parametrize("form", ["parquet", "packed parquet", "json", "multi-agent", "old flags"])
def test_an_rllib_folder(form, clean, assert_clean, tmp_path):
    for number, rows in enumerate(episodes(clean)):
        stored = {"obs": "obs", "new_obs": "next_obs", "actions": "action", "rewards": "reward"}
        stored |= {"terminateds": "terminated", "truncateds": "truncated"}
        batch = {name: getattr(clean, own)[rows].tolist() for name, own in stored.items()}
        batch |= {"eps_id": [f"id{number}"] * len(rows), "action_prob": ((rows + 1) / 32).tolist()}
        path = tmp_path / "cartpole-v1" / f"run-000001-{number + 8}" / f"0.{'parquet' if 'parquet' in form else 'json'}"
        path.parent.mkdir(parents=True)
        if form == "packed parquet":
            batch |= {name: [packed(np.array(row)) for row in batch[name]] for name in ("obs", "new_obs")}
        if form == "old flags":
            batch["dones"] = np.logical_or(batch.pop("terminateds"), batch["truncateds"]).tolist()
            batch["infos"] = [{"TimeLimit.truncated": True} if flag else {} for flag in batch.pop("truncateds")]
            path.write_text(json.dumps({"type": "SampleBatch"} | batch))
        elif form == "multi-agent":
            path.write_text(json.dumps({"type": "MultiAgentBatch", "policy_batches": {"default_policy": batch}}))
        elif form == "json":
            pd.DataFrame(batch).to_json(path, orient="records", lines=True)
        else:
            pd.DataFrame(batch).assign(agent_id=None).to_parquet(path)
    (tmp_path / "params.json").write_text('{\n"lr": 0.1\n}')
    data = load(tmp_path)
    assert_clean(data)
    np.testing.assert_allclose(data.propensity, np.arange(1, 22) / 32)
    assert "params.json" in " ".join(data.notes) and load(tmp_path, propensity="").propensity is None


def test_rllib_json_as_an_editor_or_a_crash_leaves_it(tmp_path):
    text = (WRITTEN / "rllib_batches.json").read_text()
    (tmp_path / "edited.json").write_text("\ufeff\n" + text, newline="\r\n", encoding="utf-8")
    assert len(load(tmp_path / "edited.json")) == 9
    (tmp_path / "cut.json").write_text(text[:-20])
    with pytest.raises(InputError, match=r"line 4 of cut\.json"):
        load(tmp_path / "cut.json")


def test_doubtful_rllib_files(tmp_path):
    class MakesFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    def read(options=(), **changes):
        batch = {"type": "SampleBatch", "obs": [0, 1], "new_obs": [1, 2], "actions": [0.5, -1], "rewards": [1, 1]}
        (tmp_path / "log.json").write_text(json.dumps(batch | {"dones": [False, True]} | changes))
        return load(tmp_path / "log.json", **dict(options))

    assert read().terminated.tolist() == [False, True] and "--rescale" in read().notes[-1]
    scaled = read({"rescale": (0, 4)}, action_prob=[0.5, 3])
    assert scaled.action.tolist() == [[3], [0]] and scaled.propensity.tolist() == [0.25, 1.5]
    assert read(action_prob=[1.0, 1.0]).propensity is None
    with pytest.raises(InputError, match="several agents"):
        read(agent_index=[0, 1])
    with pytest.raises(InputError, match="allow-list"):
        read(obs=packed(MakesFolder()))
    assert not (tmp_path / "ran").exists()


def demos(path, rewards, dones):
    with h5py.File(path, "w") as file:
        for number, (reward, done) in enumerate(zip(rewards, dones, strict=True)):
            t, demo = np.arange(len(reward), dtype=float), file.create_group(f"data/demo_{number + 8}")
            for name, obs in (("obs", t), ("next_obs", t + 1)):
                demo[f"{name}/object"], demo[f"{name}/robot0_eef_pos"] = obs[:, None], np.full((len(t), 3), number)
            demo["actions"], demo["rewards"], demo["dones"], demo["states"] = np.c_[t, t] / 9, reward, done, t
        file["mask/train"] = np.array(["demo_8"], "S")
    return path


@pytest.mark.parametrize("last_flagged", [False, True])
@pytest.mark.parametrize("floor", [0, 0.25], ids=["sparse", "shaped"])
def test_a_robomimic_episode_ends_at_its_first_success(floor, last_flagged, tmp_path):
    successes = [[0, 0, 1, 1, 1], [0, 0, 0], [0, 1, 1]]
    dones = [[*flags[:-1], flags[-1] or last_flagged] for flags in successes]
    path = demos(tmp_path / "low_dim.hdf5", [np.maximum(flags, floor) for flags in successes], dones)
    data = load(path)
    assert data.obs["object"].ravel().tolist() == [0, 1, 2, 0, 1, 2, 0, 1]
    assert np.flatnonzero(data.terminated).tolist() == [2, 7] and np.flatnonzero(data.truncated).tolist() == [5]
    assert data.start_obs["robot0_eef_pos"][:, 0].tolist() == [0, 1, 2]
    whole = load(path, done_means="truncated", obs=["object"])
    assert (len(whole), whole.terminated.any(), len(whole.start_obs["object"]), len(whole.obs)) == (11, False, 3, 1)


@pytest.mark.parametrize(("lengths", "fell"), [((2, 4, 3), [1, 5, 8]), ((2, 4, 4), [1])])
def test_a_lone_done_is_believed_unless_lengths_show_a_limit(lengths, fell, tmp_path):
    path = demos(tmp_path / "demo.hdf5", [np.ones(n) for n in lengths], [np.arange(n) == n - 1 for n in lengths])
    assert np.flatnonzero(load(path).terminated).tolist() == fell


@pytest.mark.parametrize("spare_frame", [False, True])
def test_a_lerobot_folder(spare_frame, clean, tmp_path):
    for folder in ("meta", "data/chunk-000"):
        (tmp_path / folder).mkdir(parents=True)
    (tmp_path / "meta/info.json").write_text(json.dumps({"features": {"observation.images.top": {"dtype": "video"}}}))
    for number, rows in enumerate(episodes(clean)[:4]):
        done = (clean.terminated | clean.truncated)[rows]
        frame = pd.DataFrame({"observation.state": list(clean.obs[rows]), "action": list(clean.obs[rows] / 2)})
        frame = frame.assign(**{"next.reward": clean.reward[rows], "next.done": done})
        if spare_frame:
            frame = pd.concat([frame, frame[-1:].assign(**{"observation.state": [clean.next_obs[rows[-1]]]})])
        frame = frame.assign(episode_index=number, frame_index=range(len(frame)), timestamp=0.1, task_index=0)
        frame["observation.image"] = [{"bytes": b"PNG", "path": "frame.png"}] * len(frame)
        frame.to_parquet(tmp_path / f"data/chunk-000/episode_{number:06}.parquet", index=False)
    data, known = load(tmp_path), ~clean.terminated[:19] & (spare_frame | ~clean.truncated[:19])
    np.testing.assert_array_equal(data.obs["state"], clean.obs[:19])
    np.testing.assert_array_equal(data.next_obs["state"][known], clean.next_obs[:19][known])
    np.testing.assert_allclose(data.action, clean.obs[:19] / 2, rtol=1e-6)
    for name in ("reward", "terminated", "truncated"):
        np.testing.assert_array_equal(getattr(data, name), getattr(clean, name)[:19])
    assert "'observation.image', 'observation.images.top'" in " ".join(data.notes)
    assert len(load(tmp_path / "data/chunk-000/episode_000000.parquet")) == 3


def test_an_unknown_layout_is_listed_and_its_arrays_can_be_named(tmp_path):
    with h5py.File(tmp_path / "runs.h5", "w") as file:
        for name in ("seen", "did", "got", "over"):
            file[f"run/{name}"] = [0, 1]
    with pytest.raises(InputError, match="'run', and within those 'run/did', 'run/got'"):
        load(tmp_path / "runs.h5")
    assert (
        len(load(tmp_path / "runs.h5", obs="run/seen", action="run/did", reward="run/got", terminated="run/over")) == 2
    )
    with pytest.raises(InputError, match=r"It holds 'runs\.h5'"):
        load(tmp_path)
