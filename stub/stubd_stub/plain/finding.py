"""Finds the functions that a module offers as a plain model."""

from __future__ import annotations

from types import ModuleType
from typing import Any

from stubd_shm.plain import FUNCTIONS
from stubd_stub.api.errors import TritonModelException


def find_functions(module: ModuleType) -> tuple[Any, list[str]] | None:
    """Returns their owner, which is the module or its class `Model`, and their names.

    What the module defines wins over what it imports, such as Keras's `Model` or Ollama's `chat`.
    """
    model_class = getattr(module, "Model", None)
    methods = _names_in(model_class) if isinstance(model_class, type) else []
    functions = _names_in(module)
    own_functions = [name for name in functions if _is_own(getattr(module, name), module)]
    if methods and own_functions and _is_own(model_class, module):
        raise TritonModelException(
            f"the model has both Model.{methods[0]}() and the function {own_functions[0]}(). "
            "Rename the one that is not to be served."
        )
    if methods and not own_functions:
        return model_class, methods
    return (module, own_functions or functions) if functions else None


def _names_in(owner: object) -> list[str]:
    names = [name for name in FUNCTIONS if callable(getattr(owner, name, None))]
    return [name for name in names if name != "predict" or "predict_batch" not in names]


def _is_own(value: object, module: ModuleType) -> bool:
    return getattr(value, "__module__", None) == module.__name__
