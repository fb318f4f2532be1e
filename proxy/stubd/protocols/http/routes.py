"""Which handler a path leads to."""

from __future__ import annotations

import re
from collections.abc import Awaitable, Callable
from functools import lru_cache
from typing import Any, NamedTuple
from urllib.parse import unquote

import orjson

from stubd.base.errors import ServingError, shutting_down
from stubd.base.faults import as_serving_error
from stubd.base.tasks import spawn
from stubd.protocols.frontend import Frontend, check_key
from stubd.protocols.http import control
from stubd.protocols.http.answers import JSON
from stubd.protocols.http.connection import HttpConnection
from stubd.protocols.http.encoding import decoding, reply_encoded
from stubd.protocols.http.generate import generate, generate_stream
from stubd.protocols.http.head import Body, Handler, Head, HttpError
from stubd.protocols.http.infer import infer
from stubd.protocols.http.infer_stream import infer_stream
from stubd.protocols.http.large_json import converting, in_steps, read_object
from stubd.protocols.slicing import Steps, awaited


class _Route(NamedTuple):
    methods: str
    pattern: str
    api: str  # as --http-restricted-api names it
    handler: Handler
    has_tensors: bool = False  # in the form that `infer` takes


def _plain(endpoint: Callable[..., Awaitable[Any]]) -> Handler:
    async def answer(connection: HttpConnection, head: Head, body: Body) -> None:
        try:
            has_body = body and head.method == b"POST"
            document = await read_object(connection, body) if has_body else {}
            value = await endpoint(connection.frontend, document, **head.arguments)
            parts = [] if value is None else [orjson.dumps(value)]
        except Exception as error:
            connection.reply_error(as_serving_error(error))
        else:
            connection.reply(200, JSON if parts else b"", *parts)

    def start(connection: HttpConnection, head: Head, body: Body) -> None:
        spawn(answer(connection, head, body))

    return start


_PROMETHEUS = b"Content-Type: text/plain; version=0.0.4; charset=utf-8\r\n"
_MODEL = r"/v2/models/(?P<name>[^/]+)(?:/versions/(?P<version>[0-9]{1,18}))?"
_REPOSITORY = r"/v2/repository(?:/[^/]+)??"
_REGION = r"sharedmemory(?:/region/(?P<name>[^/]+))?"
_ROUTES = [
    _Route("POST", rf"{_MODEL}/infer", "inference", infer, has_tensors=True),
    _Route("POST", rf"{_MODEL}/infer_stream", "inference", infer_stream, has_tensors=True),
    _Route("POST", rf"{_MODEL}/generate", "inference", generate),
    _Route("POST", rf"{_MODEL}/generate_stream", "inference", generate_stream),
    _Route("GET", r"/v2/health/live", "health", _plain(control.live)),
    _Route("GET", r"/v2/health/ready", "health", _plain(control.ready)),
    _Route("GET", rf"{_MODEL}/ready", "health", _plain(control.model_ready)),
    _Route("GET", r"/v2", "metadata", _plain(control.server_metadata)),
    _Route("GET", r"/v2/models/stats", "statistics", _plain(control.statistics)),
    _Route("GET", rf"{_MODEL}/stats", "statistics", _plain(control.statistics)),
    _Route("GET", rf"{_MODEL}/config", "model-config", _plain(control.model_config)),
    _Route("GET", _MODEL, "metadata", _plain(control.model_metadata)),
    _Route("POST", rf"{_REPOSITORY}/index", "model-repository", _plain(control.index)),
    _Route(
        "POST", rf"{_REPOSITORY}/models/(?P<name>.+)/load", "model-repository", _plain(control.load)
    ),
    _Route(
        "POST",
        rf"{_REPOSITORY}/models/(?P<name>.+)/unload",
        "model-repository",
        _plain(control.unload),
    ),
    _Route("GET POST", r"/v2/logging", "logging", _plain(control.log_settings)),
    _Route(
        "GET POST",
        r"/v2(?:/models/(?P<name>[^/]+))?/trace/setting",
        "trace",
        _plain(control.trace_settings),
    ),
    _Route("GET", rf"/v2/system{_REGION}/status", "shared-memory", _plain(control.region_status)),
    _Route(
        "POST",
        r"/v2/systemsharedmemory/region/(?P<name>[^/]+)/register",
        "shared-memory",
        _plain(control.register_region),
    ),
    _Route(
        "POST",
        rf"/v2/system{_REGION}/unregister",
        "shared-memory",
        _plain(control.unregister_region),
    ),
    _Route(
        "GET",
        rf"/v2/cuda{_REGION}/(?P<action>status)",
        "shared-memory",
        _plain(control.cuda_regions),
    ),
    _Route(
        "POST",
        rf"/v2/cuda{_REGION}/(?P<action>register|unregister)",
        "shared-memory",
        _plain(control.cuda_regions),
    ),
]


def find_api_route(frontend: Frontend, head: Head, *, infers: bool = True) -> Handler:
    try:
        route, head.arguments = _match(head.method, head.target.partition(b"?")[0])
        check_key(frontend.settings.http_restricted_api.get(route.api), head.headers)
        if route.api == "inference" and not infers:
            raise shutting_down()
        handler = converting(route.handler, head) if route.has_tensors else route.handler
        return decoding(handler, head)
    except ServingError as error:
        # The head is remembered, and the traceback would keep its connection and body with it.
        return _refusing(error.with_traceback(None))


def find_route_while_stopping(frontend: Frontend, head: Head) -> Handler:
    """For a client that connects to a server which is already stopping."""
    return find_api_route(frontend, head, infers=False)


def find_metrics_route(frontend: Frontend, head: Head) -> Handler:
    if head.target.partition(b"?")[0].rstrip(b"/") != b"/metrics":
        return _refusing(HttpError("Not Found: this port serves only /metrics", 404))
    if head.method not in (b"GET", b"HEAD"):
        return _refusing(_wrong_method("GET"))
    return _scrape


def _scrape(connection: HttpConnection, head: Head, body: Body) -> None:
    def scrape() -> Steps[None]:
        page = yield from awaited(connection.frontend.gateway.control("metrics"))
        reply_encoded(connection, head, _PROMETHEUS, page)

    in_steps(connection, scrape())


@lru_cache(256)
def _match(method: bytes, target: bytes) -> tuple[_Route, dict[str, str]]:
    path = re.sub(r"^https?://[^/]*", "", target.decode(errors="replace")).rstrip("/")
    for route in _ROUTES:
        if found := re.fullmatch(route.pattern, path):
            if method.decode().replace("HEAD", "GET") not in route.methods.split():
                raise _wrong_method(route.methods)
            return route, {key: unquote(text) for key, text in found.groupdict("").items()}
    raise HttpError("Not Found", 404)


def _wrong_method(methods: str) -> HttpError:
    allowed = ", ".join(methods.replace("GET", "GET HEAD").split())
    message = f"Method Not Allowed: use {methods.replace(' ', ' or ')}"
    return HttpError(message, 405, f"Allow: {allowed}\r\n".encode())


def _refusing(error: ServingError) -> Handler:
    """The body is read first, so that the connection can be kept."""
    return lambda connection, head, body: connection.reply_error(error)
