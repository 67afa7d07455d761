"""Boosted trees that stop when held-out rows stop improving."""

import importlib.util
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import torch

from ivope.ope.supervised.folds import Predictor

PATIENCE = 5
ROWS_PER_THREAD = 2000
# GPU images often lack LightGBM. The stacks that the IV estimators and the model rely on then do without its trees.
INSTALLED = importlib.util.find_spec("lightgbm") is not None


def boosted(
    x: np.ndarray,
    levels: np.ndarray,
    y: np.ndarray,
    splits: Sequence[tuple[np.ndarray, np.ndarray]],
    rounds: int,
    weight: np.ndarray | None = None,
    **settings: Any,
) -> list[Predictor]:
    """A model for each split. All stop at one round, so that no fold's own luck decides its model."""
    import lightgbm

    threads = torch.get_num_threads()
    settings = {
        "objective": "l2",
        "learning_rate": 0.2,
        "num_leaves": 15,
        "min_data_in_leaf": int(np.clip(len(y) // 30, 2, 20)),
        "lambda_l2": 1.0,
        "max_bin": 63,
        "min_data_per_group": 20,
        "feature_pre_filter": False,
        "force_col_wise": True,
        "deterministic": True,
        "num_threads": threads,
        "verbose": -1,
    } | settings
    coded = np.flatnonzero(levels).tolist()
    data = lightgbm.Dataset(x, y, weight=weight, categorical_feature=coded, params=settings)
    stop = lightgbm.early_stopping(PATIENCE, verbose=False)
    found: Any = lightgbm.cv(settings, data, rounds, folds=splits, callbacks=[stop], return_cvbooster=True)["cvbooster"]
    best = found.best_iteration if found.best_iteration > 0 else rounds
    return [Booster(each.model_to_string(best)) for each in found.boosters]


@dataclass(frozen=True, eq=False)
class Booster:
    """Trees in LightGBM's text format, which can be stored."""

    text: str

    @cached_property
    def _loaded(self) -> Any:
        import lightgbm

        return lightgbm.Booster(model_str=self.text)

    def __call__(self, x: np.ndarray) -> np.ndarray:
        return self._loaded.predict(x, num_threads=min(torch.get_num_threads(), 1 + len(x) // ROWS_PER_THREAD))
