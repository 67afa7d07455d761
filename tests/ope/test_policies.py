import pickle

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from ivope import InputError
from ivope.ope.data.actions import Labels
from ivope.ope.data.policies import CHUNK_NUMBERS, CHUNK_ROWS, Policy, draw_actions, epsilon_greedy

OBS = np.array([[0.0, 1], [1, -1], [2, 3]], np.float32)
RNG = np.random.default_rng(0)


def constant(output):
    return Policy("p", lambda obs: output)


@pytest.mark.parametrize(
    "output",
    [
        [1, 0, 1],
        np.array([1.0, 0.0, 1.0]),
        np.array([[1], [0], [1]], np.uint8),
        np.array([True, False, True]),
        torch.tensor([1, 0, 1]),
        torch.tensor([[0, 1], [1, 0], [0, 1.0]], requires_grad=True).bfloat16(),
        np.array([[0, 1], [1, 0], [0, 1]]),
    ],
)
def test_every_way_of_writing_actions_gives_the_same_table(output):
    table = constant(output).probabilities(OBS, 2, RNG)
    assert table.dtype == np.float32
    assert table.tolist() == [[0, 1], [1, 0], [0, 1]]
    assert constant(output).actions_shown(OBS, RNG, None, Labels((0,), 1)).names == (0, 1)


@pytest.mark.parametrize(
    ("output", "message"),
    [
        (np.log([[0.3, 0.7]] * 3), "log-probabilities"),
        ([[0.5, 0.5], [-1, 2], [0.5, 0.5]], "row 1.*logits"),
        ([[0.5, 0.5], [0.5, 0.5], [0.5, 0.4]], "do not sum to 1: row 2"),
        ([[0.5, 0.5], [np.nan, 0.5], [0.5, 0.5]], "NaN or infinity at row 1"),
        ([[0.2, 0.3, 0.5]] * 3, "3 columns, but there are 2 actions"),
        ([0, 0.7, 1], "0.7 at row 1"),
        ([0, 1, -1], "-1 at row 2"),
        ([0, 2, 1], "action 2 at row 1"),
        (1, "whole batch"),
        ([0, 1], r"shape \(2,\) for a batch of 3"),
        (np.zeros((3, 2, 2)), r"shape \(3, 2, 2\)"),
        (None, "NoneType"),
        (["a", "b", "c"], "the action 'a'"),
        ((np.zeros(3), None), "keep only the actions"),
    ],
)
def test_bad_output_is_named(output, message):
    with pytest.raises(InputError, match=f"policy 'p'.*{message}"):
        constant(output).probabilities(OBS, 2, RNG)


def test_a_single_action_may_be_written_as_an_index_or_a_probability():
    for output in (np.zeros(3), np.zeros((3, 1)), np.ones((3, 1))):
        assert constant(output).probabilities(OBS, 1, RNG).tolist() == [[1]] * 3


def test_a_policy_for_another_observation_size_gives_both_shapes():
    with pytest.raises(InputError, match=r"shape \(2,\).*size 7"):
        Policy("p", lambda obs: obs @ np.ones(7) > 0).probabilities(OBS, 2, RNG)


def test_continuous_actions_are_checked_for_size():
    assert constant([0.5, -1, 2]).actions(OBS, 1, RNG).tolist() == [[0.5], [-1], [2]]
    with pytest.raises(InputError, match=r"shape \(3, 2\).*\(3, 3\)"):
        constant(OBS).actions(OBS, 3, RNG)


def test_a_policy_cannot_change_the_callers_observations():
    def vandal(obs):
        obs["x"] *= 0
        return np.zeros(3)

    obs = {"x": OBS.copy()}
    Policy("p", vandal).probabilities(obs, 2, RNG)
    assert np.array_equal(obs["x"], OBS)


@pytest.mark.parametrize("shape", [(2 * CHUNK_ROWS + 5, 1), (9, CHUNK_NUMBERS // 4)])
def test_chunks_are_bounded_and_may_share_one_output_buffer(shape):
    obs, buffer, sizes = RNG.integers(0, 2, shape, np.uint8), np.zeros(CHUNK_ROWS), []

    def act(batch):
        sizes.append(batch.size)
        buffer[: len(batch)] = batch[:, 0]
        return buffer[: len(batch)]

    assert np.array_equal(Policy("p", act).probabilities(obs, 2, RNG)[:, 1], obs[:, 0])
    assert len(sizes) == 3 and max(sizes) <= CHUNK_NUMBERS


def test_an_empty_batch_never_reaches_the_policy():
    assert constant(None).probabilities(OBS[:0], 2, RNG).shape == (0, 2)


def test_a_policy_that_takes_rng_is_handed_it():
    policy = Policy("p", lambda obs, *, rng: rng.random(len(obs)))
    assert np.allclose(policy.actions(OBS, 1, np.random.default_rng(5))[:, 0], np.random.default_rng(5).random(3))


@settings(max_examples=30, derandomize=True, deadline=None)
@given(st.floats(0, 1), st.floats(0, 1), st.integers(3, 200))
def test_epsilon_greedy_mixes_with_the_uniform_policy(inner, outer, n_actions):
    act = epsilon_greedy(epsilon_greedy(lambda obs: obs[:, 0], inner), outer)
    kept = (1 - inner) * (1 - outer)
    expected = kept * np.eye(n_actions)[:3] + (1 - kept) / n_actions
    assert np.allclose(Policy("p", act).probabilities(OBS, n_actions, RNG), expected, atol=1e-6)


def test_epsilon_greedy_can_be_pickled_and_called_alone():
    act = pickle.loads(pickle.dumps(epsilon_greedy(np.sign, 0.2, 2)))
    assert np.allclose(act(np.array([0, 5])), [[0.9, 0.1], [0.1, 0.9]])
    with pytest.raises(InputError, match="n_actions"):
        epsilon_greedy(np.sign, 0.2)(OBS)
    with pytest.raises(InputError, match="discrete actions"):
        Policy("p", act).actions(OBS, 1, RNG)


@pytest.mark.parametrize("epsilon", [-0.1, 1.5, float("nan"), "0.1"])
def test_epsilon_must_be_a_probability(epsilon):
    with pytest.raises(InputError, match="epsilon"):
        epsilon_greedy(np.sign, epsilon, 2)


def test_draws_follow_the_probabilities():
    shares = np.bincount(draw_actions(np.tile([0, 0.3, 0, 0.7, 0], (20_000, 1)), RNG), minlength=5) / 20_000
    assert np.allclose(shares, [0, 0.3, 0, 0.7, 0], atol=0.015)
    assert not shares[::2].any()
