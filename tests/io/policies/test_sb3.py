import base64
import io
import json
import os
import pickle
import random
import zipfile

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium import spaces
from sb3_contrib import ARS, QRDQN, TQC, TRPO, CrossQ, MaskablePPO, RecurrentPPO
from scipy.stats import ks_2samp
from stable_baselines3 import A2C, DDPG, DQN, PPO, SAC, TD3
from stable_baselines3.common.policies import ActorCriticPolicy
from stable_baselines3.common.torch_layers import FlattenExtractor
from stable_baselines3.common.vec_env import DummyVecEnv, VecNormalize

import ivope
from ivope import InputError
from ivope.io import pickles
from ivope.io.logs import limits
from ivope.io.policies import load_policy, named_policies
from ivope.io.recorder import collect
from ivope.ope.data.actions import Labels

VECTOR = spaces.Box(-3, 3, (5,))
IMAGE = spaces.Box(0, 255, (36, 36, 3), np.uint8)
UNSORTED = spaces.Dict([("z", VECTOR), ("a", spaces.Box(-3, 3, (2,))), ("m", spaces.Discrete(4))])
CHOICE = spaces.Discrete(4)
FORCE = spaces.Box(np.float32([-1, 0]), np.float32([0.5, 4]))


class Spaces(gymnasium.Env):
    def __init__(self, observation_space, action_space):
        self.observation_space, self.action_space = observation_space, action_space


def build(algorithm, observations=VECTOR, actions=CHOICE, policy="MlpPolicy", options=None, **network):
    small = {} if algorithm in (PPO, A2C, TRPO, ARS, MaskablePPO, RecurrentPPO) else {"buffer_size": 10}
    network = ({} if policy == "LinearPolicy" else {"net_arch": [16, 8]}) | network
    model = algorithm(policy, Spaces(observations, actions), seed=0, policy_kwargs=network, **small, **options or {})
    with torch.no_grad():  # a fresh network barely depends on its input
        for weight in model.policy.parameters():
            weight += torch.randn_like(weight) / weight[0].numel() ** 0.5 * (weight.ndim > 1)
    return model


def sample(space, n=64):
    batch = gymnasium.vector.utils.batch_space(space, n)
    batch.seed(0)
    return batch.sample()


def saved(model, folder):
    model.save(folder / "model.zip")
    return folder / "model.zip"


def rewritten(path, settings=None, weights=None):
    """A copy of a checkpoint with some of its settings, or its weights, replaced."""
    with zipfile.ZipFile(path) as old, zipfile.ZipFile(path.with_name("edited.zip"), "w") as new:
        new.writestr("data", json.dumps(json.loads(old.read("data")) | (settings or {})))
        buffer = io.BytesIO()
        torch.save(weights, buffer)
        new.writestr("policy.pth", old.read("policy.pth") if weights is None else buffer.getvalue())
    return path.with_name("edited.zip")


def with_batch_statistics(model):
    model.policy.actor.train()(torch.tensor(sample(VECTOR)) * 30)
    return model


MODELS = {
    "dqn": lambda: build(DQN, activation_fn=torch.nn.ELU),
    "dqn on integers": lambda: build(DQN, spaces.Discrete(9)),
    "sac on images": lambda: build(SAC, IMAGE, FORCE, "CnnPolicy", features_extractor_kwargs={"features_dim": 16}),
    "ppo": lambda: build(PPO, net_arch={"pi": [8], "vf": [4, 4]}, share_features_extractor=False),
    "ppo on a dict": lambda: build(PPO, UNSORTED, FORCE, "MultiInputPolicy"),
    "ppo on a dict with an image": lambda: build(PPO, spaces.Dict(x=IMAGE, y=VECTOR), FORCE, "MultiInputPolicy"),
    "ppo with several choices": lambda: build(PPO, spaces.MultiDiscrete([3, 4]), spaces.MultiDiscrete([2, 3])),
    "a2c": lambda: build(A2C, spaces.MultiBinary(6)),
    "ppo continuous": lambda: build(PPO, actions=FORCE, log_std_init=-1.0),
    "ppo gsde": lambda: build(PPO, actions=FORCE, options={"use_sde": True}, squash_output=True, log_std_init=-2),
    "sac": lambda: build(SAC, actions=FORCE),
    "sac gsde": lambda: build(SAC, actions=FORCE, options={"use_sde": True}),
    "td3": lambda: build(TD3, UNSORTED, FORCE, "MultiInputPolicy", share_features_extractor=True),
    "ddpg": lambda: build(DDPG, actions=FORCE),
    "qr-dqn": lambda: build(QRDQN, n_quantiles=5),
    "tqc": lambda: build(TQC, UNSORTED, FORCE, "MultiInputPolicy", n_quantiles=5),
    "tqc gsde": lambda: build(TQC, actions=FORCE, options={"use_sde": True}),
    "crossq": lambda: with_batch_statistics(build(CrossQ, actions=FORCE, renorm_warmup_steps=1000)),
    "trpo": lambda: build(TRPO),
    "ars": lambda: build(ARS, with_bias=False),
    "ars linear": lambda: build(ARS, actions=FORCE, policy="LinearPolicy"),
}


