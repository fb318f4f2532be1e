"""The models that `/openapi.json` and `/v1/models` list."""

from __future__ import annotations

from contextlib import suppress

from stubd.base.errors import ServingError
from stubd.inference.gateway import ModelInfo
from stubd.protocols.frontend import Frontend


async def ready_models(frontend: Frontend) -> dict[str, ModelInfo | None]:
    """By name, in order. A model that loads on demand has no description until it has loaded."""
    models = {}
    for name in sorted({row["name"] for row in await frontend.gateway.control("index", True)}):
        # It has just been unloaded, two repositories have it, or its folder's name is not UTF-8.
        with suppress(ServingError, UnicodeEncodeError):
            name.encode()
            models[name] = frontend.gateway.describe(name)
    return models
