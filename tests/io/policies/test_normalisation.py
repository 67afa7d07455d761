import gymnasium
import numpy as np
import pytest
from stable_baselines3 import A2C, DQN, TD3
from stable_baselines3.common.callbacks import CheckpointCallback
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import VecFrameStack, VecNormalize

from ivope import InputError
from ivope.io.policies import load_policy, named_policies
from ivope.io.recorder import collect

OBS = np.random.default_rng(0).normal(0, 0.3, (200, 4)).astype(np.float32)


def trained(algorithm, normalise=True, task="CartPole-v1", n_envs=1, seed=0, steps=200, callback=None, **wrapping):
    env = make_vec_env(task, n_envs, seed=seed)
    env = VecNormalize(env, **wrapping) if normalise else env
    quick = {"n_steps": 50} if algorithm is A2C else {"buffer_size": 1000, "learning_starts": 1000}
    return algorithm("MlpPolicy", env, seed=seed, policy_kwargs={"net_arch": [16]}, **quick).learn(steps, callback)


def expected(model, wrapper=None, obs=OBS):
    return model.predict((wrapper or model.env).normalize_obs(obs), deterministic=True)[0]


@pytest.fixture(scope="module", params=[A2C, DQN])
def model(request):
    model = trained(request.param)
    assert not np.array_equal(expected(model), model.predict(OBS, deterministic=True)[0])
    return model


def save(model, folder, checkpoint, *statistics):
    model.save(folder / checkpoint)
    for name in statistics:
        (folder / name).parent.mkdir(exist_ok=True)
        model.env.save(folder / name)
    return folder / checkpoint


@pytest.mark.parametrize(
    "layout",
    [
        ("Task-v1.zip", "Task-v1/vecnormalize.pkl", "Other-v1/vecnormalize.pkl"),
        ("best_model.zip", "Task-v1/vecnormalize.pkl"),
        ("rl_model_200_steps.zip", "Task-v1/vecnormalize.pkl"),
        ("final.zip", "vec_normalize.pkl", "rl_model_vecnormalize_100_steps.pkl"),
        ("a.zip", "a_vecnormalize.pkl", "vecnormalize.pkl"),
    ],
)
def test_statistics_are_found_beside_a_checkpoint(model, layout, tmp_path):
    assert np.array_equal(load_policy(save(model, tmp_path, *layout))(OBS), expected(model))


def test_statistics_are_given_declined_or_taken_from_a_live_model(model, tmp_path):
    path = save(model, tmp_path, "a.zip", "far/stats.pkl")
    for act in (
        load_policy(model),
        *(load_policy(path, vecnormalize=s) for s in (model.env, tmp_path / "far/stats.pkl")),
    ):
        assert np.array_equal(act(OBS), expected(model))
    assert np.array_equal(load_policy(model, vecnormalize=False)(OBS), model.predict(OBS, deterministic=True)[0])
    assert np.array_equal(load_policy(lambda obs: obs, vecnormalize=model.env)(OBS), model.env.normalize_obs(OBS))
    with pytest.raises(InputError, match=r"\(4,\).*\(3,\)"):
        load_policy(lambda obs: obs, vecnormalize=model.env)(OBS[:, :3])
    with pytest.raises(InputError, match=r"a\.zip"):
        load_policy(path, vecnormalize=path)


def test_several_candidates_are_an_error(model, tmp_path):
    with pytest.raises(InputError, match="several VecNormalize files"):
        load_policy(save(model, tmp_path, "a.zip", "vecnormalize.pkl", "vec_normalize_old.pkl"))


@pytest.mark.parametrize("algorithm", [A2C, DQN])
def test_each_of_a_callbacks_checkpoints_gets_its_own_statistics(algorithm, tmp_path):
    model = trained(algorithm, callback=CheckpointCallback(50, tmp_path, "run_1", save_vecnormalize=True))
    for steps in (50, 100, 200):
        path, own = tmp_path / f"run_1_{steps}_steps.zip", tmp_path / f"run_1_vecnormalize_{steps}_steps.pkl"
        wrapper = VecNormalize.load(own, model.env.venv)
        assert np.array_equal(load_policy(path)(OBS), expected(algorithm.load(path), wrapper))
    own.unlink()
    with pytest.raises(InputError, match="statistics are missing"):
        load_policy(path)


def test_a_model_reloaded_without_its_environment_is_an_error(tmp_path):
    with pytest.raises(InputError, match="statistics are missing"):
        load_policy(A2C.load(save(trained(A2C), tmp_path, "a.zip")))


