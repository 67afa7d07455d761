"""How good is this policy, judged only from logged data?

Public names are imported on first use, so that `import ivope` does not load torch.
"""

import importlib
from typing import Any

from ivope.errors import InputError

__version__ = "0.1.0"

_HOMES = {
    "evaluate": "api",
    "select": "api",
    "to_iv": "api",
    "load": "io.logs",
    "load_policy": "io.policies",
    "RecordTransitions": "io.recorder",
    "Transitions": "ope.transitions",
    "Result": "ope.result",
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


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'ivope' has no attribute {name!r}")
    return getattr(importlib.import_module(f"ivope.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return sorted(__all__)
