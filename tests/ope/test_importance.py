"""ips, snips, dr and dice, against sums done by hand and against dynamic programming."""

import numpy as np
import pytest
import scipy.special
import torch

import ivope
from ivope.ope.data.log import Log
from ivope.ope.data.policies import Policy, draw_actions
from ivope.ope.evaluators.dice import DICE
from ivope.ope.evaluators.dr import DR
from ivope.ope.evaluators.ips import SNIPS
from ivope.ope.importance.sums import Steps, per_decision
from ivope.ope.returns import Return
from ivope.ope.shared import Shared
from ivope.ope.study import Study
from ivope.ope.supervised.behaviour import Behaviour

ALL = ["ips", "snips", "dr", "dice"]
STATES, SEEDED = 6, np.random.default_rng(0)
MOVES, PAYS = SEEDED.dirichlet(np.ones(STATES), (STATES, 2)), SEEDED.random((STATES, 2)) + np.array([0, 1])
LOGGER = np.column_stack([np.linspace(0.4, 0.7, STATES), np.linspace(0.6, 0.3, STATES)])
TARGET = np.tile([0.3, 0.7], (STATES, 1))


def chain(ending, cut=0.0, longest=60, episodes=3000, logged=True, blur=0.0):
    """Episodes from state 0. After each step one ends with the chance `ending`, or its record with the chance `cut`."""
    rng, live, state, columns = np.random.default_rng(1), np.arange(episodes), np.zeros(episodes, int), []
    for step in range(longest):
        action = draw_actions(LOGGER[state], rng)
        after, ends = draw_actions(MOVES[state, action], rng), rng.random(len(live)) < ending
        stops = ~ends & ((rng.random(len(live)) < cut) | (step == longest - 1))
        obs, next_obs = (each + blur * np.sin(live + step + k) for k, each in enumerate([state, after]))
        columns.append((obs, action, PAYS[state, action], next_obs, ends, stops, live, LOGGER[state, action]))
        live, state = live[~ends & ~stops], after[~ends & ~stops]
    names = ["obs", "action", "reward", "next_obs", "terminated", "truncated", "episode", "propensity"]
    fields = dict(zip(names[: 7 + logged], map(np.concatenate, zip(*columns, strict=True)), strict=False))
    return ivope.Transitions(
        **{name: each[np.argsort(fields["episode"], kind="stable")] for name, each in fields.items()}
    )


def exact(ending, gamma, steps=500):
    value = np.zeros(STATES)
    for _ in range(steps):
        value = (TARGET * (PAYS + gamma * (1 - ending) * MOVES @ value)).sum(1)
    return value[0]


def target(obs):
    return TARGET[np.rint(obs).astype(int).ravel()]


def test_two_episodes_by_hand():
    # One episode has rows 0 and 1, the other ends after row 2 and keeps its weight of 1.
    steps = Steps.of(np.array([0, 2]), np.array([1, -1, -1]), np.array([False, True, True]), 9)
    ratio, reward = np.array([2.0, 3.0, 1.0])[steps.rows], np.array([1.0, 10.0, 4.0])[steps.rows]
    assert per_decision(steps, ratio, reward, 0.5).value == pytest.approx((2 + 4) / 2 + 0.5 * 60 / 2)
    assert per_decision(steps, ratio, reward, 0.5, True).value == pytest.approx((2 + 4) / 3 + 0.5 * 60 / 7)


@pytest.mark.parametrize("normalise", [False, True])
def test_influence_is_the_derivative_in_an_episodes_weight(normalise):
    log = Log.of(chain(0.4, episodes=40), [], Return(0.9))
    steps = Steps.of(np.unique(log.episode, return_index=True)[1], log.successor, log.terminated, 99)
    inputs = steps, (TARGET[log.obs[:, 0].astype(int), log.action] / log.propensity)[steps.rows], log.reward[steps.rows]
    found = per_decision(*inputs, 0.9, normalise)
    moved = [per_decision(*inputs, 0.9, normalise, 1 + 1e-6 * one).value for one in np.eye(40)]
    assert (np.array(moved) - found.value) / 1e-6 == pytest.approx(found.influence, abs=1e-6)


def test_one_step_values_are_the_textbook_sums():
    rng = np.random.default_rng(0)
    x, action, reward, chance = rng.normal(size=(500, 3)), rng.integers(3, size=500), rng.random(500), rng.random(500)
    data = ivope.Transitions(x, action, reward, x, np.ones(500), propensity=0.3 + chance / 10)
    ratio = scipy.special.softmax(x, axis=1)[np.arange(500), action] / (0.3 + chance / 10)
    ips, snips = ivope.evaluate(data, lambda obs: scipy.special.softmax(obs, axis=1), estimator=ALL[:2]).estimates
    assert ips.value == pytest.approx(ratio @ reward / 500, abs=1e-12)
    assert snips.value == pytest.approx(ratio @ reward / ratio.sum(), abs=1e-12)
    assert ips.diagnostics["effective_rows"] == pytest.approx(ratio.sum() ** 2 / (ratio @ ratio))


