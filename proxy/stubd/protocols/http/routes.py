"""The HTTP routes: which handler a method and a path lead to."""

from __future__ import annotations

import re
from collections.abc import Callable
from functools import lru_cache
from typing import Any
from urllib.parse import unquote

import orjson

from stubd.base.errors import ServingError, shutting_down
from stubd.base.faults import as_serving_error
from stubd.base.tasks import spawn
from stubd.protocols.frontend import Frontend, check_key
from stubd.protocols.http import control
from stubd.protocols.http.access import check_origin, needing_key
from stubd.protocols.http.answers import JSON
from stubd.protocols.http.connection import HttpConnection
from stubd.protocols.http.encoding import decoding, reply_encoded
from stubd.protocols.http.generate import generate, generate_stream
from stubd.protocols.http.head import Body, Handler, Head, HttpError
from stubd.protocols.http.infer import infer
from stubd.protocols.http.infer_stream import infer_stream
from stubd.protocols.http.large_json import converting, in_steps, read_object
from stubd.protocols.http.openai.completions import chat_completions, completions
from stubd.protocols.http.openai.embeddings import embeddings
from stubd.protocols.http.openai.errors import openai_error
from stubd.protocols.http.openai.models import list_models, one_model
from stubd.protocols.http.openai.rerank import rerank
from stubd.protocols.http.plain.docs_page import docs_page
from stubd.protocols.http.plain.openapi import openapi
from stubd.protocols.http.plain.predict import predict
from stubd.protocols.slicing import Steps, awaited

_PROMETHEUS = b"Content-Type: text/plain; version=0.0.4; charset=utf-8\r\n"
_MODEL = r"/v2/models/(?P<name>[^/]+)(?:/versions/(?P<version>[0-9]{1,18}))?"
_REPOSITORY = r"/v2/repository(?:/[^/]+)??"
_REPOSITORY_MODEL = rf"{_REPOSITORY}/models/(?P<name>.+)"
_REGION = r"/region/(?P<name>[^/]+)"
_REGIONS = rf"/v2/(?P<kind>system|cuda)sharedmemory(?:{_REGION})?"
_CUDA_REGIONS = rf"/v2/cudasharedmemory(?:{_REGION})?"
_NAMED_IN_BODY = r"(?P<name>)(?P<version>)"
_OPENAI_PATHS = b"/v1/", b"/v2/rerank"

# Methods, path, the APIs as --http-restricted-api names them, and what answers. That is a `Handler`
# for inference and for a page, and otherwise a `control.Endpoint`.
_ROUTES: list[tuple[str, str, str, Callable[..., Any]]] = [
    ("POST", rf"{_MODEL}/infer", "inference", infer),
    ("POST", rf"{_MODEL}/infer_stream", "inference", infer_stream),
    ("POST", rf"{_MODEL}/generate", "inference", generate),
    ("POST", rf"{_MODEL}/generate_stream", "inference", generate_stream),
    ("POST", rf"{_MODEL}/predict", "inference", predict),
    ("POST", rf"/v1/chat/completions{_NAMED_IN_BODY}", "inference", chat_completions),
    ("POST", rf"/v1/completions{_NAMED_IN_BODY}", "inference", completions),
    ("POST", rf"/v1/embeddings{_NAMED_IN_BODY}", "inference", embeddings),
    ("POST", rf"/v[12]/rerank{_NAMED_IN_BODY}", "inference", rerank),
    ("GET", r"/v1/models", "model-repository", list_models),
    ("GET", r"/v1/models/(?P<name>[^/]+)", "metadata", one_model),
    ("GET", r"/openapi\.json", "model-repository metadata", openapi),
    ("GET", r"/docs(?:/(?P<file>[^/]+))?", "page", docs_page),
    ("GET", r"/v2/health/live", "health", control.live),
    ("GET", r"/v2/health/ready", "health", control.ready),
    ("GET", rf"{_MODEL}/ready", "health", control.model_ready),
    ("GET", r"/v2", "metadata", control.forward("server_metadata")),
    ("GET", r"/v2/models/stats", "statistics", control.statistics),
    ("GET", rf"{_MODEL}/stats", "statistics", control.forward("statistics")),
    ("GET", rf"{_MODEL}/config", "model-config", control.forward("model_config")),
    ("GET", _MODEL, "metadata", control.forward("model_metadata")),
    ("POST", rf"{_REPOSITORY}/index", "model-repository", control.index),
    ("POST", rf"{_REPOSITORY_MODEL}/load", "model-repository", control.load),
    ("POST", rf"{_REPOSITORY_MODEL}/unload", "model-repository", control.unload),
    ("GET POST", r"/v2/logging", "logging", control.log_settings),
    ("GET POST", r"/v2(?:/models/(?P<name>[^/]+))?/trace/setting", "trace", control.trace_settings),
    ("GET", rf"{_REGIONS}/status", "shared-memory", control.region_status),
    ("POST", rf"{_REGIONS}/unregister", "shared-memory", control.unregister_region),
    ("POST", rf"/v2/systemsharedmemory{_REGION}/register", "shared-memory", control.register),
    ("POST", rf"{_CUDA_REGIONS}/register", "shared-memory", control.register_cuda),
]


