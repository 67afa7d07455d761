import numpy as np
import pytest

from ivope.numerics.recurrence import by_arnoldi, stepwise


def chain(kind, rng, size=300):
    if kind == "corridor":  # no short Krylov space holds it
        return np.eye(size, k=1)
    if kind == "cycle":
        return np.roll(np.eye(size), 1, 1)
    if kind == "slow":
        return 0.5 * np.eye(size) + 0.3 * np.roll(np.eye(size), 1, 1) + 0.2 * np.roll(np.eye(size), -1, 1)
    return rng.dirichlet(np.full(size, 0.01), size) * (1 if kind == "endless" else rng.uniform(0.9, 1, (size, 1)))


@pytest.mark.parametrize("run", [stepwise, by_arnoldi])
@pytest.mark.parametrize("count", [1, 2, 37, 250])
@pytest.mark.parametrize("kind", ["corridor", "cycle", "slow", "endless", "ending"])
def test_the_recurrence_equals_a_plain_loop(kind, count, run):
    rng = np.random.default_rng(count)
    matrix = chain(kind, rng)
    start, source = rng.normal(size=(2, len(matrix), 3)) * [1, 1e6, 0]
    states = [start]
    for _ in range(count):
        states.append(matrix @ states[-1] + source)
    for found, wanted in zip(run(matrix.dot, start, source, count), (states[-1], sum(states[1:])), strict=True):
        assert (np.abs(found - wanted).max(0) <= 1e-3 * np.abs(wanted).max(0)).all()


def test_a_long_horizon_takes_few_products():
    rng, products = np.random.default_rng(0), []
    matrix, reward = chain("endless", rng), rng.random(300)
    last, _ = by_arnoldi(lambda x: products.append(1) or matrix @ x, np.zeros(300), reward, 100_000)
    assert len(products) < 80
    np.testing.assert_allclose(last / 100_000, np.linalg.matrix_power(matrix, 4096) @ reward, rtol=1e-3)
