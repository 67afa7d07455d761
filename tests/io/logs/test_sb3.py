import gymnasium as gym
import numpy as np
import pytest
from stable_baselines3 import DQN, PPO, SAC, HerReplayBuffer
from stable_baselines3.common.buffers import ReplayBuffer
from stable_baselines3.common.envs import BitFlippingEnv
from stable_baselines3.common.vec_env import DummyVecEnv

from ivope import InputError, load
from ivope.ope.data.observations import apply, parts


class Spy(gym.Wrapper):
    """Keeps what the environment really saw and returned."""

    def __init__(self, env):
        super().__init__(env)
        self.rows = []

    def reset(self, **options):
        self.obs, info = self.env.reset(**options)
        self.first = True
        return self.obs, info

    def step(self, action):
        obs, reward, terminated, truncated, info = self.env.step(action)
        row = {"obs": self.obs, "action": action, "reward": reward, "next_obs": obs, "terminated": terminated}
        self.rows.append(row | {"truncated": truncated and not terminated, "first": self.first})
        self.obs, self.first = obs, False
        return obs, reward, terminated, truncated, info


def trained(make, algorithm=DQN, envs=1, steps=(200,), policy="MlpPolicy", **settings):
    spies = [Spy(make()) for _ in range(envs)]
    settings = {"buffer_size": 1000, "learning_starts": 10**6, "policy_kwargs": {"net_arch": [4]}} | settings
    model = algorithm(policy, DummyVecEnv([lambda spy=spy: spy for spy in spies]), seed=0, device="cpu", **settings)
    for count in steps:
        model.learn(count)
    return model, spies


def column(spies, name, last=10**6):
    return np.array([row[name] for spy in spies for row in spy.rows[-last:]])


def cartpole():
    return gym.make("CartPole-v1", max_episode_steps=18)


def live_and_pickled(model, tmp_path, **options):
    model.save_replay_buffer(tmp_path / "buffer.pkl")
    return [load(source, **options) for source in (model, model.replay_buffer, tmp_path / "buffer.pkl")]


@pytest.mark.parametrize(
    "settings",
    [{}, {"envs": 3}, {"envs": 2, "buffer_size": 150}, {"steps": (44, 60)}, {"n_steps": 3}],
    ids=["plain", "several environments", "wrapped", "resumed", "n-step"],
)
def test_rows_are_what_the_environments_saw(settings, tmp_path):
    model, spies = trained(cartpole, **settings)
    kept = model.replay_buffer.buffer_size
    for data in live_and_pickled(model, tmp_path):
        for name in ("obs", "action", "reward", "next_obs", "terminated"):
            np.testing.assert_array_equal(getattr(data, name), column(spies, name, kept), err_msg=name)
        np.testing.assert_array_equal(data.start_obs, column(spies, "obs", kept)[column(spies, "first", kept)])
        assert data.truncated[column(spies, "truncated", kept)].all()
        assert data.runs.broken_share == 0
        assert (data.n_actions, data.n_actions_declared) == (2, True)
        assert not np.shares_memory(data.obs, model.replay_buffer.observations)


@pytest.mark.parametrize("size", [1000, 150])
@pytest.mark.parametrize("shared", [False, True])
def test_buffers_that_do_not_record_time_outs(shared, size, tmp_path):
    unflagged = {"handle_timeout_termination": False}
    model, spies = trained(cartpole, buffer_size=size, optimize_memory_usage=shared, replay_buffer_kwargs=unflagged)
    truth, age = {}, 0
    for row in spies[0].rows:
        age = 1 if row["first"] else age + 1
        truth[row["obs"].tobytes()] = row | {"fell": row["terminated"] and age < 18}
    for data in live_and_pickled(model, tmp_path):
        rows = [truth[obs.tobytes()] for obs in data.obs]
        whole = data.episode_index >= (size == 150)  # a wrapped buffer's oldest episode is of unknown length
        np.testing.assert_array_equal(data.terminated, whole & [row["fell"] for row in rows])
        going_on = ~(data.terminated | data.borrowed)
        np.testing.assert_array_equal(data.next_obs[going_on], np.array([row["next_obs"] for row in rows])[going_on])
        assert len(data) == min(size, 200) - (shared and size == 150)


