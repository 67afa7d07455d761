import numpy as np
import pytest
from bsuite.environments import cartpole, catch, mountain_car

from ivope import InputError
from ivope.bench.regimes import load_agents
from ivope.bench.tasks import TASKS, load_task

# Each bsuite environment, and its hidden state in our order.
ORACLES = {
    "catch": (catch.Catch, lambda env: (env._ball_y, env._ball_x, env._paddle_x)),
    "mountain_car": (mountain_car.MountainCar, lambda env: (env._position, env._velocity, env._timestep)),
    "cartpole": (cartpole.Cartpole, lambda env: env._state),
}


def follow_bsuite(name, act, seed):
    """Runs one episode in both from the same start, checking every step. Returns bsuite's observations."""
    make, hidden_state = ORACLES[name]
    oracle, task = make(seed=seed), load_task(name)
    timestep = oracle.reset()
    state = np.array([hidden_state(oracle)])
    seen = [timestep.observation.ravel()]
    while not timestep.last():
        action = act(seen[-1][None])
        timestep = oracle.step(int(action[0]))
        state, reward, terminated = task.push(state, action)
        seen.append(timestep.observation.ravel())
        np.testing.assert_allclose(task.observe(state)[0], seen[-1], atol=1e-6)
        assert (reward[0], terminated[0]) == (timestep.reward, timestep.last())
        if name == "cartpole":  # an upright pole magnifies rounding, so compare one step at a time
            state = np.array([hidden_state(oracle)])
            state[:, 2] = (state[:, 2] + np.pi) % (2 * np.pi) - np.pi
    return np.array(seen)


@pytest.mark.parametrize(("name", "episodes"), [("catch", 40), ("mountain_car", 1), ("cartpole", 10)])
def test_random_actions_match_bsuite(name, episodes):
    rng = np.random.default_rng(0)
    for seed in range(episodes):
        follow_bsuite(name, lambda obs: rng.integers(3, size=1), seed)


def test_mountain_car_matches_bsuite_at_the_wall_the_goal_and_the_time_limit():
    seen = follow_bsuite("mountain_car", lambda obs: 2 * (obs[:, 1] > 0), seed=0)
    assert seen[:, 0].min() == np.float32(-1.2)
    assert seen[-1, 0] >= 0.5
    assert len(follow_bsuite("mountain_car", lambda obs: np.array([1]), seed=0)) - 1 == 1000


def test_cartpole_matches_bsuite_at_the_time_limit_and_the_end_of_the_track():
    balance = load_agents(load_task("cartpole"))["dqn"].policy
    assert len(follow_bsuite("cartpole", balance, seed=0)) - 1 == 1001
    seen = follow_bsuite("cartpole", lambda obs: 2 * (obs[:, 2] + 0.3 * obs[:, 4] > 0.1), seed=0)
    assert abs(seen[-1, 0]) >= 1
    assert seen[-1, 3] > 0.8


@pytest.mark.parametrize("name", TASKS)
def test_start_states_are_distributed_as_in_bsuite(name):
    task, oracle = load_task(name), ORACLES[name][0](seed=0)
    theirs = np.array([oracle.reset().observation.ravel() for _ in range(4000)])
    ours = task.observe(task.start(4000, np.random.default_rng(0)))
    for summary in (np.min, np.mean, np.max):
        assert (abs(summary(ours, axis=0) - summary(theirs, axis=0)) <= 0.1 * theirs.std(axis=0) + 1e-6).all()


@pytest.mark.parametrize("name", TASKS)
def test_a_batch_steps_as_its_members_do_and_is_left_unchanged(name):
    task, rng = load_task(name), np.random.default_rng(0)
    state, action = task.start(20, rng), rng.integers(3, size=20)
    before = state.copy()
    together = task.push(state, action)[0]
    apart = np.vstack([task.push(state[[each]], action[[each]])[0] for each in range(20)])
    np.testing.assert_allclose(together, apart, rtol=1e-12)
    np.testing.assert_array_equal(state, before)


@pytest.mark.parametrize("noise", [0, 0.3, 1])
def test_noise_draws_from_all_three_actions(noise):
    task, rng = load_task("catch", noise), np.random.default_rng(0)
    state, _, _ = task.step(task.start(60_000, rng), np.zeros(60_000, int), rng)
    shares = np.bincount(state[:, 2] - 1, minlength=3) / 60_000
    np.testing.assert_allclose(shares, [1 - 2 * noise / 3, noise / 3, noise / 3], atol=0.01)


@pytest.mark.parametrize("noise", [-0.1, 1.1, float("nan"), "0.3", None])
def test_noise_must_be_a_probability(noise):
    with pytest.raises(InputError, match="from 0 to 1"):
        load_task("catch", noise)