@pytest.mark.parametrize(
    ("log", "settings"),
    [
        ({"ending": 0.3}, {"gamma": 1.0}),
        ({"ending": 0.3, "logged": False}, {"gamma": 0.9}),
        ({"ending": 0.3, "cut": 0.15}, {"gamma": 0.9}),
        ({"ending": 0.0, "longest": 8}, {"horizon": 5}),
    ],
    ids=["ends", "estimated", "records stop", "horizon"],
)
def test_several_steps_reach_dynamic_programming(log, settings):
    truth = exact(log["ending"], settings.get("gamma", 1.0), settings.get("horizon", 500))
    for found in ivope.evaluate(chain(**log), target, estimator=ALL, **settings).estimates:
        assert found.status == "ok" and found.low <= truth <= found.high, found
        assert found.value == pytest.approx(truth, rel=0.07)
        if found.estimator != "dice":
            assert ("estimated" in found.why) == ("logged" in log)


def test_dr_and_dice_on_states_that_never_recur():
    log = Log.of(chain(0.3, episodes=1500, blur=0.2), [], Return(0.9))
    study = Study(Shared(log, 0, torch.device("cpu")), Policy("target", target))
    (dr,), (dice,), (snips,) = (kind().find([study]) for kind in (DR, DICE, SNIPS))
    assert [dr.value, dice.value] == pytest.approx([exact(0.3, 0.9)] * 2, rel=0.06)
    assert dr.uncertainty.sampling < snips.uncertainty.sampling
    visits = 1 / (1 - 0.9 * 0.7)
    assert dice.fit.adjoint.mean() == pytest.approx(visits, rel=0.06)


def test_steps_past_every_record_are_not_passed_over():
    data, truth = chain(0.0, longest=4), exact(0.0, 0.9)
    for found in ivope.evaluate(data, target, estimator=["ips", "wis", "wdr"], gamma=0.9).estimates:
        assert "The records stop after 4 steps" in found.flags[0]
        assert found.low <= truth <= found.high and found.value == pytest.approx(truth, rel=0.1)


def test_weights_that_gather_on_few_episodes_are_flagged():
    data = chain(0.0, longest=40, episodes=200)
    found = ivope.evaluate(data, lambda obs: np.ones(len(obs), int), estimator="snips", horizon=40).estimates[0]
    assert any("Heavy weights: from step" in flag for flag in found.flags) and found.high > 55


def test_a_policy_that_matches_no_click_still_gets_an_interval_above_zero():
    action = np.arange(4000) % 20
    reward, x = (np.arange(4000) % 100 == 1) * 1.0, np.zeros((4000, 1))
    data = ivope.Transitions(x, action, reward, x, np.ones(4000), propensity=np.full(4000, 0.05))
    for found in ivope.evaluate(data, lambda obs: np.zeros(len(obs), int), estimator=ALL[:3]).estimates:
        assert 0.012 < found.high < 0.04  # no click in 200 rows: the exact bound is 0.018


def test_continuous_actions_are_weighted_by_a_kernel():
    rng = np.random.default_rng(0)
    x = rng.normal(size=(6000, 1))
    action = x / 2 + rng.normal(size=(6000, 1))
    reward = 3 - np.square(action - x)[:, 0] + 0.3 * rng.normal(size=6000)
    data = ivope.Transitions(x, action, reward, x, np.ones(6000))
    for found in ivope.evaluate(data, lambda obs: obs + 0.5, estimator=ALL[:3]).estimates:
        assert found.status == "ok" and found.low <= 2.75 <= found.high < found.low + 0.8


def test_the_logger_is_learned_sharply():
    rng = np.random.default_rng(0)
    x = rng.normal(size=(6000, 4))
    chances = np.where(np.abs(x[:, :1]) > 1, [0.0, 0.2, 0.8], [0.5, 0.5, 0.0])
    action = draw_actions(chances, rng)
    behaviour = Behaviour(Log.of(ivope.Transitions(x, action, x[:, 1], x, np.ones(6000)), [], Return()), 0)
    assert behaviour.estimated and np.median(behaviour.probabilities(x)[chances == 0]) < 0.02
    assert np.abs(behaviour.logged - chances[np.arange(6000), action]).mean() < 0.04
