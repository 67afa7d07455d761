import numpy as np
import pytest
from bsuite.environments.cartpole import Cartpole
from scipy.ndimage import map_coordinates

from ivope import InputError, Transitions
from ivope.bench.regimes import load_agents, load_cases, load_log
from ivope.bench.tasks import load_task
from ivope.bench.tasks.rollouts import rollout_returns
from ivope.bench.tasks.values import true_values
from ivope.bench.truth import catch_value, tabular_estimate
from ivope.ope.data.policies import Policy
from ivope.ope.returns import Return

NOISES = [0, 0.1, 0.2, 0.3, 0.4, 0.5]


def returns(task, policy, episodes, rng, asked=None):
    return rollout_returns(task, Policy("p", policy), task.start(episodes, rng), asked or Return(), rng)


def agrees(sample, value, error=0.0):
    unseen = abs(value) / len(sample)  # an early fall too rare for the sample to hold is missing from its variance
    return abs(sample.mean() - value) <= 4 * np.sqrt(sample.var() / len(sample) + error**2) + unseen


def test_catch_has_its_closed_form_values():
    assert catch_value(load_task("catch")) == pytest.approx(0.99**8)
    # A paddle that ignores the ball is under it one time in five.
    assert catch_value(load_task("catch", 1)) == pytest.approx(-0.6 * 0.99**8)
    assert catch_value(load_task("catch"), lambda obs: np.ones(len(obs), int)) == pytest.approx(-0.6 * 0.99**8)


@pytest.mark.parametrize("name", ["catch", "mountain_car", "cartpole"])
@pytest.mark.parametrize(("regime", "noise"), [*(("near", noise) for noise in NOISES), ("replay", 0.3)])
def test_recorded_values_hold_on_fresh_episodes(name, regime, noise):
    task = load_task(name, noise)
    for agent in load_agents(task, regime).values():
        episodes = 20_000 if name == "catch" else 300
        assert agrees(returns(task, agent.policy, episodes, np.random.default_rng(9)), agent.value, agent.error)
        assert agent.error <= {"catch": 0, "mountain_car": 0.03, "cartpole": 0.05}[name]


def test_true_values_follow_the_horizon():
    assert load_cases("catch", 0, rows=90, horizon=8)[0].truth == {"dqn": 0}
    assert load_cases("catch", 0, rows=90, horizon=9)[0].truth["dqn"] == pytest.approx(1)
    assert load_cases("mountain_car", 0.3, rows=90, horizon=20)[0].truth == {"dqn": -20}
    assert load_cases("mountain_car", 0.3, rows=90, horizon=2, gamma=0.5)[0].truth == {"dqn": -1.5}


def test_a_recorded_value_holds_in_bsuite_itself():
    agent = load_agents(load_task("cartpole", 0.3))["stochastic"]
    oracle, rng, sample = Cartpole(seed=0), np.random.default_rng(0), np.zeros(60)
    for episode in range(len(sample)):
        timestep, discount = oracle.reset(), 1.0
        while not timestep.last():
            timestep = oracle.step(rng.choice(3, p=0.7 * agent.policy(timestep.observation)[0] + 0.1))
            sample[episode] += discount * timestep.reward
            discount *= 0.99
    assert agrees(sample, agent.value)


def best_mountain_car_value(task, size=150):
    """Value iteration on a grid of positions and velocities."""
    low, span = np.array([[-1.2], [-0.07]]), np.array([[1.7], [0.14]])
    grid = np.vstack([low + span * np.indices((size, size)).reshape(2, -1) / (size - 1), np.zeros(size**2)])
    outcomes = [task.push(grid.T, np.full(size**2, action)) for action in range(3)]

    def at(state):
        return map_coordinates(
            value.reshape(size, size), (state.T[:2] - low) / span * (size - 1), order=1, mode="nearest"
        )

    value = np.zeros(size**2)
    for _ in range(300):
        q = np.array([reward + 0.99 * ~ended * at(state) for state, reward, ended in outcomes])
        value = (1 - task.noise) * q.max(axis=0) + task.noise * q.mean(axis=0)
    return at(task.start(1000, np.random.default_rng(0))).mean()


@pytest.mark.parametrize("noise", NOISES)
def test_the_shipped_agents_have_learned(noise):
    catch, car, pole = (load_task(name, noise) for name in ("catch", "mountain_car", "cartpole"))
    assert load_agents(catch)["dqn"].value > catch_value(catch) - 0.01
    assert load_agents(car)["dqn"].value > best_mountain_car_value(car) - 2
    assert load_agents(pole)["dqn"].value > 99.9
    assert 83 < load_agents(pole)["stochastic"].value < 87


def test_rollouts_go_on_until_the_error_is_small_enough():
    task = load_task("cartpole", 1)
    policy = load_agents(load_task("cartpole"))["dqn"].policy
    rough, fine = (
        true_values(task, [Policy("p", policy)], Return(), np.random.default_rng(0), error=limit)["p"]
        for limit in (1, 0.08)
    )
    assert fine.error <= 0.08 < rough.error
    assert abs(fine.value - rough.value) < 4 * rough.error


@pytest.mark.parametrize(("noise", "tolerance"), [(0, 1e-6), (0.3, 0.03)])
def test_the_tabular_estimate_approaches_the_truth(noise, tolerance):
    (case,) = load_cases("catch", noise, rows=60_000)
    assert tabular_estimate(case.data, case.policies["dqn"], 0.99) == pytest.approx(case.truth["dqn"], abs=tolerance)


def test_the_tabular_estimate_weights_rows_and_values_unvisited_pairs_at_zero():
    data = Transitions(
        obs=[[0.0], [1.0], [0.0], [1.0]],
        action=[0, 1, 0, 1],
        reward=[0, 1, 0, 5],
        next_obs=[[1.0], [0.0], [1.0], [0.0]],
        terminated=[0, 1, 0, 1],
        weight=[1, 3, 1, 1],
    )
    uniform = tabular_estimate(data, lambda obs: np.full((len(obs), 3), 1 / 3), gamma=0.9)
    assert uniform == pytest.approx(1 / 3 * 0.9 * 1 / 3 * (3 * 1 + 5) / 4)


def test_the_tabular_estimate_refuses_continuous_states():
    with pytest.raises(InputError, match="distinct states"):
        tabular_estimate(load_log("mountain_car", 0.3, rows=3000), lambda obs: np.zeros(len(obs), int))
