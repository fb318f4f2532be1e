"""The HTTP endpoints other than inference. Each gives a JSON value, or None for an empty body."""

from __future__ import annotations

import base64
import reprlib
from collections.abc import Awaitable, Callable
from typing import Any

from stubd.base.errors import ServingError
from stubd.config.overrides import FILE_PREFIX
from stubd.inference.gateway import Operation
from stubd.protocols.frontend import Frontend
from stubd.protocols.http.head import HttpError
from stubd.protocols.http.json_data import expect

Document = dict[str, Any]  # the request's body; empty if it has none
Endpoint = Callable[..., Awaitable[Any]]  # takes a Frontend, a Document and the path's arguments


async def live(frontend: Frontend, document: Document) -> Any:
    await frontend.gateway.control("is_live")
    return {"live": True}  # Triton's clients read only the status; KServe's read the body


async def ready(frontend: Frontend, document: Document) -> Any:
    if not await frontend.gateway.control("is_ready"):
        raise HttpError("the server is not ready", 400)
    return {"ready": True}


async def model_ready(frontend: Frontend, document: Document, name: str, version: str) -> None:
    if not await frontend.gateway.control("is_model_ready", name, version):
        raise HttpError(f"model '{name}' is not ready", 400)


def forward(operation: Operation) -> Endpoint:
    """An endpoint that passes the model's name and version, if any, to the gateway."""
    return lambda frontend, document, **path: frontend.gateway.control(operation, *path.values())


async def statistics(frontend: Frontend, document: Document) -> Any:
    return await frontend.gateway.control("statistics", "", "")  # of all models


async def index(frontend: Frontend, document: Document) -> Any:
    only_ready = expect(bool, document.get("ready", False), "'ready'")
    return await frontend.gateway.control("index", only_ready)


async def load(frontend: Frontend, document: Document, name: str) -> None:
    parameters = _parameters(document)
    for key, value in parameters.items():
        if key.startswith(FILE_PREFIX):
            try:
                parameters[key] = base64.b64decode(expect(str, value, f"'{key}'"))
            except ValueError as error:
                raise ServingError(f"'{key}' is not valid base64: {error}") from None
    await frontend.gateway.control("load_model", name, parameters)


async def unload(frontend: Frontend, document: Document, name: str) -> None:
    await frontend.gateway.control("unload_model", name, _parameters(document))


async def log_settings(frontend: Frontend, document: Document) -> Any:
    return await frontend.gateway.control("log_settings", document)


async def trace_settings(frontend: Frontend, document: Document, name: str = "") -> Any:
    changes = {}
    for key, value in document.items():
        values = [] if value is None else value if isinstance(value, list) else [value]
        changes[key] = [each if isinstance(each, str) else reprlib.repr(each) for each in values]
    return await frontend.gateway.control("trace_settings", name, changes)


async def region_status(frontend: Frontend, document: Document, kind: str, name: str) -> Any:
    return await frontend.gateway.control("region_status", name, kind)


async def unregister_region(frontend: Frontend, document: Document, kind: str, name: str) -> None:
    await frontend.gateway.control("unregister_region", name, kind)


async def register(frontend: Frontend, document: Document, name: str) -> None:
    await frontend.gateway.control(
        "register_region",
        name,
        expect(str, document.get("key"), "'key'"),
        expect(int, document.get("offset", 0), "'offset'"),
        expect(int, document.get("byte_size"), "'byte_size'"),
    )


async def register_cuda(frontend: Frontend, document: Document, name: str) -> None:
    raw_handle = expect(dict, document.get("raw_handle"), "'raw_handle'")
    try:
        handle = base64.b64decode(expect(str, raw_handle.get("b64"), "'b64' of 'raw_handle'"))
    except ValueError as error:
        raise ServingError(f"'raw_handle' must be a valid base64 encoded handle: {error}") from None
    device = expect(int, document.get("device_id"), "'device_id'")
    byte_size = expect(int, document.get("byte_size"), "'byte_size'")
    if not name:
        raise ServingError("'region name' is necessary to register cuda shared memory region")
    await frontend.gateway.control("register_cuda_region", name, handle, device, byte_size)


def _parameters(document: Document) -> Document:
    return expect(dict, document.get("parameters", {}), "'parameters'")
