"""`regress` in scikit-learn's manner."""

import dataclasses
from typing import Any

import numpy as np
from sklearn.base import BaseEstimator, RegressorMixin

from ivope.errors import InputError, unknown
from ivope.regression.regress import regress


class IVRegressor(RegressorMixin, BaseEstimator):
    """Its settings are `regress`'s. After `fit`, `fit_` is the `Regression`."""

    def __init__(
        self,
        estimator: Any = "auto",
        intercept: bool = True,
        bootstrap: int = 0,
        seed: int = 0,
        device: str = "auto",
        missing: str = "drop",
        correction: str = "auto",
    ) -> None:
        self.estimator, self.intercept, self.bootstrap, self.seed = estimator, intercept, bootstrap, seed
        self.device, self.missing, self.correction = device, missing, correction

    def set_params(self, **settings: Any) -> "IVRegressor":
        """An estimator's own settings are frozen, so it is replaced where scikit-learn would change it."""
        inner = {name.removeprefix("estimator__"): settings.pop(name) for name in list(settings) if "__" in name}
        super().set_params(**settings)
        for name, value in inner.items():
            if f"estimator__{name}" not in self.get_params():
                raise unknown("setting", name, self.get_params())
            self.estimator = dataclasses.replace(self.estimator, **{name: value})
        return self

    def fit(
        self,
        x: Any,
        y: Any,
        z: Any,
        covariates: Any = None,
        sample_weight: Any = None,
        cluster: Any = None,
        absorb: Any = None,
    ) -> "IVRegressor":
        rows = {"covariates": covariates, "weight": sample_weight, "cluster": cluster, "absorb": absorb}
        self.fit_ = regress(x=x, z=z, y=y, **rows, **self.get_params(deep=False))
        return self

    def predict(self, x: Any, covariates: Any = None) -> np.ndarray:
        if not hasattr(self, "fit_"):
            raise InputError("this IVRegressor is not fitted; call fit first")
        return self.fit_.predict(x, covariates)
