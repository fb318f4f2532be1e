"""Asking the server about models, and to load or unload them."""

from __future__ import annotations

from collections.abc import Mapping

from stubd_stub.api.errors import TritonModelException, text_argument
from stubd_stub.context import context


def load_model(model_name: str, config: str = "", files: Mapping[str, bytes] | None = None) -> None:
    """Loads or reloads a model, and returns when it is ready. Needs explicit model control."""
    contents = {text_argument("a path", path): bytes(data) for path, data in (files or {}).items()}
    name, override = text_argument("model_name", model_name), text_argument("config", config)
    context.connection("load_model").ask("load_model", name, override, contents)


def unload_model(model_name: str, unload_dependents: bool = False) -> None:
    """Starts to unload a model. Needs explicit model control."""
    name = text_argument("model_name", model_name)
    context.connection("unload_model").ask("unload_model", name, bool(unload_dependents))


def is_model_ready(model_name: str, model_version: str = "") -> bool:
    """Whether a model can serve requests. False for a model that does not exist."""
    name = text_argument("model_name", model_name)
    version = text_argument("model_version", model_version)
    return bool(context.connection("is_model_ready").ask("is_model_ready", name, version))


def get_model_dir() -> str:
    """The folder of this version of the model."""
    if not context.model_dir:
        raise TritonModelException("get_model_dir needs a model that a server has loaded.")
    return context.model_dir