def find_api_route(frontend: Frontend, head: Head, *, infers: bool = True) -> Handler:
    """`infers` is False for a client that connects to a server which is already stopping."""
    api = ""
    if head.target.startswith(_OPENAI_PATHS):
        head.error_body = openai_error
    try:
        if b"origin" in head.headers and (preflight := check_origin(frontend, head)):
            return preflight
        api, answer, head.arguments = _match(head.method, head.target.partition(b"?")[0])
        if restricted := frontend.settings.http_restricted_api:
            for each in api.split():
                check_key(restricted.get(each), head.headers)
        if api == "page":
            handler = answer
        elif api != "inference":
            handler = decoding(_endpoint_handler(answer), head)
        elif infers:
            has_tensors = answer in (infer, infer_stream)
            handler = decoding(converting(answer, head) if has_tensors else answer, head)
        else:
            raise shutting_down()
    except ServingError as error:
        # The head is remembered, and the traceback would keep its connection and body with it.
        handler = _refusing(error.with_traceback(None))
    if frontend.keys is None or api in ("health", "page"):
        return handler
    return needing_key(frontend.keys, handler, head)


def find_metrics_route(frontend: Frontend, head: Head) -> Handler:
    if head.target.partition(b"?")[0].rstrip(b"/") != b"/metrics":
        return _refusing(HttpError("Not Found: this port serves only /metrics", 404))
    if head.method not in (b"GET", b"HEAD"):
        return _refusing(_wrong_method("GET"))
    return _scrape


def _endpoint_handler(endpoint: control.Endpoint) -> Handler:
    async def answer(connection: HttpConnection, head: Head, document: control.Document) -> None:
        try:
            value = await endpoint(connection.frontend, document, **head.arguments)
            parts = [] if value is None else [orjson.dumps(value)]
            connection.reply(200, JSON if parts else b"", *parts)
        except Exception as error:
            connection.reply_error(as_serving_error(error))

    def read_and_answer(connection: HttpConnection, head: Head, body: Body) -> Steps[None]:
        spawn(answer(connection, head, (yield from read_object(connection, body))))

    def start(connection: HttpConnection, head: Head, body: Body) -> None:
        if body and head.method == b"POST":
            in_steps(connection, read_and_answer(connection, head, body))
        else:
            spawn(answer(connection, head, {}))

    return start


def _scrape(connection: HttpConnection, head: Head, body: Body) -> None:
    def scrape() -> Steps[None]:
        page = yield from awaited(connection.frontend.gateway.control("metrics"))
        yield from reply_encoded(connection, head, _PROMETHEUS, page)

    in_steps(connection, scrape())


@lru_cache(256)
def _match(method: bytes, target: bytes) -> tuple[str, Callable[..., Any], dict[str, str]]:
    """The route's API, what answers it, and the arguments in the path."""
    path = re.sub(r"^https?://[^/]*", "", target.decode(errors="replace")).rstrip("/")
    for methods, pattern, api, answer in _ROUTES:
        if found := re.fullmatch(pattern, path):
            if method.decode().replace("HEAD", "GET") not in methods.split():
                raise _wrong_method(methods)
            return api, answer, {key: unquote(text) for key, text in found.groupdict("").items()}
    raise HttpError("Not Found", 404)


def _wrong_method(methods: str) -> HttpError:
    allowed = ", ".join(methods.replace("GET", "GET HEAD").split())
    message = f"Method Not Allowed: use {methods.replace(' ', ' or ')}"
    return HttpError(message, 405, f"Allow: {allowed}\r\n".encode())


def _refusing(error: ServingError) -> Handler:
    """A handler that answers with the error. It runs after the body, so the connection lasts."""
    return lambda connection, head, body: connection.reply_error(error)