@pytest.mark.parametrize("name", MODELS)
def test_zips_and_live_models_act_exactly_as_predict(name, tmp_path):
    model = MODELS[name]()
    obs = sample(model.env.envs[0].observation_space)
    expected = model.predict(obs, deterministic=True)[0]
    assert len(np.unique(expected)) > 1
    for source in (saved(model, tmp_path), str(tmp_path / "model"), model, model.policy):
        assert np.array_equal(load_policy(source)(obs), expected)


@pytest.mark.parametrize("name", ["ppo continuous", "ppo gsde", "sac", "sac gsde", "tqc gsde", "crossq"])
def test_sampled_actions_are_distributed_as_in_predict(name, tmp_path):
    model = MODELS[name]()
    obs = sample(VECTOR, 1).repeat(3000, axis=0) / 10
    act = load_policy(saved(model, tmp_path), stochastic=True)
    if model.use_sde:
        model.policy.reset_noise(len(obs))
    ours, theirs = act(obs, rng=np.random.default_rng(0)), model.predict(obs)[0]
    assert ks_2samp(ours, theirs).pvalue.min() > 1e-3
    assert np.array_equal(ours, act(obs, rng=np.random.default_rng(0)))


def test_stochastic_discrete_forms_give_the_models_probabilities(tmp_path):
    ppo, dqn, obs = build(PPO), build(DQN), sample(VECTOR, 1)
    shares = np.bincount(ppo.predict(obs.repeat(20_000, axis=0))[0], minlength=4) / 20_000
    assert np.allclose(load_policy(saved(ppo, tmp_path), stochastic=True)(obs), shares, atol=0.015)
    dqn.exploration_rate = 0.2
    expected = 0.05 + 0.8 * np.eye(4)[dqn.predict(obs, deterministic=True)[0]]
    assert np.allclose(load_policy(saved(dqn, tmp_path), stochastic=True)(obs), expected)
    assert np.allclose(load_policy(dqn, epsilon=0.2)(obs), expected)


@pytest.mark.parametrize("algorithm", [PPO, MaskablePPO])
@pytest.mark.parametrize("space", [spaces.MultiDiscrete([2, 3]), spaces.MultiBinary(3)], ids=str)
def test_each_component_of_an_action_is_sampled_as_in_predict(algorithm, space, tmp_path):
    model, obs = build(algorithm, actions=space), sample(VECTOR, 1).repeat(10_000, axis=0)
    ours = load_policy(saved(model, tmp_path), stochastic=True)(obs, rng=np.random.default_rng(0))
    for value in range(3):
        assert np.allclose((ours == value).mean(0), (model.predict(obs)[0] == value).mean(0), atol=0.025)


def test_masks_come_from_a_function_or_from_the_observation(tmp_path):
    def allowed(obs):
        return np.arange(4) % 2 == (obs[:, :1] > 0)

    model, obs = build(MaskablePPO), sample(VECTOR)
    path, masked = saved(model, tmp_path), model.predict(obs, deterministic=True, action_masks=allowed(obs))[0]
    assert np.array_equal(load_policy(path, masks=allowed)(obs), masked)
    assert np.array_equal(load_policy(path, masks="legal")({"state": obs, "legal": allowed(obs)}), masked)
    assert np.array_equal(load_policy(path, masks=allowed, stochastic=True)(obs) > 1e-9, allowed(obs))
    unmasked = load_policy(path)
    assert np.array_equal(unmasked(obs), model.predict(obs, deterministic=True)[0]) and "no masks" in unmasked.notes[0]
    assert not np.array_equal(unmasked(obs), masked) and np.array_equal(unmasked(obs, allowed=allowed(obs)), masked)
    with pytest.raises(InputError, match=r"give shape \(64, 4\)"):
        load_policy(path, masks=lambda obs: allowed(obs)[:, :3])(obs)

    model = build(MaskablePPO, spaces.Dict(x=VECTOR, action_mask=spaces.MultiBinary(4)), policy="MultiInputPolicy")
    both = {"x": obs, "action_mask": allowed(obs)}
    masked = model.predict(both, deterministic=True, action_masks=allowed(obs))[0]
    assert np.array_equal(load_policy(saved(model, tmp_path))(both), masked)


