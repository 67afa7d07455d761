import functools
import sys

import numpy as np
import onnx
import pytest
import torch
from onnx import TensorProto, helper, numpy_helper
from scipy.special import softmax

from ivope import InputError
from ivope.io.policies import load_policy, named_policies
from ivope.io.policies.names import default_names

RNG = np.random.default_rng(0)
OBS, WEIGHTS = RNG.normal(size=(7, 4)), RNG.normal(size=(4, 3)).astype(np.float32)


def rule(obs):
    return obs[:, 0] > 0


def test_names():
    assert default_names(["a/x.zip", "b/x.zip", "b/y.1.onnx", "m:f"]) == ["a/x.zip", "b/x.zip", "y.1", "m:f"]
    assert default_names([rule, lambda o: 0, lambda o: 1, functools.partial(rule)]) == [
        "rule",
        "policy_1",
        "policy_2",
        "partial",
    ]
    assert [p.name for p in named_policies({"[red]x": rule, 2: rule})] == ["[red]x", "2"]
    assert [p.name for p in named_policies(act for act in (rule, rule))] == ["rule_1", "rule_2"]
    assert [p.name for p in named_policies(torch.nn.Sequential(torch.nn.ReLU()))] == ["Sequential"]


@pytest.mark.parametrize(
    ("policies", "message"),
    [([], "no policies"), (None, "NoneType"), ({1: rule, "1": rule}, "same name"), (torch.nn.ReLU, "the class ReLU")],
)
def test_what_is_no_policy_is_refused(policies, message):
    with pytest.raises(InputError, match=message):
        named_policies(policies)


def test_functions_are_imported_from_the_current_folder(tmp_path, monkeypatch):
    (tmp_path / "my_rules.py").write_text("def lean(obs):\n    return obs[:, 1] > 0\n")
    (tmp_path / "broken_rules.py").write_text("1 / 0\n")
    monkeypatch.chdir(tmp_path)
    search_path = list(sys.path)
    for spec in ("my_rules:lean", "my_rules.py:lean"):
        assert np.array_equal(load_policy(spec)(OBS), OBS[:, 1] > 0)
    assert len(named_policies(["my_rules:lean"] * 2)) == 1
    for spec, message in {
        "my_rules:x": "offers lean",
        "broken_rules:x": "ZeroDivision",
        "no_rules:x": "no_rules",
    }.items():
        with pytest.raises(InputError, match=message):
            load_policy(spec)
    assert sys.path == search_path
    del sys.modules["my_rules"]


def test_a_torch_module_acts_in_evaluation_mode_and_is_left_as_found():
    module = torch.nn.Sequential(
        torch.nn.Linear(4, 3), torch.nn.BatchNorm1d(3), torch.nn.Dropout(), torch.nn.Softmax(1)
    )
    expected = module.eval()(torch.tensor(OBS).float()).detach()
    module.train()[2].eval()
    assert np.allclose(named_policies(module)[0].probabilities(OBS, 3, RNG), expected)
    assert [part.training for part in module] == [True, True, False, True]
    assert module[1].num_batches_tracked == 0


def test_scores_are_refused_until_the_user_says_what_they_are():
    table = torch.nn.Embedding.from_pretrained(torch.tensor([[1.0, -2, 0], [-1, 0, 3]], dtype=torch.float64))
    obs = np.array([1, 0], np.uint8)
    with pytest.raises(InputError, match=r"logits.*scores=True"):
        named_policies(table)[0].probabilities(obs, 3, RNG)
    assert load_policy(table, scores=True)(obs).tolist() == [[0, 0, 1], [1, 0, 0]]
    assert np.allclose(load_policy(table, scores=True, stochastic=True)(obs), softmax(table.weight[[1, 0]].numpy(), 1))
    with pytest.raises(InputError, match="row 1"):
        load_policy(lambda obs: [[0, -np.inf], [0, np.nan]], scores=True)(obs)


def test_a_module_may_take_a_dict_and_return_a_categorical():
    class Actor(torch.nn.Module):
        def forward(self, obs):
            return torch.distributions.Categorical(logits=obs["x"])

    assert np.allclose(load_policy(Actor())({"x": OBS}), softmax(OBS, 1))


def linear_graph(path, batch):
    graph = helper.make_graph(
        [helper.make_node("MatMul", ["x", "weights"], ["scores"])],
        "linear",
        [helper.make_tensor_value_info("x", TensorProto.FLOAT, [batch, 4])],
        [helper.make_tensor_value_info("scores", TensorProto.FLOAT, [batch, 3])],
        [numpy_helper.from_array(WEIGHTS, "weights")],
    )
    onnx.save(helper.make_model(graph, ir_version=9, opset_imports=[helper.make_opsetid("", 17)]), path)
    return path


@pytest.mark.parametrize("batch", ["rows", 1, 3, 16])
def test_onnx_graphs_of_any_batch_size(batch, tmp_path):
    path = linear_graph(tmp_path / "actor.onnx", batch)
    (policy,) = named_policies(path)
    assert (policy.name, policy.path) == ("actor", str(path))
    for obs in (OBS, {"x": OBS}):
        assert np.allclose(policy.actions(obs, 3, RNG), OBS @ WEIGHTS, atol=1e-5)
    assert np.array_equal(load_policy(path, scores=True)(OBS).argmax(1), (OBS @ WEIGHTS).argmax(1))
    with pytest.raises(InputError, match=r"\(4,\).*\(2,\)"):
        policy.actions(OBS[:, :2], 3, RNG)


def test_doubtful_onnx_files_are_refused(tmp_path):
    path = linear_graph(tmp_path / "actor.onnx", "rows")
    for content in (b"", path.read_bytes()[:40]):
        (tmp_path / "cut.onnx").write_bytes(content)
        with pytest.raises(InputError, match=r"cut\.onnx"):
            load_policy(tmp_path / "cut.onnx")
    (tmp_path / "actor_vecnormalize.pkl").touch()
    with pytest.raises(InputError, match="--vecnormalize none"):
        load_policy(path)
    assert load_policy(path, vecnormalize=False)(OBS).shape == (7, 3)
