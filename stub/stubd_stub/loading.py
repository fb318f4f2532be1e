"""Importing a model's code, by Triton's rules."""

from __future__ import annotations

import importlib
import importlib.util
import json
import os
import sys
from types import ModuleType
from typing import Any

from stubd_shm.plain import FUNCTIONS
from stubd_stub.api.errors import TritonModelException
from stubd_stub.api.model_config import ModelConfig
from stubd_stub.pinning import SUFFIXES, is_there, spec_for
from stubd_stub.plain.finding import find_functions


def import_model_class(path: str, version_folder: str, model_folder: str) -> Any:
    """Imports `<version>.model`, so that sibling and relative imports both work."""
    folder, filename = os.path.split(path)
    if filename.startswith("__init__."):
        folder, stem = os.path.split(folder)
    else:
        stem = filename.partition(".")[0] if path.endswith(".so") else os.path.splitext(filename)[0]
    sys.path += dict.fromkeys([version_folder, model_folder, folder])
    name = stem
    if folder == version_folder != model_folder:
        name = f"{importlib.import_module(os.path.basename(version_folder)).__name__}.{stem}"
    for candidate in _candidates(path, os.path.join(folder, stem)):
        module = _import(name, candidate)
        if hasattr(module, "TritonPythonModel"):
            return module.TritonPythonModel
        if plain := find_functions(module):
            return _plain_class(*plain)
    shown = os.path.relpath(path, os.path.dirname(model_folder))
    raise TritonModelException(
        f"{shown} defines no class named TritonPythonModel, and no function or method of "
        f"`class Model` named {', '.join(FUNCTIONS[:-1])} or {FUNCTIONS[-1]}"
    )


def _plain_class(owner: object, functions: list[str]) -> Any:
    try:  # only these models need pydantic, and its first version lacks this name
        from pydantic import TypeAdapter  # noqa: F401
    except ImportError as error:
        raise TritonModelException(
            f"stubd needs pydantic 2.10 or later in the model's environment, to check the "
            f"arguments of {functions[0]}(). {type(error).__name__}: {error}"
        ) from None
    from stubd_stub.plain.model import model_class

    return model_class(owner, functions)


def _candidates(path: str, base: str) -> list[str]:
    """The file, then its compiled forms. Triton needs a `model.py` beside those, so it is empty."""
    others = [stem + suffix for stem in (f"{base}/__init__", base) for suffix in SUFFIXES]
    others = [each for each in others if each != path and is_there(each)]
    # A folder may have a build for each version of Python, and only this Python knows its own.
    if path.endswith(".so") and path.removeprefix(base) not in SUFFIXES and others:
        return others
    return [path, *others]


def _import(name: str, path: str) -> ModuleType:
    module = sys.modules.get(name)  # the version's __init__.py may have imported it
    if module is not None and module.__file__ == path:
        return module
    spec = spec_for(name, path)
    if spec is None or spec.loader is None:
        raise TritonModelException(f"Python model file not found in '{path}'")
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    package, _, child = name.rpartition(".")
    if package in sys.modules:  # or dill takes it for unimportable, and pickles its functions whole
        setattr(sys.modules[package], child, module)
    return module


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
