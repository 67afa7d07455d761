"""`regress`: from the caller's arguments to a fitted regression."""

import numbers
import time
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch

from ivope.errors import InputError, unknown
from ivope.iv import (
    AGMM,
    DFIV,
    KIV,
    LBFGS,
    ControlFunction,
    DeepGMM,
    DeepIV,
    LeastSquares,
    Pairwise,
    Rowwise,
    Settings,
    Shards,
    TwoSLS,
)
from ivope.numerics.devices import OUT_OF_MEMORY, checked_seed, device_named
from ivope.numerics.isolation import MOST_THREADS, isolated
from ivope.numerics.sampling import spread_rows
from ivope.regression import choice
from ivope.regression.answer import Answer, mean_curve
from ivope.regression.data.encoding import dense
from ivope.regression.data.inputs import Clusters, Inputs, Layout, Piece
from ivope.regression.linear import solvers as linear
from ivope.regression.linear.solvers import LinearMethod
from ivope.regression.linear.totals import Totals
from ivope.regression.nonlinear import problem as nonlinear
from ivope.regression.nonlinear.deep_pairwise import DeepPairwise
from ivope.regression.result import Regression

METHODS: dict[str, Any] = {
    kind.name: kind
    for kind in (
        TwoSLS,
        Pairwise,
        Rowwise,
        LBFGS,
        DeepPairwise,
        DFIV,
        KIV,
        DeepGMM,
        AGMM,
        DeepIV,
        ControlFunction,
        LeastSquares,
    )
}
PLOT_ROWS = 3000
# On less data a second thread only waits.
ONE_THREAD_NUMBERS = 100_000


class RegressionWarning(UserWarning):
    """A fit was returned that should not be trusted. Its `flags` say the same."""


@dataclass(frozen=True)
class Request:
    """A regression's settings, checked before any data is read. `method` is None for `auto`."""

    method: Any
    intercept: bool
    bootstrap: int
    seed: int
    device: str
    began: float = field(default_factory=time.perf_counter)

    @classmethod
    def of(cls, estimator: Any, intercept: Any, bootstrap: Any, seed: Any, device: Any) -> "Request":
        name = estimator if isinstance(estimator, str) else getattr(estimator, "name", None)
        if name not in ("auto", *METHODS) or not isinstance(estimator, str | Settings):
            raise unknown("estimator", estimator, ["auto", *METHODS])
        method = None if name == "auto" else METHODS[name]() if isinstance(estimator, str) else estimator
        if not isinstance(bootstrap, numbers.Integral) or int(bootstrap) < 0 or bootstrap == 1:
            raise InputError(f"bootstrap is {bootstrap!r}; give a number of fits, such as 100, or 0 for none")
        if intercept not in (True, False):
            raise InputError(f"intercept is {intercept!r}; give True or False")
        device_named(device)
        request = cls(method, bool(intercept), int(bootstrap), checked_seed(seed), str(device))
        if not request.linear and (bootstrap or not intercept):
            raise InputError(f"bootstrap and intercept=False are for linear models; leave them out for {name}")
        return request

    @property
    def linear(self) -> bool:
        """Whether the model may be linear."""
        return self.method is None or isinstance(self.method, LinearMethod)

    def fit(self, piece: Piece) -> Regression:
        layout = Layout.of(lambda: iter([piece]), self.intercept)
        inputs = Inputs.of(layout, piece, Clusters())
        if self.linear and (self.method or self.bootstrap or not choice.is_open(inputs)):
            fit = self.fit_linear(layout, Shards([inputs.rows()]))
        else:
            size = len(inputs.y) * len(layout.shift)
            with self._running(MOST_THREADS if size > ONE_THREAD_NUMBERS else 1):
                fit = self._finished(layout, len(inputs.y), *self._solved(inputs, device_named(self.device, size)))
        if len(layout.shift) > choice.MOST_COLUMNS:
            return fit
        some = inputs.where(spread_rows(len(inputs.y), PLOT_ROWS))
        if not fit.linear and layout.x.width == 1:
            matrix = dense(some.beside_covariates(some.x))
            grid = np.unique(np.quantile(matrix[:, 0], [0.05, 0.25, 0.5, 0.75, 0.95], method="nearest"))
            fit = replace(fit, profile=np.c_[grid, mean_curve(fit.answer.function, matrix, 0, grid)].tolist())
        return replace(fit, sample={"inputs": some})

    def fit_linear(self, layout: Layout, shards: Shards) -> Regression:
        with self._running(MOST_THREADS):
            totals = Totals.of(layout, shards)
            device = device_named(self.device, totals.entries)
            method, answer = linear.solve(self.method, totals, shards, self.seed, device, self.bootstrap)
        return self._finished(layout, sum(totals.shard_rows), method, answer)

    def _solved(self, inputs: Inputs, device: torch.device) -> tuple[Settings, Answer]:
        if self.method is None:
            return choice.best(inputs, self.seed, device)
        if isinstance(self.method, DeepPairwise):
            return self.method, self.method.solve(inputs, self.seed, device)
        return self.method, nonlinear.solve(self.method, inputs, self.seed, device)

    @contextmanager
    def _running(self, threads: int) -> Iterator[None]:
        try:
            with isolated(self.seed, threads):
                yield
        except torch.OutOfMemoryError:
            raise InputError(OUT_OF_MEMORY) from None

    def _finished(self, layout: Layout, rows: int, method: Settings, answer: Answer) -> Regression:
        own = {
            name: type(value).__name__
            if isinstance(value, torch.nn.Module)
            else getattr(value, "item", lambda v=value: v)()
            for name, value in method.get_params().items()
        }
        asked = {name: getattr(self, name) for name in ("intercept", "bootstrap", "seed", "device")}
        estimator, seconds = self.method.name if self.method else "auto", time.perf_counter() - self.began
        return Regression(
            estimator, method.name, layout.x, layout.covariates, answer, rows, seconds, asked | {method.name: own}
        )


def warned(fit: Regression) -> Regression:
    """For callers who read only the coefficients."""
    for flag in fit.flags:
        warnings.warn(flag, RegressionWarning, stacklevel=3)
    return fit


def regress(
    *,
    x: Any,
    z: Any,
    y: Any,
    covariates: Any = None,
    weight: Any = None,
    cluster: Any = None,
    intercept: bool = True,
    estimator: Any = "auto",
    bootstrap: int = 0,
    seed: int = 0,
    device: str = "auto",
) -> Regression:
    """Fits the effect of the treatment `x` on `y`, with `z` as its instruments.

    Args:
        x, z, covariates: arrays, data frames, tensors or SciPy sparse matrices. Covariates join both x and z.
        weight: of each row. Its scale changes nothing.
        cluster: a label for each row. Standard errors allow for any dependence among rows with one label.
        estimator: a name, or a configured estimator such as `ivope.LBFGS(ridge=0.01)`.
        bootstrap: how many Bayesian-bootstrap fits give a linear model's standard errors.
    """
    request = Request.of(estimator, intercept, bootstrap, seed, device)
    piece = {"x": x, "z": z, "y": y, "covariates": covariates, "weight": weight, "cluster": cluster}
    return warned(request.fit(piece))
