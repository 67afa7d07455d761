"""Runs code just after another package is imported, without importing it."""

import importlib.util
import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any


def after_import(name: str, action: Callable[[], object]) -> None:
    """Calls `action` now if `name` is loaded, and otherwise when it first is."""
    if sys.modules.get(name):
        action()
        return

    class Finder:
        searching = False

        def find_spec(self, fullname: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
            if fullname != name or self.searching:
                return None
            self.searching = True
            try:
                spec: Any = importlib.util.find_spec(name)
            finally:
                self.searching = False
            if spec and spec.loader:
                execute = spec.loader.exec_module

                def execute_then_act(module: ModuleType) -> None:
                    execute(module)
                    action()

                spec.loader.exec_module = execute_then_act
            return spec

    sys.meta_path.insert(0, Finder())
