"""The HTTP endpoints other than inference. Each gives a JSON value, or None for an empty body."""

from __future__ import annotations

import base64
import binascii
import reprlib
from typing import Any

from stubd.base.errors import ServingError
from stubd.config.overrides import FILE_PREFIX
from stubd.protocols.frontend import Frontend
from stubd.protocols.http.head import HttpError
from stubd.protocols.http.json_data import expect

Document = dict[str, Any]  # the request's body; empty if it has none


async def live(frontend: Frontend, document: Document) -> Any:
    return {"live": True}  # Triton's clients read only the status; KServe's read the body


async def ready(frontend: Frontend, document: Document) -> Any:
    if not await frontend.gateway.control("is_ready"):
        raise HttpError("the server is not ready", 400)
    return {"ready": True}


async def model_ready(frontend: Frontend, document: Document, name: str, version: str) -> None:
    if not await frontend.gateway.control("is_model_ready", name, version):
        raise HttpError(f"model '{name}' is not ready", 400)


async def server_metadata(frontend: Frontend, document: Document) -> Any:
    return await frontend.gateway.control("server_metadata")


async def model_metadata(frontend: Frontend, document: Document, name: str, version: str) -> Any:
    return await frontend.gateway.control("model_metadata", name, version)


async def model_config(frontend: Frontend, document: Document, name: str, version: str) -> Any:
    return await frontend.gateway.control("model_config", name, version)


async def statistics(
    frontend: Frontend, document: Document, name: str = "", version: str = ""
) -> Any:
    return await frontend.gateway.control("statistics", name, version)


async def index(frontend: Frontend, document: Document) -> Any:
    return await frontend.gateway.control(
        "index", expect(bool, document.get("ready", False), "'ready'")
    )


async def load(frontend: Frontend, document: Document, name: str) -> None:
    parameters = _parameters(document)
    for key, value in parameters.items():
        if key.startswith(FILE_PREFIX):
            try:
                parameters[key] = base64.b64decode(expect(str, value, f"'{key}'"))
            except (binascii.Error, ValueError) as error:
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


async def region_status(frontend: Frontend, document: Document, name: str) -> Any:
    return frontend.regions.status(name)


async def register_region(frontend: Frontend, document: Document, name: str) -> None:
    frontend.regions.register(
        name,
        expect(str, document.get("key"), "'key'"),
        expect(int, document.get("offset", 0), "'offset'"),
        expect(int, document.get("byte_size"), "'byte_size'"),
    )


async def unregister_region(frontend: Frontend, document: Document, name: str) -> None:
    frontend.regions.unregister(name)


async def cuda_regions(frontend: Frontend, document: Document, name: str, action: str) -> Any:
    if action == "status":
        return frontend.regions.status(name, "cuda")
    if action == "unregister":
        return frontend.regions.unregister(name, "cuda")
    raw_handle = expect(dict, document.get("raw_handle"), "'raw_handle'")
    try:
        handle = base64.b64decode(expect(str, raw_handle.get("b64"), "'b64' of 'raw_handle'"))
    except ValueError as error:
        raise ServingError(f"'raw_handle' must be a valid base64 encoded handle: {error}") from None
    device = expect(int, document.get("device_id"), "'device_id'")
    byte_size = expect(int, document.get("byte_size"), "'byte_size'")
    if not name:
        raise ServingError("'region name' is necessary to register cuda shared memory region")
    return await frontend.regions.register_cuda(name, handle, device, byte_size)


def _parameters(document: Document) -> Document:
    return expect(dict, document.get("parameters", {}), "'parameters'")
