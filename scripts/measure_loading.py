"""Measures the time and peak memory of `ivope.load` on a large log in each format. Linux only.

python scripts/measure_loading.py [--rows N] [--only NAME]...
"""

import argparse
import base64
import importlib
import json
import pickle
import re
import subprocess
import sys
import tempfile
import time
import timeit
from collections.abc import Callable, Iterator
from pathlib import Path

import h5py
import numpy as np
import pyarrow as pa
from pyarrow import parquet

import ivope
from ivope.ope.data.transitions import Transitions

EPISODE_STEPS = 1000
OBS_SIZE = 4


def make_log(rows: int) -> Transitions:
    rng, episodes = np.random.default_rng(0), rows // EPISODE_STEPS
    paths = rng.standard_normal((episodes, EPISODE_STEPS + 1, OBS_SIZE), dtype=np.float32)
    obs, next_obs = paths[:, :-1].reshape(-1, OBS_SIZE), paths[:, 1:].reshape(-1, OBS_SIZE)
    ends = np.arange(1, len(obs) + 1) % (2 * EPISODE_STEPS)
    action, reward = rng.integers(0, 3, len(obs)), rng.random(len(obs), dtype=np.float32)
    return Transitions(obs, action, reward, next_obs, ends == 0, ends == EPISODE_STEPS)


def d4rl_arrays(data: Transitions) -> dict:
    names = {"observations": "obs", "actions": "action", "rewards": "reward", "terminals": "terminated"}
    return {key: getattr(data, name) for key, name in names.items()} | {"timeouts": data.truncated}


def write_npz(data: Transitions, path: Path) -> None:
    with path.open("wb") as file:
        np.savez(file, **d4rl_arrays(data))


def write_d4rl(data: Transitions, path: Path) -> None:
    with h5py.File(path, "w") as file:
        file.update(d4rl_arrays(data) | {"next_observations": data.next_obs})


def write_d3rlpy(data: Transitions, path: Path) -> None:
    with h5py.File(path, "w") as file:
        file["num_episodes"] = len(data) // EPISODE_STEPS
        for number, start in enumerate(range(0, len(data), EPISODE_STEPS)):
            rows = slice(start, start + EPISODE_STEPS)
            for key, array in {"observations": data.obs, "actions": data.action, "rewards": data.reward}.items():
                file[f"{key}_{number}"] = array[rows]
            file[f"terminated_{number}"] = data.terminated[rows][-1]


def write_minari(data: Transitions, path: Path) -> None:
    path.mkdir()
    columns = {"actions": data.action, "rewards": data.reward, "terminations": data.terminated}
    with h5py.File(path / "main_data.hdf5", "w") as file:
        for number, start in enumerate(range(0, len(data), EPISODE_STEPS)):
            rows, episode = slice(start, start + EPISODE_STEPS), file.create_group(f"episode_{number}")
            episode["observations"] = np.r_[data.obs[rows], data.next_obs[rows][-1:]]
            episode.update({key: array[rows] for key, array in (columns | {"truncations": data.truncated}).items()})


def write_parquet(data: Transitions, path: Path) -> None:
    columns = {
        f"{name}_{index}": getattr(data, name)[:, index] for name in ("obs", "next_obs") for index in range(OBS_SIZE)
    }
    columns |= {name: getattr(data, name) for name in ("action", "reward", "terminated", "truncated")}
    parquet.write_table(pa.table(columns | {"episode": data.episode_index}), path)


def episodes(data: Transitions, **names: str) -> Iterator[dict[str, np.ndarray]]:
    """Each episode's arrays, under a library's own names."""
    for start in range(0, len(data), EPISODE_STEPS):
        yield {key: getattr(data, name)[start : start + EPISODE_STEPS] for key, name in names.items()}


def write_rllib(data: Transitions, path: Path) -> None:
    names = {"actions": "action", "rewards": "reward", "terminateds": "terminated", "truncateds": "truncated"}
    with path.open("w") as file:
        for episode in episodes(data, obs="obs", new_obs="next_obs", eps_id="episode_index", **names):
            packed = {key: pa.compress(pickle.dumps(episode.pop(key)), "lz4") for key in ("obs", "new_obs")}
            batch = {key: base64.b64encode(content).decode() for key, content in packed.items()}
            print(json.dumps(batch | {key: array.tolist() for key, array in episode.items()}), file=file)


