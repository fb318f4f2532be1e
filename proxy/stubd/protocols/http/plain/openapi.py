"""`GET /openapi.json`: an OpenAPI 3.1 document with a path for each model that is ready."""

from __future__ import annotations

import math
import re
from collections.abc import Iterable
from typing import Any
from urllib.parse import quote

from stubd.base.version import __version__
from stubd.inference.gateway import ModelInfo
from stubd.inference.interface import Method, Schema
from stubd.inference.signature import TensorSpec, shape_text
from stubd.inference.values import KIND_OF
from stubd.protocols.frontend import Frontend
from stubd.protocols.http.control import Document
from stubd.protocols.http.listing import ready_models

_FILE = {"type": "string", "format": "binary"}
_ERROR = {"type": "object", "properties": {"error": {"type": "string"}}}
_LONGEST_SPELT_OUT = 16  # a viewer writes an example with as many elements as a schema demands
_DEFINITIONS = "#/$defs/"
# OpenAI's paths: the methods that serve each, its summary, and a request less its model.
_OPENAI_PATHS: dict[str, tuple[set[str], str, Document]] = {
    "/v1/chat/completions": (
        {"chat"},
        "Answer a conversation",
        {"messages": [{"role": "user", "content": "Hello!"}], "max_tokens": 32},
    ),
    "/v1/completions": (
        {"chat", "complete"},
        "Answer a prompt",
        {"prompt": "Once upon a time", "max_tokens": 32},
    ),
    "/v1/embeddings": ({"embed"}, "Turn texts into vectors", {"input": ["A text", "Another"]}),
    "/v1/rerank": (
        {"rerank"},
        "Sort documents by relevance",
        {"query": "pets", "documents": ["Rates rose.", "The cat sleeps."]},
    ),
}


async def openapi(frontend: Frontend, document: Document) -> Document:
    models = await ready_models(frontend)
    components = _Components()
    paths = {
        f"/v2/models/{quote(name, safe='')}/predict": {"post": _operation(name, model, components)}
        for name, model in models.items()
    }
    made: Document = {
        "openapi": "3.1.0",
        "info": {"title": frontend.settings.id, "version": __version__},
        "servers": [{"url": "."}],  # beside this document, under any prefix that a gateway adds
        "paths": paths | _openai_paths(filter(None, models.values())),
        "components": {"schemas": components.schemas},
    }
    if frontend.keys is not None:
        made["components"]["securitySchemes"] = {"key": {"type": "http", "scheme": "bearer"}}
        made["security"] = [{"key": []}]
    return made


class _Components:
    """The named schemas of all models. Two models may each have a class of the same name."""

    def __init__(self) -> None:
        self.schemas: dict[str, Schema] = {}
        self._taken: set[str] = set()

    def unique(self, text: str) -> str:
        name = re.sub(r"[^A-Za-z0-9._-]", "_", text)
        while name in self._taken:
            name += "_"
        self._taken.add(name)
        return name

    def adopt(self, model: str, schema: Schema) -> Schema:
        """Moves a schema's definitions here, and gives the schema with its references changed."""
        names = {key: self.unique(f"{model}.{key}") for key in schema.get("$defs", ())}
        targets = {
            _DEFINITIONS + key: f"#/components/schemas/{name}" for key, name in names.items()
        }

        def moved(value: Any) -> Any:
            if isinstance(value, dict):
                return {key: moved(each) for key, each in value.items()}
            if isinstance(value, list):
                return list(map(moved, value))
            return targets.get(value, value)

        adopted: Schema = moved(schema)
        self.schemas |= {names[key]: each for key, each in adopted.pop("$defs", {}).items()}
        return adopted


def _operation(name: str, model: ModelInfo | None, components: _Components) -> Document:
    description, streams = "", bool(model and model.decoupled)
    if model is None:
        description = "The model loads at its first request, and is described from then on."
        bodies, result = {"application/json": {"schema": {"type": "object"}}}, {}
    elif interface := model.signature.interface:
        method = interface.main
        description, streams = method.description, method.streams
        bodies = _bodies_of(method, components.adopt(name, method.arguments))
        result = components.adopt(name, method.result)
    else:
        signature = model.signature
        bodies = _bodies_of_tensors(signature.inputs, signature.max_rows > 0)
        result = _schema_of_tensors(signature.outputs.values(), signature.max_rows > 0)
    answer = (
        _answer("Server-sent events. The data of each is one result.", result, "text/event-stream")
        if streams
        else _answer("The result.", result)
    )
    return {
        "operationId": components.unique(f"predict_{name}"),
        "tags": ["Models"],
        "summary": description.partition("\n")[0] or name,
        "description": description,
        "requestBody": {"required": True, "content": bodies},
        "responses": {"200": answer, "default": _answer("An error.", _ERROR)},
    }


def _answer(description: str, schema: Schema, media_type: str = "application/json") -> Document:
    return {"description": description, "content": {media_type: {"schema": schema}}}


def _bodies_of(method: Method, arguments: Schema) -> Document:
    as_json = {"application/json": {"schema": arguments}}
    if not method.files:
        return as_json
    # Without a default, a viewer fills in a list with an example, and sends that as a file.
    several = {"type": "array", "items": _FILE, "default": []}
    files = {name: several if method.takes_list(name) else _FILE for name in method.files}
    form = {
        "schema": arguments | {"properties": arguments["properties"] | files},
        "encoding": {
            name: {"explode": True} for name in method.parameters if method.takes_list(name)
        },
    }
    return {"multipart/form-data": form, **as_json}  # a viewer offers the first


def _bodies_of_tensors(inputs: dict[str, TensorSpec], is_batched: bool) -> Document:
    schema = _schema_of_tensors(inputs.values(), is_batched)
    bodies = {"application/json": {"schema": schema}}
    if files := {name: _FILE for name, spec in inputs.items() if spec.datatype == "BYTES"}:
        form = schema | {"properties": schema["properties"] | files}
        bodies["multipart/form-data"] = {"schema": form}
    return bodies


def _schema_of_tensors(specs: Iterable[TensorSpec], is_batched: bool) -> Schema:
    """Describes one row, as a client that leaves out the batch dimension sends and gets it."""
    properties, required = {}, []
    for spec in specs:
        dims = spec.shape[is_batched:]
        schema: Schema = {"type": KIND_OF[spec.datatype]}
        for size in reversed(dims):
            is_spelt_out = size > 0 and abs(math.prod(dims)) <= _LONGEST_SPELT_OUT
            bounds = {"minItems": size, "maxItems": size} if is_spelt_out else {}
            schema = {"type": "array", "items": schema, **bounds}
        properties[spec.name] = schema | {"description": f"{spec.datatype} {shape_text(dims)}"}
        required += [] if spec.optional else [spec.name]
    return {"type": "object", "properties": properties, "required": required}


def _openai_paths(models: Iterable[ModelInfo]) -> Document:
    methods = {x.name: x.signature.interface.methods for x in models if x.signature.interface}
    paths = {}
    for path, (wanted, summary, example) in _OPENAI_PATHS.items():
        if names := [name for name in methods if not wanted.isdisjoint(methods[name])]:
            schema = {
                "type": "object",
                "properties": {"model": {"enum": names}},
                "required": ["model"],
            }
            body = {"schema": schema, "example": {"model": names[0], **example}}
            operation = {
                "tags": ["OpenAI's API"],
                "summary": summary,
                "requestBody": {"required": True, "content": {"application/json": body}},
                "responses": {"200": _answer("The result.", {"type": "object"})},
            }
            paths[path] = {"post": operation}
    return paths
