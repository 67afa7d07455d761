"""Each solver on a `Problem` made by hand, and the solvers' agreement on Bellman problems."""

import numpy as np
import pytest

import ivope
from ivope.iv.problem import Points, Problem, Term
from tests.problems import Chain, Regulator, always


@pytest.fixture(scope="module")
def confounded():
    """y = sin x + 2 e, where e also moves x."""
    rng = np.random.default_rng(0)
    z, confounder = rng.normal(0, 1, 6000), rng.normal(0, 0.6, 6000)
    x = z + confounder

    def term(values):
        return Term(Points(values[:, None]), np.ones((len(values), 1)))

    return Problem((term(x),), term(z), np.sin(x) + 2 * confounder, np.ones(6000), term(np.array([2.0])))


@pytest.mark.parametrize(
    "estimator",
    [
        ivope.DFIV(steps=100, width=16),
        ivope.DeepGMM(steps=150, width=16),
        ivope.AGMM(steps=150, width=16),
        ivope.KIV(centres=30),
        ivope.TwoSLS(prototypes=6, ridge2=100),
        ivope.Pairwise(prototypes=4, epochs=3, ridge=0.003),
    ],
    ids=lambda estimator: estimator.name,
)
def test_the_structural_function_is_found(confounded, estimator):
    fit, grid = estimator.fit(confounded), np.linspace(-2, 2, 50)
    plain = np.polyval(np.polyfit(confounded.x[:, 0], confounded.y, 8), grid)
    assert np.mean((fit(grid[:, None])[:, 0] - np.sin(grid)) ** 2) < 0.4 * np.mean((plain - np.sin(grid)) ** 2)


def test_pairwise_approaches_the_exact_solve():
    problem = ivope.to_iv(Regulator().log(10_000), lambda obs: -0.6 * obs, 0.8)
    exact, stepped = (
        method.fit(problem).apply((problem.target,)).mean() for method in (ivope.TwoSLS(), ivope.Pairwise(epochs=30))
    )
    assert stepped == pytest.approx(exact, rel=0.02)


def test_pairwise_backs_off_from_a_step_that_diverges():
    chain = Chain(0.1)
    problem = ivope.to_iv(chain.log(10_000), always(1), 0.9)
    fit = ivope.Pairwise(rate=8).fit(problem)
    assert fit.apply((problem.target,)).mean() == pytest.approx(chain.values(1)[0], rel=0.1)


@pytest.mark.parametrize("blur", [0, 0.1])
@pytest.mark.parametrize("estimator", [ivope.KIV(centres=20), ivope.TwoSLS(prototypes=8)], ids=["kiv", "2sls"])
def test_the_adjoint_is_the_derivative_of_the_value(estimator, blur):
    chain = Chain(blur)
    data = chain.log(2000)
    change = np.random.default_rng(0).random(2000) * data.obs[:, 0]
    moved = ivope.Transitions(
        data.obs, data.action, data.reward + change, data.next_obs, data.terminated, data.truncated
    )
    problems = [ivope.to_iv(log, chain.policy(0.8), 0.9) for log in (data, moved)]
    fits = [estimator.fit(problem) for problem in problems]
    before, after = (fit.apply((problem.target,)).mean() for fit, problem in zip(fits, problems, strict=True))
    assert after - before == pytest.approx(np.mean(fits[0].adjoint * change), rel=1e-3)
