import numpy as np
import pandas as pd
import pytest
import torch
from stable_baselines3 import DQN, PPO
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.logger import configure
from stable_baselines3.common.vec_env import VecNormalize

import ivope


@pytest.fixture(scope="module")
def log():
    """One step, which pays for action 1, so a policy is worth the share of states in which it takes that."""
    rng = np.random.default_rng(0)
    obs, action = rng.normal(size=(6, 4)).repeat(20, 0) * 0.05, np.arange(120) % 2
    return ivope.Transitions(obs, action, action * 1.0, obs, np.ones(120, bool))


def ppo():
    envs = VecNormalize(make_vec_env("CartPole-v1", 2, seed=0))
    return PPO("MlpPolicy", envs, n_steps=16, batch_size=16, n_epochs=1, gamma=0.9, seed=0)


def dqn():
    return DQN("MlpPolicy", "CartPole-v1", buffer_size=200, learning_starts=16, train_freq=8, seed=0)


@pytest.mark.parametrize("make", [ppo, dqn])
def test_training_goes_as_it_would_have(make, log):
    alone = make().learn(96)
    watched = make().learn(96, callback=ivope.EvaluateOnLog(log, 32, estimator="2sls", stochastic=True))
    assert all(map(torch.equal, alone.policy.parameters(), watched.policy.parameters()))
    assert [part.training for part in alone.policy.modules()] == [part.training for part in watched.policy.modules()]


def test_the_logger_gets_the_value_of_the_normalised_policy(log, tmp_path):
    model, callback = ppo(), ivope.EvaluateOnLog(log, 64, estimator="2sls")
    model.set_logger(configure(str(tmp_path), ["csv"]))
    model.learn(96, callback=callback)
    model.logger.close()

    logged = pd.read_csv(tmp_path / "progress.csv").dropna(subset="ope/value")
    assert list(logged["time/total_timesteps"]) == [steps for steps, _ in callback.results] == [0, 64, 96]
    last, result = logged.iloc[-1], callback.results[-1][1]
    worth, unnormalised = (
        model.predict(obs, deterministic=True)[0].mean() for obs in (model.env.normalize_obs(log.obs), log.obs)
    )
    assert last["ope/value"] == pytest.approx(worth, abs=1e-4) and worth != unnormalised
    assert last["ope/low"] <= worth <= last["ope/high"]
    assert (last["ope/status"], last["ope/ok"], result.gamma) == ("ok", 1, 0.9)


def test_the_logger_gets_the_horizon_the_gate_the_outcomes_and_the_segments(tmp_path):
    # Each step pays 1 and costs 2 whatever is done, and the logged episodes are cut short after 4 steps.
    obs, rows, label = np.zeros((400, 4)), np.arange(400), "a name so long that SB3 would cut it, twice"
    log = ivope.Transitions(
        obs,
        rows // 3 % 2,
        np.ones(400),
        obs,
        np.zeros(400, bool),
        rows % 4 == 3,
        outcomes={"cost": np.full(400, 2.0)},
        segment=np.where(rows < 200, "north", label),
    )
    model = ppo()
    model.set_logger(configure(str(tmp_path), ["csv", "log"]))
    callback = ivope.EvaluateOnLog(log, horizon=30, baseline=lambda obs: np.zeros(len(obs)), margin=-1)
    model.learn(32, callback=callback)
    model.logger.close()

    last = pd.read_csv(tmp_path / "progress.csv").dropna(subset="ope/value").iloc[-1]
    keys = ["value", "outcomes/cost/value", f"segments/{label.replace(',', '_')}/value", "lead", "better"]
    assert [last[f"ope/{key}"] for key in keys] == pytest.approx([30, 60, 30, 0, 1], abs=0.01)


def test_a_log_of_another_task_is_refused_before_training(log):
    model = PPO("MlpPolicy", "Acrobot-v1")
    with pytest.raises(ivope.InputError, match="shape"):
        model.learn(64, callback=ivope.EvaluateOnLog(log, estimator="2sls"))
    assert model.num_timesteps == 0


@pytest.mark.parametrize(
    "options", [{"every": 0}, {"every": 2.5}, {"gamma": 1.5}, {"horizon": 0}, {"margin": 1}, {"estimator": "best"}]
)
def test_bad_settings_are_refused_at_once(options, log):
    with pytest.raises(ivope.InputError, match=next(iter(options))):
        ivope.EvaluateOnLog(log, **options)
