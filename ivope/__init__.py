"""How good is this policy, judged only from logged data?

Public names are imported on first use, so that `import ivope` does not load torch.
"""

import importlib
from typing import Any

from ivope.errors import InputError
from ivope.on_import import after_import

__version__ = "0.1.0"

_HOMES = {
    "evaluate": "api",
    "select": "api",
    "to_iv": "api",
    "load": "io.logs",
    "load_policy": "io.policies",
    "RecordTransitions": "io.recorder",
    "EvaluateOnLog": "callback",
    "Transitions": "ope.transitions",
    "Result": "ope.result",
    "regress": "regression.fitting",
    "RegressionWarning": "regression.fitting",
    "Regression": "regression.result",
    "IVRegressor": "regression.regressor",
    "regress_files": "io.regression_files",
    "save_shard": "io.shards",
    "DeepPairwise": "regression.deep_pairwise",
    "LeastSquares": "iv.training",
    "benchmark": "bench.benchmark",
    "LBFGS": "iv.lbfgs",
    "Rowwise": "iv.rowwise",
    "Auto": "ope.auto",
    "FQE": "ope.fqe",
    "Model": "ope.model",
    "AGMM": "iv.deepgmm",
    "DeepGMM": "iv.deepgmm",
    "DeepIV": "iv.deepiv",
    "DFIV": "iv.dfiv",
    "KIV": "iv.kiv",
    "Pairwise": "iv.pairwise",
    "TwoSLS": "iv.twosls",
}

__all__ = ["InputError", *_HOMES]

GYMNASIUM_IDS = {"catch": "ivope/Catch-v0", "mountain_car": "ivope/MountainCar-v0", "cartpole": "ivope/Cartpole-v0"}


def _register_tasks() -> None:
    register = importlib.import_module("gymnasium").register
    for task, name in GYMNASIUM_IDS.items():
        register(name, entry_point="ivope.bench.gymnasium_env:GymnasiumEnv", kwargs={"task": task})


# Importing Gymnasium here would triple the time of `ivope --help`.
after_import("gymnasium", _register_tasks)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'ivope' has no attribute {name!r}")
    return getattr(importlib.import_module(f"ivope.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return sorted(__all__)