def test_a_zip_that_was_loaded_and_saved_again_still_needs_its_statistics(tmp_path):
    model = trained(A2C)
    again = A2C.load(save(model, tmp_path, "a.zip"), env=model.env)
    for source in (save(again, tmp_path, "b.zip"), A2C.load(tmp_path / "a.zip", env=make_vec_env("CartPole-v1"))):
        with pytest.raises(InputError, match="statistics are missing"):
            load_policy(source)
    assert np.array_equal(load_policy(save(again, tmp_path, "b.zip", "vecnormalize.pkl"))(OBS), expected(model))

    raw = trained(A2C, normalise=False)
    path = save(A2C.load(save(raw, tmp_path, "c.zip"), env=raw.env), tmp_path, "d.zip")
    assert np.array_equal(load_policy(path)(OBS), raw.predict(OBS, deterministic=True)[0])


def test_frames_stacked_after_normalising(tmp_path):
    normalised = VecNormalize(make_vec_env("Pendulum-v1", seed=0))
    model = A2C("MlpPolicy", VecFrameStack(normalised, 3), seed=0).learn(50)
    model.save(tmp_path / "a.zip")
    normalised.save(tmp_path / "vecnormalize.pkl")
    normalised.training = False
    normalised.venv.seed(5)
    twin = gymnasium.wrappers.FrameStackObservation(gymnasium.make("Pendulum-v1"), 3, padding_type="zero")
    seen, raw, act = model.env.reset(), twin.reset(seed=5)[0], load_policy(tmp_path / "a.zip")
    for _ in range(5):
        action = model.predict(seen, deterministic=True)[0]
        for ours in (act(raw[None]), act(raw.reshape(1, -1)), load_policy(model)(raw[None])):
            np.testing.assert_allclose(ours, action, rtol=1e-4)
        seen, raw = model.env.step(action)[0], twin.step(action[0])[0]
    with pytest.raises(InputError, match=r"FrameStackObservation\(env, 3"):
        act(raw[:1])


def test_a_neighbours_statistics_are_never_applied(model, tmp_path):
    save(model, tmp_path, "normalised.zip", "vecnormalize.pkl")
    on_policy = trained(A2C, normalise=False)
    path = save(on_policy, tmp_path, "a2c.zip")
    assert np.array_equal(load_policy(path)(OBS), on_policy.predict(OBS, deterministic=True)[0])
    with pytest.raises(InputError, match="does not match"):
        load_policy(save(trained(DQN, normalise=False), tmp_path, "dqn.zip"))


def test_statistics_of_rewards_alone_change_nothing(tmp_path):
    model = trained(A2C, norm_obs=False)
    assert np.array_equal(load_policy(save(model, tmp_path, "a.zip", "vecnormalize.pkl"))(OBS), expected(model))


def test_only_the_chosen_keys_of_a_dict_are_normalised(tmp_path):
    def split():
        halves = gymnasium.spaces.Dict({key: gymnasium.spaces.Box(-9, 9, (2,)) for key in ("cart", "pole")})
        return gymnasium.wrappers.TransformObservation(
            gymnasium.make("CartPole-v1"), lambda obs: {"cart": obs[:2], "pole": obs[2:]}, halves
        )

    env = VecNormalize(make_vec_env(split), norm_obs_keys=["pole"], clip_obs=2.0)
    model, obs = A2C("MultiInputPolicy", env, seed=0).learn(20), {"cart": OBS[:, :2], "pole": OBS[:, 2:]}
    assert np.array_equal(
        load_policy(save(model, tmp_path, "a.zip", "vecnormalize.pkl"))(obs), expected(model, obs=obs)
    )


@pytest.mark.parametrize(
    ("algorithm", "task", "n_envs"), [(DQN, "CartPole-v1", 1), (DQN, "CartPole-v1", 4), (TD3, "Pendulum-v1", 1)]
)
def test_off_policy_models_mostly_betray_missing_statistics_and_raw_ones_pass(algorithm, task, n_envs):
    log = collect(task, None, 2000)

    def refused(normalise, seed):
        model = trained(algorithm, normalise, task, n_envs, seed, steps=990)
        model._vec_normalize_env = None  # as after `load`
        try:
            named_policies(model)[0].check(log)
        except InputError as error:
            return "statistics are missing" in str(error)
        return False

    assert sum(refused(True, seed) for seed in range(4)) >= 3
    assert not any(refused(False, seed) for seed in range(4))