def test_a_recurrent_policy_is_refused(tmp_path):
    with pytest.raises(InputError, match="is recurrent"):
        load_policy(saved(build(RecurrentPPO, policy="MlpLstmPolicy", lstm_hidden_size=4), tmp_path))


def test_loading_and_acting_leave_random_state_and_the_model_alone(tmp_path):
    model = build(SAC, actions=FORCE, options={"use_sde": True, "gamma": 0.9})
    path = saved(model, tmp_path)
    model.policy.set_training_mode(True)
    modes = [part.training for part in model.policy.modules()]

    def state():
        return random.getstate(), pickle.dumps(np.random.get_state()), torch.get_rng_state().tolist()  # noqa: NPY002

    before = state()
    for stochastic in (False, True):
        for policy in named_policies([path, model], stochastic=stochastic):
            policy.actions(sample(VECTOR), 2, np.random.default_rng(0))
            assert policy.gamma == 0.9
    assert state() == before
    assert [part.training for part in model.policy.modules()] == modes


def test_a_callers_float64_default_changes_nothing(tmp_path):
    model, obs = build(SAC, actions=FORCE), sample(VECTOR)
    path, expected = saved(model, tmp_path), model.predict(obs, deterministic=True)[0]
    torch.set_default_dtype(torch.float64)
    try:
        assert np.array_equal(load_policy(path)(obs), expected)
    finally:
        torch.set_default_dtype(torch.float32)


def test_a_checkpoint_for_another_task_is_refused(tmp_path):
    rng, (policy,) = np.random.default_rng(0), named_policies(saved(build(DQN), tmp_path))
    shown = policy.actions_shown(sample(VECTOR), rng, None, Labels((0,), 1))
    assert (policy.name, policy.path, len(shown.names)) == ("model", str(tmp_path / "model.zip"), 4)
    with pytest.raises(InputError, match=r"'model'.*\(5,\).*\(3,\)"):
        policy.probabilities(np.zeros((5, 3)), 4, rng)
    with pytest.raises(InputError, match="takes discrete actions"):
        policy.actions(sample(VECTOR), 1, rng)
    with pytest.raises(InputError, match="takes 4 actions, but the log has 6"):
        policy.probabilities(sample(VECTOR), 6, rng)
    with pytest.raises(InputError, match="epsilon needs discrete"):
        load_policy(build(DDPG, actions=FORCE), epsilon=0.1)


@pytest.mark.parametrize("where", ["extractor", "policy"])
def test_custom_code_needs_trust(where, tmp_path):
    class Doubling(FlattenExtractor):
        def forward(self, observations):
            return 2 * observations

    class Mirrored(ActorCriticPolicy):
        def _predict(self, observation, deterministic=False):
            return 3 - super()._predict(observation, deterministic)

    model = build(PPO, features_extractor_class=Doubling) if where == "extractor" else build(PPO, policy=Mirrored)
    path, obs = saved(model, tmp_path), sample(VECTOR)
    with pytest.raises(InputError, match=r"model.zip needs custom code.*--trust"):
        load_policy(path)
    assert np.array_equal(load_policy(path, trust=True)(obs), model.predict(obs, deterministic=True)[0])


@pytest.mark.parametrize(
    "entry", ["policy_class", "observation_space", "_last_obs", "gamma", "weights", "policy_kwargs"]
)
def test_no_pickle_in_a_checkpoint_is_run(entry, tmp_path):
    class MakesFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    path = saved(build(DQN), tmp_path)
    payload = {":serialized:": base64.b64encode(pickle.dumps(MakesFolder())).decode()}
    edited = rewritten(path, weights=MakesFolder()) if entry == "weights" else rewritten(path, {entry: payload})
    with pytest.raises(InputError, match=r"edited\.zip"):
        load_policy(edited)
    assert not (tmp_path / "ran").exists()


