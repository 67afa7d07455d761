import numpy as np
import pytest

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
