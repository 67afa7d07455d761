import argparse

import numpy as np
import pytest

from ivope import InputError
from ivope.cli import policy_options


def load(*words):
    parser = argparse.ArgumentParser()
    policy_options.add_arguments(parser)
    return policy_options.load(["numpy:log"], parser.parse_args(words))[0]


def test_options_reach_the_policy():
    policy = load("--scores", "--stochastic", "--epsilon", "0.5", "--vecnormalize", "none")
    assert policy.name == "numpy:log"
    assert np.allclose(policy.probabilities(np.array([[1.0, 3.0]]), 2, np.random.default_rng(0)), [[0.375, 0.625]])


def test_absent_statistics_are_named():
    with pytest.raises(InputError, match=r"absent\.pkl"):
        load("--vecnormalize", "absent.pkl")
