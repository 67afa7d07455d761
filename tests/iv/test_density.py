import numpy as np
import torch

from ivope.nn.density import Density
from ivope.nn.ensemble import Rows, folds
from ivope.numerics.sampling import generator_for


def fitted(inputs, targets):
    generator = generator_for(0, torch.device("cpu"))
    inputs, targets = torch.tensor(inputs).float(), torch.tensor(targets).float()
    rows = Rows(inputs, targets, torch.ones(len(inputs)), folds(len(inputs), generator))
    settings = {"members": 1, "hidden": (32, 32), "steps": 800, "least_spread": 0.005, "generator": generator}
    density = Density.fit(rows, torch.full(targets.shape[1:], 1e-6), "", **settings)
    return density.draw(inputs[None], generator)[0].numpy()


def test_gaussian_noise_keeps_its_variance_in_many_dimensions():
    rng = np.random.default_rng(0)
    inputs = rng.normal(size=(10_000, 10))
    noise = fitted(inputs, inputs + rng.normal(0, 0.3, inputs.shape)) - inputs
    assert abs(noise.var() / 0.09 - 1) < 0.08


def test_modes_keep_their_shares_and_a_determined_column_stays_sharp():
    rng = np.random.default_rng(0)
    inputs = rng.normal(size=(10_000, 1))
    jump = rng.random((10_000, 1)) < 0.2
    drawn = fitted(inputs, np.hstack([inputs + jump, np.sin(inputs), np.full_like(inputs, 0.001)]))
    moved = drawn[:, 0] - inputs[:, 0]
    assert abs(np.mean(np.abs(moved - 1) < 0.05) - 0.2) < 0.015 and np.mean(np.abs(moved) < 0.05) > 0.78
    assert np.median(np.abs(drawn[:, 1] - np.sin(inputs[:, 0]))) < 0.01
    np.testing.assert_allclose(drawn[:, 2], 0.001, atol=1e-5)
