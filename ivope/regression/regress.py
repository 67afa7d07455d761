"""`regress`: from the caller's arguments to a fitted regression."""

import numbers
import time
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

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
    TwoSLS,
)
from ivope.iv.sparse import Shards
from ivope.numerics.devices import OUT_OF_MEMORY, checked_seed, device_named, on_device
from ivope.numerics.isolation import MOST_THREADS, isolated
from ivope.numerics.sampling import spread_rows
from ivope.regression import choice
from ivope.regression.answer import Answer
from ivope.regression.data.cleaning import Cleaner
from ivope.regression.data.inputs import Clusters, Inputs, Layout, Piece
from ivope.regression.linear.absorb import absorbed
from ivope.regression.linear.inference import JIVE, LIML
from ivope.regression.linear.solvers import Line, LinearMethod
from ivope.regression.linear.standard_errors import CORRECTIONS
from ivope.regression.linear.totals import Totals
from ivope.regression.nonlinear import problem as nonlinear
from ivope.regression.nonlinear.deep_pairwise import DeepPairwise
from ivope.regression.nonlinear.effects import with_effect
from ivope.regression.nonlinear.partially_linear import MOST_COLUMNS, PartiallyLinear
from ivope.regression.nonlinear.spline import Spline
from ivope.regression.result import Regression
from ivope.regression.summary import shown_points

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
} | {kind.name: kind for kind in (LIML, JIVE, PartiallyLinear, Spline)}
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
    missing: str
    correction: str
    began: float = field(default_factory=time.perf_counter)

    @classmethod
    def of(
        cls, estimator: Any, intercept: Any, bootstrap: Any, seed: Any, device: Any, missing: Any, correction: Any
    ) -> "Request":
        name = estimator if isinstance(estimator, str) else getattr(estimator, "name", None)
        if name not in ("auto", *METHODS) or not isinstance(estimator, str | Settings):
            raise unknown("estimator", estimator, ["auto", *METHODS])
        method = None if name == "auto" else METHODS[name]() if isinstance(estimator, str) else estimator
        if not isinstance(bootstrap, numbers.Integral) or int(bootstrap) < 0 or bootstrap == 1:
            raise InputError(f"bootstrap is {bootstrap!r}; give a number of fits, such as 100, or 0 for none")
        if intercept not in (True, False):
            raise InputError(f"intercept is {intercept!r}; give True or False")
        for setting, value, choices in ("missing", missing, ("drop", "raise")), ("correction", correction, CORRECTIONS):
            if value not in choices:
                raise InputError(f"{setting} is {value!r}; give one of {', '.join(choices)}")
        device_named(device)
        request = cls(method, bool(intercept), int(bootstrap), checked_seed(seed), str(device), missing, correction)
        if not request.linear and (bootstrap or not intercept):
            raise InputError(f"bootstrap and intercept=False are for linear models; leave them out for {name}")
        return request

    @property
    def linear(self) -> bool:
        """Whether the model may be linear."""
        return self.method is None or isinstance(self.method, LinearMethod)

    def cleaner(self) -> Cleaner:
        return Cleaner(self.missing == "raise")

    def fit(self, piece: Piece) -> Regression:
        cleaner = self.cleaner()
        (piece,) = cleaner.pieces(iter([piece]))
        layout = Layout.of(lambda: iter([piece]), self.intercept)
        inputs = Inputs.of(layout, piece, Clusters())
        if "absorb" in piece:
            if not (self.linear and self.intercept):
                raise InputError("absorb is for linear models with an intercept; use 2sls, or make them covariates")
            inputs, notes = absorbed(inputs.conditioned(), piece["absorb"])
            fit = self.fit_linear(inputs.layout, Shards([inputs.rows()]), cleaner, notes)
        elif self.linear and (self.method or self.bootstrap or not choice.is_open(inputs)):
            inputs = inputs.conditioned()
            fit = self.fit_linear(inputs.layout, Shards([inputs.rows()]), cleaner)
        else:
            size = len(inputs.y) * len(layout.shift)
            threads = MOST_THREADS if size > ONE_THREAD_NUMBERS else 1
            fit = self._finished(layout, cleaner, *self._run(partial(self._solved, inputs), size, threads))
        if len(layout.shift) > MOST_COLUMNS:
            return fit
        return replace(fit, sample={"inputs": inputs.where(spread_rows(len(inputs.y), PLOT_ROWS))})

    def fit_linear(self, layout: Layout, shards: Shards, cleaner: Cleaner, notes: Sequence[str] = ()) -> Regression:
        with isolated(self.seed):
            totals = Totals.of(layout, shards)

        def solved(device: torch.device) -> tuple[Settings, Answer]:
            return Line(totals, shards, self.correction, self.seed, device).solve(self.method, self.bootstrap)

        method, answer = self._run(solved, totals.entries, MOST_THREADS if totals.entries > ONE_THREAD_NUMBERS else 1)
        return self._finished(layout, cleaner, method, replace(answer, notes=[*notes, *answer.notes]))

    def _solved(self, inputs: Inputs, device: torch.device) -> tuple[Settings, Answer]:
        method = self.method
        if method is None:
            return choice.best(inputs, self.seed, device, self.correction)
        if isinstance(method, PartiallyLinear | Spline):
            return method, choice.named(method, inputs, self.seed, self.correction)
        if isinstance(method, DeepPairwise):
            answer = method.solve(inputs, self.seed, device)
        else:
            answer = nonlinear.solve(method, inputs, self.seed, device)
        if isinstance(method, LeastSquares) and inputs.layout.x.width == 1:
            inputs = inputs.having(z=inputs.x)  # plain regression is its own instrument
        return method, with_effect(inputs, answer, self.correction)

    def _run(
        self, work: Callable[[torch.device], tuple[Settings, Answer]], size: int, threads: int
    ) -> tuple[Settings, Answer]:
        try:
            with isolated(self.seed, threads):
                return on_device(self.device, size, work)
        except torch.OutOfMemoryError:
            raise InputError(OUT_OF_MEMORY) from None

    def _finished(self, layout: Layout, cleaner: Cleaner, method: Settings, answer: Answer) -> Regression:
        own = {
            name: type(value).__name__
            if isinstance(value, torch.nn.Module)
            else getattr(value, "item", lambda v=value: v)()
            for name, value in method.get_params().items()
        }
        asked = {
            name: getattr(self, name) for name in ("intercept", "bootstrap", "missing", "correction", "seed", "device")
        }
        return Regression(
            estimator=self.method.name if self.method else "auto",
            chosen=method.name,
            x=layout.x,
            covariates=layout.covariates,
            answer=replace(answer, notes=cleaner.notes + answer.notes),
            rows=cleaner.seen - cleaner.missing - len(cleaner.totals),
            seconds=time.perf_counter() - self.began,
            settings=asked | {method.name: own},
            profile=[[point["x"], point["value"]] for point in shown_points(answer.band)],
            missing_rows=cleaner.missing,
            absorbed=layout.absorbed,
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
    absorb: Any = None,
    intercept: bool = True,
    estimator: Any = "auto",
    bootstrap: int = 0,
    missing: str = "drop",
    correction: str = "auto",
    seed: int = 0,
    device: str = "auto",
) -> Regression:
    """Fits the effect of the treatment `x` on `y`, with `z` as its instruments.

    Args:
        x, z, covariates: arrays, data frames, tensors or SciPy sparse matrices. Covariates join both x and z.
        weight: of each row. Its scale changes nothing.
        cluster: one or two columns of labels. Standard errors allow for any dependence among rows that share one.
        absorb: columns of labels, whose fixed effects are taken out and not reported.
        estimator: a name, or a configured estimator such as `ivope.LBFGS(ridge=0.01)`.
        bootstrap: how many Bayesian-bootstrap fits give a linear model's standard errors.
        missing: `drop` leaves out and counts the rows with a missing value, and `raise` refuses them.
        correction: of standard errors for small samples: `auto`, `standard`, `jackknife` or `none`.
    """
    request = Request.of(estimator, intercept, bootstrap, seed, device, missing, correction)
    piece = {"x": x, "z": z, "y": y, "covariates": covariates, "weight": weight, "cluster": cluster, "absorb": absorb}
    return warned(request.fit(piece))
