"""How good is this policy, judged only from logged data?

Public names are imported on first use, so that `import ivope` does not load torch.
"""

import importlib

import lazy_loader

from ivope.on_import import after_import

__version__ = "0.2.0"

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)

GYMNASIUM_IDS = {"catch": "ivope/Catch-v0", "mountain_car": "ivope/MountainCar-v0", "cartpole": "ivope/Cartpole-v0"}


def _register_tasks() -> None:
    register = importlib.import_module("gymnasium").register
    for task, name in GYMNASIUM_IDS.items():
        register(name, entry_point="ivope.bench.tasks.gymnasium_env:GymnasiumEnv", kwargs={"task": task})


# Importing Gymnasium here would triple the time of `ivope --help`.
after_import("gymnasium", _register_tasks)