def write_robomimic(data: Transitions, path: Path) -> None:
    names = {"obs/state": "obs", "next_obs/state": "next_obs", "actions": "action", "rewards": "reward"}
    with h5py.File(path, "w") as file:
        for number, episode in enumerate(episodes(data, **names)):
            file.create_group(f"data/demo_{number}").update(episode | {"dones": np.zeros(EPISODE_STEPS)})


def write_tianshou(data: Transitions, path: Path) -> None:
    arrays = {"obs": data.obs, "obs_next": data.next_obs, "act": data.action, "rew": data.reward}
    with h5py.File(path, "w") as file:
        file.create_group("_meta").update(arrays | {"terminated": data.terminated, "truncated": data.truncated})
        file["last_index"] = [len(data) - 1]
        file.attrs.update(maxsize=len(data), _size=len(data), _insertion_idx=0, _save_obs_next=True, stack_num=1)


def write_lerobot(data: Transitions, path: Path) -> None:
    columns = {"next.reward": data.reward, "next.done": data.terminated, "next.truncated": data.truncated}
    columns |= {"observation.state": pa.FixedSizeListArray.from_arrays(data.obs.ravel(), OBS_SIZE)}
    parquet.write_table(pa.table(columns | {"action": data.action, "episode_index": data.episode_index}), path)


def write_buffer(data: Transitions, path: Path) -> None:
    from gymnasium import spaces
    from stable_baselines3.common.buffers import ReplayBuffer

    buffer = ReplayBuffer(len(data), spaces.Box(-9, 9, (OBS_SIZE,)), spaces.Discrete(3), "cpu", n_envs=4)
    stored = {"observations": data.obs, "next_observations": data.next_obs, "actions": data.action}
    stored |= {"rewards": data.reward, "dones": data.terminated | data.truncated, "timeouts": data.truncated}
    for name, array in stored.items():
        by_env = getattr(buffer, name).swapaxes(0, 1)
        by_env[:] = array.reshape(by_env.shape)
    buffer.full = True
    with path.open("wb") as file:
        pickle.dump(buffer, file, pickle.HIGHEST_PROTOCOL)


WRITERS: dict[str, Callable[[Transitions, Path], None]] = {
    "ivope": Transitions.save,
    "npz": write_npz,
    "sb3": write_buffer,
    "d4rl": write_d4rl,
    "d3rlpy": write_d3rlpy,
    "minari": write_minari,
    "parquet": write_parquet,
    "rllib": write_rllib,
    "robomimic": write_robomimic,
    "tianshou": write_tianshou,
    "lerobot": write_lerobot,
}


def resident_bytes(kind: str) -> int:
    return 1024 * int(re.findall(rf"{kind}:\s+(\d+)", Path("/proc/self/status").read_text())[0])


def measure(path: str) -> dict[str, float]:
    """Run in a process of its own. The memory that the imported libraries take is not counted."""
    for module in ("ivope.io.logs.hdf5", "ivope.io.logs.tables", "pandas"):
        importlib.import_module(module)
    before = resident_bytes("VmRSS")
    data = ivope.load(path)
    peak = resident_bytes("VmHWM") - before
    seconds = min(timeit.repeat(lambda: ivope.load(path), timer=time.process_time, number=1, repeat=3))
    held = (part for value in vars(data).values() for part in (value.values() if isinstance(value, dict) else [value]))
    size = sum(part.nbytes for part in held if isinstance(part, np.ndarray))
    return {"seconds": seconds, "size": size, "peak": peak}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=2_000_000)
    parser.add_argument("--only", action="append", choices=WRITERS)
    parser.add_argument("--measure", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.measure:
        print(json.dumps(measure(args.measure)))
        return
    data = make_log(args.rows)
    print("| format | CPU-seconds | arrays, MB | peak, MB | peak / arrays |\n|---|---|---|---|---|")
    for name in args.only or WRITERS:
        with tempfile.TemporaryDirectory() as folder:
            WRITERS[name](data, Path(folder) / name)
            output = subprocess.check_output([sys.executable, __file__, "--measure", Path(folder) / name])
        seconds, size, peak = json.loads(output).values()
        print(f"| {name} | {seconds:.2f} | {size / 1e6:.0f} | {peak / 1e6:.0f} | {peak / size:.2f} |", flush=True)


if __name__ == "__main__":
    main()
