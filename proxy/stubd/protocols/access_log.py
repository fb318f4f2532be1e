"""`--access-log`: one line for each inference request, written where its connection is."""

from __future__ import annotations

import json
import os
import select
import time
from datetime import datetime, timezone
from typing import TYPE_CHECKING, Any

import orjson

from stubd.base.errors import ServingError, trying_to
from stubd.base.log import LogWriter, log, open_log
from stubd.base.log_backlog import Backlog
from stubd.base.settings import Settings
from stubd.base.tasks import once_a_turn
from stubd.inference.request import Response
from stubd.metrics.request_times import COMPUTE_NS, QUEUE_NS

if TYPE_CHECKING:
    import asyncio

    from stubd.protocols.client_request import ClientRequest
    from stubd.protocols.connection import ClientConnection
    from stubd.protocols.http.connection import HttpConnection
    from stubd.protocols.http.head import Head

# A character takes up to 12 bytes once it is escaped, and a whole line must fit in PIPE_BUF.
_LONGEST_ID, _LONGEST_NAME, _LONGEST_VERSION = 128, 128, 20


class AccessLog:
    """Several processes may each have one of these for the same file or pipe.

    Their lines do not mix, since each write has only whole lines and at most PIPE_BUF bytes.
    """

    def __init__(self, settings: Settings, loop: asyncio.AbstractEventLoop) -> None:
        self._settings = settings
        path = settings.access_log_file or settings.log_file
        with trying_to(f"open {path} for the access log"):
            # A backlog of its own, so that a flood of requests costs the server's log no entry.
            self._writer = LogWriter(open_log(path), Backlog(_report_loss))
        self._lines: list[str] = []
        self._flush_soon = once_a_turn(loop, self._flush)

    def begin(
        self, protocol: str, connection: ClientConnection, request: ClientRequest | None = None
    ) -> AccessEntry:
        """Starts a request's line. Without a `request`, the caller must `end` the entry."""
        return AccessEntry(self, protocol, connection, request)

    def on_http_error(
        self, connection: HttpConnection, head: Head | None, error: ServingError
    ) -> None:
        """Logs a refusal, or an answer that could not be encoded. Neither is a response."""
        entry, request = connection.log_entry, connection.request
        if entry is not None and entry.is_open:
            entry.end(error)
        elif head is None or head.method == b"POST":  # so no probe is logged
            name = getattr(head, "arguments", {}).get("name", "")  # it may have had no route
            self.begin("http", connection).end(error, name, request.id if request else "")

    def write(self, began: float, fields: dict[str, Any]) -> None:
        """Texts are written as ASCII JSON strings in both formats, so none can end its line."""
        stamp = orjson.dumps(datetime.fromtimestamp(began, timezone.utc)).decode()
        if self._settings.log_format == "json":
            members = json.dumps(fields, separators=(",", ":"))[1:]
            line = f'{{"time":{stamp},"level":"info","message":"access",{members}\n'
        else:
            pairs = [
                f"{key}={json.dumps(value) if type(value) is str else value}"
                for key, value in fields.items()
                if value is not None
            ]
            line = f"{stamp[1:-1]} {os.getpid()} access {' '.join(pairs)}\n"
        self._lines.append(line)
        self._flush_soon()

    def _flush(self) -> None:
        lines, self._lines = self._lines, []
        start = size = 0
        for index, line in enumerate(lines):
            if size + len(line) > select.PIPE_BUF:
                self._writer.write("".join(lines[start:index]), entries=index - start)
                start, size = index, 0
            size += len(line)
        self._writer.write("".join(lines[start:]), entries=len(lines) - start)


class AccessEntry:
    """Sees a request's responses on their way to the client, and writes its line at the last."""

    def __init__(
        self,
        access_log: AccessLog,
        protocol: str,
        connection: ClientConnection,
        request: ClientRequest | None,
    ) -> None:
        self.is_open = True
        self._access_log = access_log
        self._protocol = protocol
        peer = connection.transport.get_extra_info("peername")
        self._client = peer[0] if isinstance(peer, tuple) else None  # a Unix socket has no name
        self._began, self._began_ns = time.time(), time.monotonic_ns()
        self._request = request
        self._error: ServingError | None = None  # the first
        self._responses = 0
        self._first_ns: int | None = None
        self._queue_ns = self._compute_ns = None
        if request is not None:
            self._onward, request.sink = request.sink, self._on_response

    def end(self, error: ServingError | None, name: str = "", request_id: str = "") -> None:
        """`name` and `request_id` stand in for those of an entry that has no request."""
        if not self.is_open:
            return
        request, self._request, self.is_open, version = self._request, None, False, ""
        if request is not None:
            name, request_id = request.model_name, request.id
            version = request.model.version_text if request.model else request.model_version
        error, self._error = self._error or error, None
        fields = {
            "protocol": self._protocol,
            "client": self._client,
            "model": name[:_LONGEST_NAME],
            "version": version[:_LONGEST_VERSION],
            "id": request_id[:_LONGEST_ID],
            "status": error.code.name if error else "OK",  # its text might quote a tensor
            "responses": self._responses,
            "queue_ms": _ms(self._queue_ns),
            "compute_ms": _ms(self._compute_ns),
            "first_response_ms": _ms(self._first_ns),
            "total_ms": _ms(time.monotonic_ns() - self._began_ns),
        }
        self._access_log.write(self._began, fields)

    def _on_response(self, request: ClientRequest, response: Response) -> None:
        self._error = self._error or response.error
        if response.outputs is not None:
            self._responses += 1
            self._first_ns = self._first_ns or time.monotonic_ns() - self._began_ns
        if response.final and response.parameters and QUEUE_NS in response.parameters:
            rest: dict[str, Any] = dict(response.parameters)
            self._queue_ns, self._compute_ns = rest.pop(QUEUE_NS), rest.pop(COMPUTE_NS, None)
            response = Response(response.outputs, response.error, rest or None)
        try:
            self._onward(request, response)  # first, as the answer may fail to be encoded
        finally:
            if response.final:
                self.end(None)


def _ms(nanoseconds: object) -> float | None:
    return nanoseconds // 1000 / 1000 if isinstance(nanoseconds, int) else None


def _report_loss(lines: int) -> None:
    log.warning(f"{lines} lines of the access log were dropped, because it was not being read")
