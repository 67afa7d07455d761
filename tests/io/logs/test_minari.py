import json

import minari
import numpy as np
import pytest
from gymnasium import spaces
from minari.data_collector import EpisodeBuffer

from ivope import InputError, load
from ivope.io.logs.episodes import flat_keys
from ivope.ope.data.observations import parts

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

SPACES = {
    "matrix": spaces.Box(-1, 1, (2, 3)),
    "integer": spaces.Discrete(5),
    "nested": spaces.Dict(goal=spaces.Discrete(3), arm=spaces.Tuple([spaces.Box(0, 1, (2,)), spaces.Discrete(2)])),
    "image": spaces.Box(0, 255, (32, 32, 3), np.uint8),
}


def samples(space, count):
    if isinstance(space, spaces.Dict):
        return {key: samples(part, count) for key, part in space.items()}
    if isinstance(space, spaces.Tuple):
        return tuple(samples(part, count) for part in space)
    if isinstance(space, spaces.Text):
        return [space.sample() for _ in range(count)]
    return np.array([space.sample() for _ in range(count)])


@pytest.fixture
def create(tmp_path, monkeypatch):
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path))

    def create(space, data_format="hdf5"):
        space.seed(0)
        episodes = [
            EpisodeBuffer(
                observations=samples(space, length + 1),
                actions=np.arange(length) % 2,
                rewards=list(np.arange(length) + float(number)),
                terminations=[False] * (length - 1) + [number % 2 == 0],
                infos={"cost": [10.0 * step for step in range(length + 1)]},
                truncations=[False] * (length - 1) + [number % 2 == 1],
            )
            for number, length in enumerate([2, 3, 1] * 4)  # more than ten, as episode_10 sorts before episode_2
        ]
        return minari.create_dataset_from_buffers(
            "toy/log-v0", episodes, observation_space=space, action_space=spaces.Discrete(4), data_format=data_format
        )

    return create


@pytest.mark.parametrize("data_format", ["hdf5", "arrow", "parquet"])
@pytest.mark.parametrize("kind", SPACES)
def test_matches_minari_itself(kind, data_format, create, tmp_path):
    dataset = create(SPACES[kind], data_format)
    episodes = list(dataset)
    observed = [parts(flat_keys(episode.observations)) for episode in episodes]
    for source in ("toy/log-v0", tmp_path / "toy/log-v0/data", dataset):
        data = load(source)
        for key in observed[0]:
            np.testing.assert_array_equal(parts(data.obs)[key], np.concatenate([each[key][:-1] for each in observed]))
            np.testing.assert_array_equal(
                parts(data.next_obs)[key], np.concatenate([each[key][1:] for each in observed])
            )
        for name, key in {"action": "actions", "reward": "rewards", "terminated": "terminations"}.items():
            np.testing.assert_array_equal(
                getattr(data, name), np.concatenate([getattr(each, key) for each in episodes])
            )
        assert (data.n_actions, data.truncated.sum(), data.episode_index.max()) == (4, 6, 11)


@pytest.mark.parametrize("data_format", ["hdf5", "arrow"])
@pytest.mark.parametrize("beside", [spaces.Discrete(3), spaces.Box(0, 1, (2,))], ids=["a table", "arrays"])
def test_text_observations_and_infos(beside, data_format, create):
    dataset = create(spaces.Dict(mission=spaces.Text(2, charset="abé"), other=beside), data_format)
    missions = [text for episode in dataset for text in episode.observations["mission"][:-1]]
    texts = sorted({text for episode in dataset for text in episode.observations["mission"]})
    for source in ("toy/log-v0", dataset):
        data = load(source, outcomes="cost")
        assert data.outcomes["cost"].tolist() == [10, 20, 10, 20, 30, 10] * 4
        if data.schema:
            assert list(data.schema.restore(data.obs)["mission"]) == missions
        else:
            assert [texts[code] for code in data.obs["mission"]] == missions and texts[0] in data.notes[0]


def test_the_named_environment_is_never_built(create, tmp_path):
    create(SPACES["integer"])
    described = tmp_path / "toy/log-v0/data/metadata.json"
    metadata = {"env_spec": json.dumps({"id": "Absent-v0", "entry_point": "absent_module:Env"}), "total_steps": 24}
    described.write_text(json.dumps(metadata))
    assert len(load("toy/log-v0")) == 24
    described.write_text(json.dumps(metadata | {"total_steps": 25}))
    with pytest.raises(InputError, match="declares 25"):
        load("toy/log-v0")
    with pytest.raises(InputError, match="nothing is downloaded"):
        load("toy/other-v0")
