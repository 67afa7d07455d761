"""`regress` in scikit-learn's manner."""

import dataclasses
import importlib
from typing import Any

import numpy as np

from ivope.errors import InputError, unknown
from ivope.regression.regress import regress


@dataclasses.dataclass(eq=False)
class IVRegressor:
    """Works with `clone`. After `fit`, `fit_` is the `Regression`. scikit-learn itself is not needed."""

    estimator: Any = "auto"
    intercept: bool = True
    bootstrap: int = 0
    seed: int = 0
    device: str = "auto"

    def get_params(self, deep: bool = True) -> dict[str, Any]:
        own = {field.name: getattr(self, field.name) for field in dataclasses.fields(self)}
        inner = self.estimator.get_params() if deep and hasattr(self.estimator, "get_params") else {}
        return own | {f"estimator__{name}": value for name, value in inner.items()}

    def set_params(self, **settings: Any) -> "IVRegressor":
        for name, value in sorted(settings.items()):
            if name not in self.get_params():
                raise unknown("setting", name, self.get_params())
            if "__" in name:
                name, value = "estimator", dataclasses.replace(self.estimator, **{name.split("__")[1]: value})
            setattr(self, name, value)
        return self

    def fit(self, x: Any, y: Any, z: Any, covariates: Any = None, sample_weight: Any = None) -> "IVRegressor":
        self.fit_ = regress(x=x, z=z, y=y, covariates=covariates, weight=sample_weight, **self.get_params(deep=False))
        return self

    def predict(self, x: Any, covariates: Any = None) -> np.ndarray:
        if not hasattr(self, "fit_"):
            raise InputError("this IVRegressor is not fitted; call fit first")
        return self.fit_.predict(x, covariates)

    def __sklearn_tags__(self) -> Any:
        utils = importlib.import_module("sklearn.utils")
        return utils.Tags("regressor", utils.TargetTags(required=True), regressor_tags=utils.RegressorTags())
