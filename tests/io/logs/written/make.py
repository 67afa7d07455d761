"""Writes the files in this folder. It needs tianshou, lz4 and msgpack-numpy, which the tests do not."""

import base64
import json
import pickle
from pathlib import Path

import gymnasium
import numpy as np

FOLDER = Path(__file__).parent


class Counter(gymnasium.Env):
    """Observes (its number, the episode, the step). Even episodes end after 3 steps, and odd ones time out after 4."""

    observation_space, action_space = gymnasium.spaces.Box(0, 99, (3,)), gymnasium.spaces.Discrete(2)

    def __init__(self, number=0):
        self.state = np.float32([number, -1, 0])

    def reset(self, *, seed=None, options=None):
        self.state = self.state * np.float32([1, 1, 0]) + np.float32([0, 1, 0])
        return self.state, {}

    def step(self, action):
        self.state = self.state + np.float32([0, 0, 1])
        odd, step = self.state[1] % 2 == 1, self.state[2]
        return self.state, float(action), bool(step == 3 and not odd), bool(step == 4), {"cost": 10.0 * step}


def tianshou():
    from tianshou.algorithm.random import MARLRandomDiscreteMaskedOffPolicyAlgorithm as Random
    from tianshou.data import Collector, ReplayBuffer, VectorReplayBuffer
    from tianshou.env import DummyVectorEnv

    policy = Random(Counter.action_space).policy
    for name, buffer, envs, steps in (
        ("wrapped", VectorReplayBuffer(20, 2), 2, 30),
        ("unfilled", ReplayBuffer(20, ignore_obs_next=True), 1, 10),
    ):
        vector = DummyVectorEnv([lambda number=number: Counter(number) for number in range(envs)])
        Collector(policy, vector, buffer).collect(n_step=steps, random=True, reset_before_collect=True)
        buffer.save_hdf5(FOLDER / f"tianshou_{name}.hdf5")


def rllib():
    """Two of RLlib's encodings, by the libraries and the calls that its writers use."""
    import lz4.frame
    import msgpack
    import msgpack_numpy
    import pyarrow as pa
    from pyarrow import parquet

    def packed(array):
        return base64.b64encode(lz4.frame.compress(pickle.dumps(array, 5))).decode()

    def buffer(data, lookback):
        return {"data": data, "lookback": lookback, "finalized": isinstance(data, np.ndarray), "space": None}

    lines, items = [], []
    for episode, first, stop in ((1, 2, 4), (0, 0, 3), (1, 0, 2), (2, 1, 3)):  # fragments; episode 2's start is lost
        back = min(first, 1)
        t = np.arange(first - back, stop)
        obs = np.float32([[0, episode, step] for step in (*t, stop)])
        ends = {"is_terminated": stop == 3, "is_truncated": stop == 4}
        last, own = (t == stop - 1)[back:], slice(back, None)
        infos = [{"cost": 10.0 * step} for step in (*t, stop)]
        batch = {"obs": packed(obs[back:-1]), "new_obs": packed(obs[back + 1 :]), "infos": infos[back + 1 :]}
        columns = {"t": t, "eps_id": t * 0 + episode, "actions": t % 2, "rewards": t % 2 * 1.0, "weights": t + 1.0}
        columns |= {"action_prob": (t + 1) / 8, "agent_index": t * 0}
        batch |= {name: column[own].tolist() for name, column in columns.items()}
        batch |= {"terminateds": (last & (stop == 3)).tolist(), "truncateds": (last & (stop == 4)).tolist()}
        lines.append(json.dumps({"type": "SampleBatch"} | batch))
        kind = list if episode == 1 else np.array
        parts = {"observations": obs, "actions": t % 2, "rewards": t % 2 * 1.0}
        state = {name: buffer(kind(part), back) for name, part in parts.items()} | {"infos": buffer(infos, back)}
        state["extra_model_outputs"] = {"action_logp": buffer(kind(np.log((t + 1) / 8)), back)}
        state |= {"id_": f"e{episode}", "t_started": first, "t": stop} | ends
        items.append(msgpack.packb(state, default=msgpack_numpy.encode))
    (FOLDER / "rllib_batches.json").write_text("\n".join(lines) + "\n")
    parquet.write_table(pa.table({"item": items}), FOLDER / "rllib_episodes.parquet")


if __name__ == "__main__":
    tianshou()
    rllib()
