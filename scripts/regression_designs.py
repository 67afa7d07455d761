"""Regression designs with a known average effect, for scripts/measure_regression.py.

Each gives the arguments of `regress`, the true average effect, and the true curve where the effect is not constant.
Those in SET_ASIDE were written with the others, and first run when the method was fixed.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from scipy.special import expit


class Sample(NamedTuple):
    arguments: dict[str, Any]
    effect: float = 1.0
    curve: Callable[[np.ndarray], np.ndarray] | None = None


def labels(values):
    return pd.DataFrame({"label": pd.Categorical(values)})


def plain(rng, n=1000):
    z, w, u = rng.normal(size=(n, 2)), rng.normal(size=(n, 3)), rng.normal(size=n)
    x = z @ [0.5, 0.3] + 0.5 * w[:, 0] + u
    return Sample({"x": x, "z": z, "y": x + w.sum(1) + 0.8 * u + 0.6 * rng.normal(size=n), "covariates": w})


def uneven_variance(rng, n=2000):
    z, u, e = rng.normal(size=(3, n))
    return Sample({"x": z + u, "z": z, "y": z + u + (0.8 * u + 0.6 * e) * np.exp(z)})


def skewed_instrument(rng, n=2000):
    z, u = np.exp(rng.normal(size=n)), rng.normal(size=n)
    return Sample({"x": z + u, "z": z, "y": z + u + u * z})


def barely_strong(rng, n=1000):
    """The first-stage F is about 13, so that passing the test of strength is partly luck."""
    z, u, e = rng.normal(size=(3, n))
    x = 0.11 * z + u
    return Sample({"x": x, "z": z, "y": x + 0.8 * u + 0.6 * e})


def judges(rng, count=200, cases=50):
    judge = np.repeat(np.arange(count), cases)
    u, e = rng.normal(size=(2, len(judge)))
    x = 0.55 * rng.normal(size=count)[judge] + u
    return Sample({"x": x, "z": labels(judge), "y": x + 0.8 * u + 0.6 * e})


def uneven_clusters(rng, count=30, n=2000):
    shares = 1 / np.arange(1, count + 1)
    group = rng.choice(count, n, p=shares / shares.sum())
    z, shock, other = rng.normal(size=(3, count))[:, group]
    u = 0.5 * shock + rng.normal(size=n)
    return Sample({"x": z + u, "z": z, "y": z + 2 * u + other, "cluster": group})


def two_way_clusters(rng, firms=40, years=25):
    firm, year = np.divmod(np.arange(firms * years), years)
    z, u, e = (
        rng.normal(size=(3, firms))[:, firm] + rng.normal(size=(3, years))[:, year] + rng.normal(size=(3, len(firm)))
    )
    x = 1.5 * z + u
    return Sample({"x": x, "z": z, "y": x + 0.8 * u + 0.6 * e, "cluster": np.c_[firm, year]})


def two_period_panel(rng, units=300):
    unit = np.arange(2 * units) // 2
    z, u, e = rng.normal(size=(3, 2 * units))
    y = z + 1.8 * u + 0.6 * e + rng.normal(size=units)[unit]
    return Sample({"x": z + u, "z": z, "y": y, "covariates": labels(unit)})


def bent_covariate(rng, n=3000):
    """The instrument is valid only given the bend."""
    w, (noise, u, e) = rng.normal(size=(n, 4)), rng.normal(size=(3, n))
    z = noise + 0.5 * w[:, 0] ** 2
    x = (0.7 * z + u > 0.3) * 1.0
    return Sample({"x": x, "z": z, "y": x + np.abs(w[:, 0]) + 0.3 * w[:, 1] - 0.6 * u + e, "covariates": w})


def parabola(rng, n=2000):
    z, (u, e) = rng.uniform(-2, 2, n), rng.normal(size=(2, n))
    x = 1 + z + u

    def curve(x):
        return 0.5 * x + 0.25 * x**2

    return Sample({"x": x, "z": z, "y": curve(x) + 0.8 * u + 0.6 * e}, 1.0, curve)


def few_clusters(rng, count=12, size=80):
    group = np.repeat(np.arange(count), size)
    z, u, e = 0.7 * rng.normal(size=(3, count))[:, group] + rng.normal(size=(3, len(group)))
    x = z + 0.7 * u
    return Sample({"x": x, "z": z, "y": x + 0.6 * u + 0.8 * e, "cluster": group})


def judges_in_courts(rng, count=120, n=5000):
    """Caseloads and variances differ, the sentence is 0 or 1, and the courts are absorbed."""
    judge = rng.choice(count, n, p=rng.dirichlet(np.full(count, 2.0)))
    court, (u, e) = judge // 6, rng.normal(size=(2, n))
    local = rng.normal(size=count // 6)[court]
    x = (0.5 * rng.normal(size=count)[judge] + 0.3 * local + u > 0) * 1.0
    y = x + local + (0.7 * u + 0.7 * e) * rng.uniform(0.5, 1.5, count)[judge]
    return Sample({"x": x, "z": labels(judge), "y": y, "absorb": court})


def thirty_instruments(rng, n=800):
    z, w, u = rng.normal(size=(n, 30)), rng.normal(size=(n, 2)), rng.normal(size=n)
    x = 0.08 * z.sum(1) + w[:, 0] + u
    y = x - w[:, 1] + (0.7 * u + 0.7 * rng.normal(size=n)) * (0.5 + np.abs(z[:, 0]))
    return Sample({"x": x, "z": z, "y": y, "covariates": w})


def survey(rng, n=3000):
    """Weights, missing values and heavy tails, with a threshold and a product that the instrument depends on."""
    age, income, u = rng.uniform(20, 70, n), rng.normal(size=n), rng.normal(size=n)
    bend = (age > 58) + 0.02 * (age - 45) * income
    z = (rng.random(n) < expit(1.5 * bend - 0.5)) * 1.0
    x = z + 0.3 * income + u
    y = np.where(rng.random(n) < 0.1, np.nan, x + 2 * bend + 0.6 * u + rng.standard_t(3, n))
    covariates = pd.DataFrame({"age": age, "income": income})
    return Sample({"x": x, "z": z, "y": y, "covariates": covariates, "weight": rng.lognormal(0, 0.5, n)})


def saturating_dose(rng, n=3000):
    def doses(n):
        z, w, u = rng.normal(size=(3, n))
        return 1 + z + 0.5 * w + 0.7 * u, z, w, u

    def curve(x):
        return 3 * np.tanh(x / 1.5)

    (x, z, w, u), many = doses(n), doses(200_000)[0]
    y = curve(x) + np.sin(2 * w) + 0.7 * u + 0.7 * rng.normal(size=n)
    return Sample({"x": x, "z": z, "y": y, "covariates": w}, float(np.mean(2 / np.cosh(many / 1.5) ** 2)), curve)


def varying_effect(rng, n=4000):
    """A 0/1 treatment whose effect, and whose take-up, rise with a covariate."""
    w, u, z = rng.normal(size=(n, 2)), rng.normal(size=n), rng.integers(2, size=n)
    x = (z * (1.6 + 0.4 * w[:, 0]) + u > 0.8) * 1.0
    y = x * (1 + 0.8 * w[:, 0]) + w[:, 1] + 0.7 * u + 0.7 * rng.normal(size=n)
    return Sample({"x": x, "z": z, "y": y, "covariates": w}, 1.0, lambda x: x)


DEVELOPED = [plain, uneven_variance, skewed_instrument, barely_strong, judges, uneven_clusters, two_way_clusters]
DEVELOPED += [two_period_panel, bent_covariate, parabola]
SET_ASIDE = [few_clusters, judges_in_courts, thirty_instruments, survey, saturating_dose, varying_effect]
