"""A fitted regression."""

import math
from dataclasses import asdict, dataclass, field
from typing import TYPE_CHECKING, Any

import numpy as np

from ivope.errors import InputError
from ivope.files import PathLike
from ivope.regression.answer import Answer, Linear
from ivope.regression.data.encoding import Encoding, joined
from ivope.regression.intervals import Effect
from ivope.regression.summary import summary_of

if TYPE_CHECKING:
    import pandas as pd
    from matplotlib.figure import Figure

FORMAT = 1
# `to_dict` is for people and trackers. `to_frame` and `save` hold every coefficient.
MOST_LISTED = 100_000


def _from_answer(name: str) -> Any:
    return property(lambda self: getattr(self.answer, name))


@dataclass(frozen=True, eq=False, repr=False)
class Regression:
    """The structural function that `ivope.regress` found. docs/regression.md describes the attributes."""

    estimator: str
    chosen: str
    x: Encoding
    covariates: Encoding | None
    answer: Answer
    rows: int
    seconds: float
    settings: dict[str, Any]
    # For a nonlinear fit of one treatment: a few of its values, each with the mean outcome if it were set to that.
    profile: list[list[float]] = field(default_factory=list)
    missing_rows: int = 0
    # The count of fixed effects that stand in for the intercept.
    absorbed: int = 0
    # A few of the rows, for `plot`. They are never saved.
    sample: dict[str, Any] | None = field(default=None, compare=False)

    flags = _from_answer("flags")
    notes = _from_answer("notes")
    diagnostics = _from_answer("diagnostics")
    curve = _from_answer("curve")
    converged = _from_answer("converged")
    identified = _from_answer("identified")
    band = _from_answer("band")
    line = _from_answer("line")

    @property
    def status(self) -> str:
        return "unreliable" if self.flags else "ok"

    @property
    def average_effect(self) -> Effect | None:
        """Of a single treatment: a line's slope, a curve's mean slope, or the mean effect of a 0/1 treatment."""
        return self.answer.effect or (self._line.effect if self.linear and self.x.width == 1 else None)

    def predict(self, x: Any, covariates: Any = None) -> np.ndarray:
        """The outcome if the treatment were set to `x`, `[n]`. One row of either argument stands for all rows."""
        if (covariates is None) != (self.covariates is None):
            has = f"has covariates of shape {self.covariates.shape}" if self.covariates else "has no covariates"
            raise InputError(f"this fit {has}; {'give them' if self.covariates else 'leave covariates out'}")
        blocks = [self.x(x), *([self.covariates(covariates)] if self.covariates else [])]
        count = max(block.shape[0] for block in blocks)
        if any(block.shape[0] not in (1, count) for block in blocks):
            raise InputError(
                f"x has {blocks[0].shape[0]:,} rows, and covariates has {blocks[1].shape[0]:,}; match them"
            )
        blocks = [block if block.shape[0] == count else block[np.zeros(count, int)] for block in blocks]
        return np.asarray(self.answer.function(joined(blocks))).reshape(count)

    def effect(self, x0: Any, x1: Any, covariates: Any = None) -> np.ndarray:
        """What moving the treatment from `x0` to `x1` adds to the outcome, `[n]`. A linear fit needs no covariates."""
        if self.linear and covariates is None:
            before, after = (self.x(x) @ self.coef[: self.x.width] for x in (x0, x1))
        else:
            before, after = (self.predict(x, covariates) for x in (x0, x1))
        if len(before) != len(after) and 1 not in (len(before), len(after)):
            raise InputError(f"x0 has {len(before):,} rows, and x1 has {len(after):,}; match them")
        return np.asarray(after - before)

    @property
    def linear(self) -> bool:
        """Whether the treatments act through coefficients. Covariates may still bend."""
        return isinstance(self.answer.function, Linear)

    @property
    def _line(self) -> Linear:
        if not isinstance(self.answer.function, Linear):
            raise AttributeError(f"{self.chosen} is nonlinear and has no coefficients; use predict or effect, or 2sls")
        return self.answer.function

    @property
    def coef(self) -> np.ndarray:
        """For the columns of x and then of the covariates, in the caller's units."""
        return self._line.coef

    @property
    def intercept(self) -> float:
        return self._line.intercept

    @property
    def names(self) -> list[str]:
        return self.x.names + (self.covariates.names if self.covariates else [])

    @property
    def std_errors(self) -> np.ndarray | None:
        """Of `coef`. None for an iterative fit without `bootstrap`, and where the coefficients are not unique."""
        return None if self._line.errors is None else self._line.errors[:-1]

    @property
    def covariance(self) -> np.ndarray | None:
        """Of `coef` and then the intercept, from an exact fit of at most 300 columns."""
        return self._line.covariance

    def table(self, level: float = 0.95) -> dict[str, Any]:
        """The columns of the coefficient table. The intercept, if there is one, is last."""
        if not 0 < level < 1:
            raise InputError(f"level is {level!r}; give a share such as 0.95")
        names = self.names + ["intercept"] * (self.settings["intercept"] and not self.absorbed)
        table = self._line.table(level)
        if self.answer.effect and level == 0.95:  # an iterative fit knows this one row
            for key, column in table.items():
                table[key] = np.r_[getattr(self.answer.effect, key), column[1:]]
        return {"name": names} | {key: column[: len(names)] for key, column in table.items()}

    def to_frame(self, level: float = 0.95) -> "pd.DataFrame":
        """The coefficients by name, with their standard errors and intervals."""
        import pandas as pd

        return pd.DataFrame(self.table(level)).set_index("name")

    def to_dict(self) -> dict[str, Any]:
        """Strict JSON."""

        def strict(value: Any) -> Any:
            if isinstance(value, dict | Effect):
                return {
                    key: strict(item) for key, item in (asdict(value) if isinstance(value, Effect) else value).items()
                }
            return value if isinstance(value, str | int | None) else float(value) if math.isfinite(value) else None

        table = {key: column[:MOST_LISTED] for key, column in self.table().items()} if self.linear else {}
        cut = [f"Only the first {MOST_LISTED:,} coefficients are listed."] * (len(table.get("name", ())) == MOST_LISTED)
        plain = "estimator", "chosen", "status", "flags", "converged", "identified", "rows", "seconds", "settings"
        return {
            "format": FORMAT,
            "kind": "regression",
            **{name: getattr(self, name) for name in plain},
            "missing_rows": self.missing_rows,
            "treatment": self.x.names[0] if self.x.width == 1 else None,
            "average_effect": strict(self.average_effect),
            "line": strict(self.line),
            "band": list(map(strict, self.band)),
            "profile": [list(map(strict, point)) for point in self.profile],
            "notes": self.notes + cut,
            "diagnostics": strict(self.diagnostics),
            "curve": [loss for loss in self.curve if math.isfinite(loss)],
            "coefficients": [
                dict(zip(table, map(strict, row), strict=True)) for row in zip(*table.values(), strict=True)
            ],
        }

    def summary(self) -> str:
        return summary_of(self)

    def __repr__(self) -> str:
        return self.summary()

    def plot(self, path: PathLike | None = None, *, column: int = 0, **data: Any) -> "Figure":
        """The fitted curve along one column of x, beside plain regression's. A loaded fit needs x, y and covariates."""
        from ivope.regression.plot import curves

        return curves(self, data or self.sample, column, path)

    def log_wandb(self, run: Any = None, project: str | None = None) -> Any:
        """Logs to `run`, which stays open, or to a new run in `project`."""
        from ivope.report.tracking import log_document

        return log_document(self.to_dict(), run=run, project=project)

    def _repr_html_(self) -> str:
        from ivope.report.page import notebook_html

        return notebook_html(self.to_dict())

    def save(self, path: PathLike) -> None:
        """One safetensors file, with no pickles."""
        from ivope.regression import storage

        storage.save({name: value for name, value in vars(self).items() if name != "sample"}, path)

    @classmethod
    def load(cls, path: PathLike, network: Any = None) -> "Regression":
        """A fit of the caller's own torch module needs `network`, a module of the same shape. No code is read."""
        from ivope.regression import storage

        return storage.load(cls, path, network)
