import numpy as np
import pytest

from ivope.bench.robots import cases
from ivope.bench.robots.actor import Actor
from ivope.bench.robots.train import actor_of
from ivope.files import data_folder
from ivope.ope.returns import Return

pytest.importorskip("mujoco")


def test_a_saved_actor_acts_as_its_sb3_model(tmp_path):
    from stable_baselines3 import PPO
    from stable_baselines3.common.env_util import make_vec_env
    from stable_baselines3.common.vec_env import VecNormalize

    envs = VecNormalize(make_vec_env("Hopper-v5", 1, seed=0))
    model = PPO("MlpPolicy", envs, n_steps=64, n_epochs=1, seed=0).learn(64)
    actor_of(model, envs).save(tmp_path / "actor.safetensors")
    obs = np.random.default_rng(0).normal(size=(20, 11))
    expected = model.predict(envs.normalize_obs(obs), deterministic=True)[0]
    np.testing.assert_allclose(Actor.load(tmp_path / "actor.safetensors")(obs), expected, atol=1e-6)


def test_the_recipe_names_the_shipped_files():
    steps = cases.recipe()["checkpoints"]
    shipped = {path.stem for path in (data_folder("agents") / "robots").glob("*.safetensors")}
    assert shipped == {f"{robot}_{count}" for robot in cases.ROBOTS for count in steps[robot]}


def test_each_agent_logs_an_equal_share_and_is_two_candidates(monkeypatch, tmp_path):
    monkeypatch.setenv("IVOPE_CACHE", str(tmp_path))
    monkeypatch.setattr(cases.Robot, "batch", 2)
    agents = {str(push): lambda obs, push=push: np.full((len(obs), 3), push, np.float32) for push in (-0.2, 0.2)}
    case = cases.robot_case("Hopper-v5", agents, "pushes", 800, 0, Return(1.0, 2))
    actions = case.data.action.reshape(4, -1)
    np.testing.assert_allclose(actions.mean(1), [-0.2, -0.2, 0.2, 0.2], atol=0.07)
    np.testing.assert_allclose(actions.std(1), [0.15, 0.5, 0.15, 0.5], rtol=0.15)
    # Two steps of standing earn 1 each.
    assert len(case.truth) == 4 and all(abs(value - 2) < 0.2 for value in case.truth.values())
