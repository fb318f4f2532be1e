"""Runs a function as soon as a module has been imported, without importing it."""

from __future__ import annotations

import sys
from collections.abc import Callable, Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

Hook = Callable[[Any], None]


def after_import(hooks: dict[str, Hook]) -> None:
    """Each hook is called with the module of its name, whenever that is imported from now on."""
    sys.meta_path.insert(0, _Finder(hooks))


class _Finder:
    def __init__(self, hooks: dict[str, Hook]) -> None:
        self._hooks = hooks

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name not in self._hooks:
            return None
        later = sys.meta_path[sys.meta_path.index(self) + 1 :]
        modern = (each for each in later if hasattr(each, "find_spec"))  # an old `six` has none
        spec = next(filter(None, (each.find_spec(name, path, target) for each in modern)), None)
        if spec is not None and spec.loader is not None:
            execute = spec.loader.exec_module

            def execute_then_hook(module: ModuleType) -> None:
                execute(module)
                if module.__name__ == name:  # a loader may serve other modules too
                    self._hooks[name](module)

            spec.loader.exec_module = execute_then_hook  # type: ignore[method-assign]
        return spec
