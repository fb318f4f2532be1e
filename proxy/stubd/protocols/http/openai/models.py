"""`GET /v1/models`."""

from __future__ import annotations

import time

from stubd.protocols.frontend import Frontend
from stubd.protocols.http.control import Document
from stubd.protocols.http.listing import ready_models
from stubd.protocols.http.openai.errors import FieldError

_STARTED = int(time.time())  # stands for when a model was made, which the server cannot know


async def list_models(frontend: Frontend, document: Document) -> Document:
    names = await ready_models(frontend)
    return {"object": "list", "data": [_described(frontend, name) for name in names]}


async def one_model(frontend: Frontend, document: Document, name: str) -> Document:
    if name not in await ready_models(frontend):
        raise FieldError("model", f"no model '{name}' is ready", "model_not_found", 404)
    return _described(frontend, name)


def _described(frontend: Frontend, name: str) -> Document:
    return {"id": name, "object": "model", "created": _STARTED, "owned_by": frontend.settings.id}