def test_box_actions_are_scaled_back(tmp_path):
    model, spies = trained(
        lambda: gym.wrappers.RescaleAction(gym.make("Pendulum-v1"), np.float32(1), np.float32(7)), SAC
    )
    for data in live_and_pickled(model, tmp_path):
        np.testing.assert_allclose(data.action, column(spies, "action"), atol=1e-5)
        assert not data.discrete


def filled_by_hand(env, act):
    """As CleanRL fills it: with the environment's own actions, and with no flag at a time-out."""
    spy, rng = Spy(env), np.random.default_rng(0)
    buffer = ReplayBuffer(400, env.observation_space, env.action_space, "cpu", handle_timeout_termination=False)
    obs, _ = spy.reset(seed=0)
    for _ in range(300):
        after, reward, terminated, truncated, info = spy.step(action := act(rng))
        buffer.add(obs, after, np.array(action), reward, terminated, [info])
        obs = spy.reset()[0] if terminated or truncated else after
    return buffer, [spy]


def pendulum(low, high):
    return gym.wrappers.RescaleAction(gym.make("Pendulum-v1"), np.float32(low), np.float32(high))


@pytest.mark.parametrize(("low", "high"), [(-2, 2), (-0.4, 0.4), (0, 1), (1, 7), (-1, 1)])
def test_actions_are_the_environments_own_whoever_filled_the_buffer(low, high):
    by_hand = filled_by_hand(pendulum(low, high), lambda rng: rng.uniform(low, high, 1))
    model, spies = trained(lambda: pendulum(low, high), SAC)
    for buffer, seen in (by_hand, (model.replay_buffer, spies)):
        np.testing.assert_allclose(load(buffer).action, column(seen, "action"), atol=1e-5)


def test_actions_that_could_be_either_need_the_option():
    buffer, spies = filled_by_hand(pendulum(-2, 2), lambda rng: rng.uniform(-0.5, 0.5, 1))
    with pytest.raises(InputError, match="--rescale"):
        load(buffer)
    np.testing.assert_allclose(load(buffer, rescale=(-1, 1)).action, column(spies, "action"), atol=1e-6)
    np.testing.assert_allclose(load(buffer, rescale=(-2, 2)).action, 2 * column(spies, "action"), atol=1e-6)


def test_time_outs_with_no_flag_show_that_dones_are_terminations():
    buffer, spies = filled_by_hand(cartpole(), lambda rng: rng.integers(2))
    np.testing.assert_array_equal(load(buffer).terminated, column(spies, "terminated"))


def test_integer_observations_are_scalars(tmp_path):
    model, spies = trained(lambda: gym.make("FrozenLake-v1"))
    for data in live_and_pickled(model, tmp_path):
        np.testing.assert_array_equal(data.obs, column(spies, "obs"), strict=True)


@pytest.mark.parametrize("kind", [None, HerReplayBuffer])
@pytest.mark.parametrize("integers", [False, True])
def test_dict_observations(kind, integers, tmp_path):
    model, spies = trained(
        lambda: BitFlippingEnv(4, discrete_obs_space=integers), policy="MultiInputPolicy", replay_buffer_class=kind
    )
    seen = apply(lambda *rows: np.array(rows), *column(spies, "next_obs"))
    for data in live_and_pickled(model, tmp_path):
        for key, part in parts(seen).items():
            np.testing.assert_array_equal(data.next_obs[key], part)


def test_models_with_no_rows_say_what_to_do():
    with pytest.raises(InputError, match="RecordTransitions"):
        load(PPO("MlpPolicy", cartpole(), device="cpu"))
    with pytest.raises(InputError, match="no rows"):
        load(trained(cartpole, steps=())[0])
