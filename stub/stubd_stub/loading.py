"""Importing a model's code, by Triton's rules."""

from __future__ import annotations

import importlib
import importlib.util
import json
import os
import sys
from importlib import machinery
from typing import Any

from stubd_stub.api.errors import TritonModelException
from stubd_stub.api.model_config import ModelConfig


def import_model_class(path: str, version_folder: str, model_folder: str) -> Any:
    """Imports `<version>.model`, so that sibling and relative imports both work."""
    _notice_edits_under(model_folder)
    sys.path += dict.fromkeys([version_folder, model_folder, os.path.dirname(path)])
    name = os.path.splitext(os.path.basename(path))[0]
    if os.path.dirname(path) == version_folder != model_folder:
        name = f"{importlib.import_module(os.path.basename(version_folder)).__name__}.{name}"
    module = sys.modules.get(name)  # the version's __init__.py may have imported it
    if module is None or module.__file__ != path:
        loader = _EditAwareLoader(name, path)
        spec = importlib.util.spec_from_file_location(name, path, loader=loader)
        assert spec is not None
        module = sys.modules[name] = importlib.util.module_from_spec(spec)
        loader.exec_module(module)
        package, _, child = name.rpartition(".")
        if package:  # or dill takes the module for unimportable, and pickles its functions whole
            setattr(sys.modules[package], child, module)
    if not hasattr(module, "TritonPythonModel"):
        shown = os.path.relpath(path, os.path.dirname(model_folder))
        raise TritonModelException(f"{shown} defines no class named TritonPythonModel")
    return module.TritonPythonModel


class _EditAwareLoader(machinery.SourceFileLoader):
    """Python matches bytecode to its source by size and whole seconds, which hides a quick edit."""

    def get_data(self, path: str) -> bytes:
        if path.endswith(".pyc") and os.stat(path).st_mtime_ns <= os.stat(self.path).st_ctime_ns:
            raise FileNotFoundError(path)
        return super().get_data(path)


def _notice_edits_under(model_folder: str) -> None:
    def finder_for(path: str) -> machinery.FileFinder:
        is_models = (path + os.sep).startswith(model_folder + os.sep) and os.path.isdir(path)
        if not is_models or "site-packages" in path:
            raise ImportError("left to the usual hooks")
        return machinery.FileFinder(
            path,
            (machinery.ExtensionFileLoader, machinery.EXTENSION_SUFFIXES),
            (_EditAwareLoader, machinery.SOURCE_SUFFIXES),
            (machinery.SourcelessFileLoader, machinery.BYTECODE_SUFFIXES),
        )

    sys.path_hooks.insert(0, finder_for)


def complete_config(model_class: Any, config_json: str) -> str | None:
    """What the class's `auto_complete_config` makes of the config; None if it has none."""
    if not hasattr(model_class, "auto_complete_config"):
        return None
    completed = model_class.auto_complete_config(ModelConfig(config_json))
    if not isinstance(completed, ModelConfig):
        raise TritonModelException(
            f"auto_complete_config function in model '{json.loads(config_json)['name']}' must "
            "return a valid pb.ModelConfig object."
        )
    return str(completed)
