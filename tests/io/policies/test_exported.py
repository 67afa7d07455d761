"""ONNX and torch.export files, written by torch itself."""

import pickle
import zipfile

import numpy as np
import onnx
import pytest
import torch
from stable_baselines3 import PPO, SAC, TD3

from ivope import InputError
from ivope.cli.main import main
from ivope.io.policies import load_policy, named_policies
from ivope.io.recorder import collect

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::torch.jit.TracerWarning")


class Recipe(torch.nn.Module):
    """As in the section "Exporting models" of SB3's manual."""

    def __init__(self, model):
        super().__init__()
        self.actor = model.policy if isinstance(model, PPO) else model.policy.actor
        self.options = {} if isinstance(model, TD3) else {"deterministic": True}

    def forward(self, observation):
        return self.actor(observation, **self.options)


class Varied(torch.nn.Module):
    def __init__(self):
        super().__init__()
        layers = torch.nn.Linear(5, 8), torch.nn.BatchNorm1d(8), torch.nn.GELU(), torch.nn.Dropout()
        self.layers, self.table = torch.nn.Sequential(*layers), torch.nn.Embedding(4, 2)
        self.register_buffer("scale", torch.arange(4.0))

    def forward(self, obs):
        inputs = torch.cat([obs["x"].view(obs["x"].shape[0], -1), self.table(obs["a/b"])], dim=1)
        first, second = self.layers(inputs).chunk(2, dim=1)
        return (first * self.scale + second.max(1, keepdim=True)[0]).clamp(-torch.inf, 3) + torch.tensor([1.0, 0, 0, 2])


def exported(module, example, path):
    if path.suffix == ".pt2" and torch.__version__ < "2.9":
        pytest.skip("older versions of torch pickle the weights")
    if path.suffix == ".onnx":
        torch.onnx.export(module, example, path, input_names=["obs"], dynamic_axes={"obs": {0: "n"}}, dynamo=False)
    else:
        rows = {0: torch.export.Dim("n")}
        shapes = dict.fromkeys(example, rows) if isinstance(example, dict) else rows
        torch.export.save(torch.export.export(module, (example,), dynamic_shapes=(shapes,)), path)
    return path


def actor(algorithm):
    small = {} if algorithm is PPO else {"buffer_size": 10}
    model = algorithm("MlpPolicy", "Pendulum-v1", seed=0, policy_kwargs={"net_arch": [8]}, **small)
    if algorithm is PPO:
        model.policy.action_net.weight.data *= 500  # so that its mean passes the bounds, as a trained one's does
    return model


@pytest.fixture(scope="module")
def log():
    return collect("Pendulum-v1", None, 300)


@pytest.mark.parametrize(("algorithm", "suffix"), [(SAC, ".onnx"), (TD3, ".onnx"), (PPO, ".onnx"), (TD3, ".pt2")])
def test_sb3_actors_need_their_bounds_and_then_act_as_predict(algorithm, suffix, log, tmp_path):
    model = actor(algorithm)
    path = exported(Recipe(model).eval(), torch.zeros(2, 3), tmp_path / f"actor{suffix}")
    with pytest.raises(InputError, match=r"actions run from -(2|1\.9\d) to .*--action-bounds"):
        named_policies(path)[0].check(log)
    for bounds in ((-2, 2), model.action_space):
        (policy,) = named_policies(path, action_bounds=bounds)
        policy.check(log)
        np.testing.assert_allclose(policy.act(log.obs), model.predict(log.obs, deterministic=True)[0], atol=1e-5)


def test_a_tanh_needs_no_bounds_where_they_are_its_own(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    module = torch.nn.Sequential(torch.nn.Linear(2, 1), torch.nn.Tanh())
    path = exported(module, torch.zeros(2, 2), tmp_path / "actor.onnx")
    named_policies(path)[0].check(collect("MountainCarContinuous-v0", None, 300))
    line = "collect --env MountainCarContinuous-v0 --rows 5 --out log.npz --policy actor.onnx --action-bounds"
    assert main([*line.split(), "-1", "-0.5"]) == 0
    assert (np.abs(np.load("log.npz")["action"] + 0.75) < 0.25).all()
    assert main([*line.split(), "1", "-1"]) == 2 and "low below high" in capsys.readouterr().err


def test_an_onnx_policy_travels_whole(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    module, obs = torch.nn.Linear(3, 2), torch.randn(4, 3)
    model = onnx.load(exported(module, obs, tmp_path / "actor.onnx"))
    onnx.save(model, "actor.onnx", save_as_external_data=True, location="weights", size_threshold=0)
    sent = pickle.dumps(load_policy("actor.onnx"))
    (tmp_path / "weights").unlink()
    exported(torch.nn.Linear(3, 2), obs, tmp_path / "actor.onnx")  # what a worker has under that name
    np.testing.assert_allclose(pickle.loads(sent)(obs.numpy()), module(obs).detach(), atol=1e-6)


def test_a_torch_export_file_is_run_without_unpickling(tmp_path, monkeypatch):
    module, obs = Varied(), {"x": torch.randn(9, 3, 1), "a/b": torch.arange(9) % 4}
    module(obs)  # gives the batch normalisation some statistics
    with pytest.raises(InputError, match=r"call eval\(\)"):
        load_policy(exported(module, obs, tmp_path / "training.pt2"))
    path = exported(module.eval(), obs, tmp_path / "varied.pt2")
    with monkeypatch.context() as patch:
        patch.delattr(torch, "load")
        act = load_policy(path)
    act = pickle.loads(pickle.dumps(act))
    few = {key: obs[key][:5] for key in sorted(obs)}
    np.testing.assert_allclose(act({key: part.numpy() for key, part in few.items()}), module(few).detach(), atol=1e-6)

    for change, message in {
        ("aten.gelu.default", "aten.from_file.default"): "outside the allow-list",
        ("torch.ops.aten.gelu.default", "os.getcwd"): "outside the allow-list",
        ('"use_pickle": false', '"use_pickle": true'): "is pickled",
        ('"nodes"', '"lost"'): "damaged",
    }.items():
        with zipfile.ZipFile(path) as old, zipfile.ZipFile(tmp_path / "edited.pt2", "w") as new:
            for name in old.namelist():
                new.writestr(name, old.read(name).replace(*map(str.encode, change)))
        with pytest.raises(InputError, match=rf"edited\.pt2.*{message}"):
            load_policy(tmp_path / "edited.pt2")