def test_damaged_and_oversized_files_are_named(tmp_path, monkeypatch):
    path = saved(build(DQN), tmp_path)
    np.savez(tmp_path / "log.npz", obs=[1])
    for name, content in {"cut.zip": path.read_bytes()[:3000], "empty.zip": b"", "weights.pt": b"x"}.items():
        (tmp_path / name).write_bytes(content)
    for name in ("cut.zip", "empty.zip", "weights.pt", "log.npz", "absent.zip", ""):
        with pytest.raises(InputError, match=str(tmp_path / name)):
            load_policy(tmp_path / name)
    with pytest.raises(InputError, match="larger network"):
        load_policy(rewritten(path, {"policy_kwargs": {"net_arch": [10**5, 10**5]}}))
    monkeypatch.setattr(limits, "MAX_MODEL_BYTES", 1000)
    monkeypatch.delattr(zipfile.ZipFile, "read")
    with pytest.raises(InputError, match="the limit is"):
        load_policy(path)


def test_layers_shared_with_the_critic_in_old_checkpoints(tmp_path):
    model, obs = build(PPO), sample(VECTOR)
    old = {
        key.replace("policy_net.0", "shared_net.0").replace("policy_net.2", "policy_net.0"): weight
        for key, weight in model.policy.state_dict().items()
    }
    path = rewritten(saved(model, tmp_path), {"policy_kwargs": {"net_arch": [16, {"pi": [8], "vf": [8]}]}}, old)
    assert np.array_equal(load_policy(path)(obs), model.predict(obs, deterministic=True)[0])


@pytest.mark.parametrize(
    ("file", "task", "least_return"),
    [
        ("a2c-CartPole-v1.zip", "CartPole-v1", 500),
        ("dqn-CartPole-v1.zip", "CartPole-v1", 500),
        ("ppo-CartPole-v1.zip", "CartPole-v1", 500),
        ("sac-Pendulum-v1.zip", "Pendulum-v1", -300),
        ("ppo-Acrobot-v1/Acrobot-v1.zip", "Acrobot-v1", -110),
    ],
)
def test_published_checkpoints_do_their_tasks(outside, file, task, least_return):
    (policy,) = named_policies(outside / "rl-trained-agents" / file)
    log = collect(task, policy, 1000)
    policy.check(log)
    assert log.reward.sum() / (log.terminated | log.truncated).sum() >= least_return


def test_the_zoos_statistics_are_applied_and_missed(outside, tmp_path):
    path = outside / "rl-trained-agents/ppo-Acrobot-v1/Acrobot-v1.zip"
    wrapper = VecNormalize(DummyVecEnv([lambda: gymnasium.make("Acrobot-v1")]))
    rms = pickles.load(path.with_suffix("") / "vecnormalize.pkl").obs_rms
    wrapper.obs_rms.mean, wrapper.obs_rms.var = rms.mean, rms.var
    obs, raw = collect("Acrobot-v1", None, 200).obs, load_policy(path, vecnormalize=False)
    assert np.array_equal(load_policy(path)(obs), raw(wrapper.normalize_obs(obs)))
    assert not np.array_equal(load_policy(path)(obs), raw(obs))
    (tmp_path / "moved.zip").write_bytes(path.read_bytes())
    with pytest.raises(InputError, match="statistics are missing"):
        load_policy(tmp_path / "moved.zip")


class Payout(gymnasium.Env):
    """One step, which pays the action's components, each times its place from 1."""

    observation_space = spaces.Discrete(2)

    def __init__(self, action_space):
        self.action_space = action_space

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self.np_random.integers(2), {}

    def step(self, action):
        return 0, float(np.ravel(action) @ np.arange(1, np.size(action) + 1)), True, False, {}


@pytest.mark.parametrize(
    "space", [spaces.Discrete(3, start=-1), spaces.MultiDiscrete([2, 3], start=[1, 0]), spaces.MultiBinary(2)], ids=str
)
def test_every_discrete_space_gets_its_exact_value(space, tmp_path):
    env = ivope.RecordTransitions(Payout(space))
    space.seed(0)
    for seed in range(200):
        env.reset(seed=seed)
        env.step(space.sample())
    log, model = env.transitions(), build(PPO, Payout.observation_space, space)
    actions = model.predict(log.obs, deterministic=True)[0] + getattr(space, "start", 0)
    expected = np.mean([env.unwrapped.step(action)[1] for action in actions])
    assert log.discrete
    result = ivope.evaluate(log, saved(model, tmp_path), estimator="tabular")
    assert result.estimates[0].value == pytest.approx(expected)
    assert ("do not start at 0" in " ".join(result.notes)) == hasattr(space, "start")
