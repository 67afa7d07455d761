from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

from ivope.numerics.whitening import Whitener


@pytest.mark.parametrize(("others", "image"), [(140, False), (600, False), (200, True)])
def test_a_column_survives_beside_many_that_vary_together(others, image):
    rng = np.random.default_rng(0)
    pairs = np.repeat(rng.normal(size=(1500, others // 2)), 2, 1) + 0.5 * rng.normal(size=(1500, others))
    points = np.c_[pairs, 1e-3 * rng.normal(size=1500)]
    whitened = Whitener.of(points, (np.arange(others + 1) < others) & image)(points)
    assert whitened.shape[1] == (65 if image else others + 1)
    left = points[:, -1] - whitened @ np.linalg.lstsq(whitened, points[:, -1])[0]
    assert left.std() < 1e-6


def test_components_found_on_one_thread_leave_the_draws_of_another_alone():
    images, pixels = np.random.default_rng(0).normal(size=(2000, 200)), np.ones(200, bool)
    own, alone = torch.Generator().manual_seed(1), Whitener.of(images, pixels)
    torch.manual_seed(1)
    with ThreadPoolExecutor(1) as pool:
        beside = pool.submit(Whitener.of, images, pixels)
        while not beside.done():
            assert torch.rand(1) == torch.rand(1, generator=own)
    assert torch.rand(1) == torch.rand(1, generator=own)
    np.testing.assert_array_equal(beside.result().matrix, alone.matrix)
