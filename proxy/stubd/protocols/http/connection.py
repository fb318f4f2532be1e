"""One HTTP/1.1 connection: it hands each request to its handler, and writes the answer."""

from __future__ import annotations

import select

from stubd.base.errors import ServingError
from stubd.base.faults import as_serving_error
from stubd.inference.request import Request
from stubd.protocols.access_log import AccessEntry
from stubd.protocols.frontend import STALLED_REQUEST_SECONDS, Frontend
from stubd.protocols.http.answers import JSON, answer_head, error_json
from stubd.protocols.http.head import (
    Body,
    Handler,
    Head,
    HttpError,
)
from stubd.protocols.http.reading import RequestReader, Router
from stubd.protocols.status import HTTP_STATUS

_JOINED_BYTES = 32 << 10  # above this, copying parts together costs more than writing them apart
_FIRST_CHECK_SECONDS, _LONGEST_CHECK_SECONDS = 0.001, 0.1  # between two checks for a reset


class HttpConnection(RequestReader):
    # CPython reads attributes more slowly once an object's dict has about 30 of them.
    __slots__ = ("_has_chunks", "_has_probed", "_is_half_closed", "_is_leaving", "_is_writable")

    def __init__(self, frontend: Frontend, router: Router) -> None:
        # For the life of the connection.
        super().__init__(frontend, router)
        self._is_writable = True
        self._is_leaving = False  # the next answer is to say "Connection: close"
        self._is_half_closed = False  # the client sends no more

        # For one request.
        self._unsent = 0  # the part of `_charged` that is for the answer
        self._is_answered = self._is_streaming = False
        self._has_chunks = False  # of a stream; in HTTP/1.0 it ends with the connection instead
        self._has_probed = False  # see `_probe_client`
        self._stream: list[bytes] = []
        self.request: Request | None = None  # cancelled if the client goes
        self.log_entry: AccessEntry | None = None  # of the latest inference request

    def connection_lost(self, exc: Exception | None) -> None:
        super().connection_lost(exc)
        self._drop_input()
        self._budget.used -= self._charged
        self._charged = 0
        if self.request is not None:
            self.request.cancel()

    def pause_writing(self) -> None:
        self._is_writable = False

    def resume_writing(self) -> None:
        self._is_writable = True
        self._count_unsent()
        if self._is_answered:
            self._finish()

    def is_busy(self) -> bool:
        return self._is_busy or self._unread is not None or self._is_midway()

    def refuse(self, reason: str) -> None:
        self._refuse(HttpError(reason, 503))

    def wind_down(self, patience: float) -> None:
        """Asks the client to leave in the next answer. Closing without one may cross a request."""
        self._is_leaving = True
        is_idle = self.is_idle()

        def check_again() -> None:
            if is_idle:
                self.close_if_idle()
            if not self._is_over:
                self.wind_down(patience)

        self.frontend.loop.call_later(patience, check_again)

    def end_requests(self, error: ServingError) -> None:
        if self._is_midway():
            self._refuse(error)

    def _check_stalled_requests(self) -> None:
        if self._quiet_seconds > STALLED_REQUEST_SECONDS and self._is_midway():
            self._refuse(HttpError(f"nothing more came for {STALLED_REQUEST_SECONDS} s", 408))

    # A client that has closed its sending side.

    def eof_received(self) -> bool:
        """Keeps the connection open if the client is owed an answer."""
        is_owed = self._is_busy or self._unread is not None
        if self._is_over or not is_owed or (self._is_streaming and not self._has_chunks):
            return False  # a stream without chunks has no byte to spare for a probe
        if not self._is_half_closed:
            self._is_half_closed = self._is_leaving = True
            self._is_closing |= self._unread is None
            self._probe_client(_FIRST_CHECK_SECONDS)
        return True

    def _probe_client(self, delay: float) -> None:
        """Tells a client that still reads from one that has gone, and aborts in the second case.

        Both look the same until we write: then a socket that was closed answers with a reset. So
        the first byte of what is to come goes out early. That is the "H" of "HTTP/1.1", or within
        a stream a leading zero of the next chunk's size.
        """
        if self._is_over:
            return
        if not self._is_busy and self._unread is None:
            self._close()
            return
        if self._is_busy and not self._is_answered and not self._has_probed:
            self._has_probed = True
            if not self._is_streaming or self._has_chunks:
                self.transport.write(b"0" if self._is_streaming else b"H")
        # The event loop has stopped watching the socket. `poll` reports a reset whatever the mask.
        poller = select.poll()
        poller.register(self.descriptor, 0)
        if poller.poll(0):
            self.abort()
        else:
            next_delay = min(2 * delay, _LONGEST_CHECK_SECONDS)
            self.frontend.loop.call_later(delay, self._probe_client, next_delay)

    # Handling.

    def attempt(self, handler: Handler, head: Head, body: Body, uncounted: int = 0) -> None:
        """Runs a handler, and answers for it if it raises.

        `uncounted` bytes count unchecked, so that a probe gets through. `check_open` checks.
        """
        self._is_busy = True
        self._budget.used += uncounted
        self._charged += uncounted
        try:
            if not self.is_lost:
                handler(self, head, body)
        except Exception as error:
            if (request := self.request) is not None and not request.ended:
                request.cancel(as_serving_error(error))  # a model has it, and must let it go
            else:
                self.reply_error(as_serving_error(error))

    # Writing.

    def reply(self, status: int, fields: bytes = b"", *parts: Body) -> None:
        """Writes a whole answer. `fields` are header lines; the parts are kept until sent."""
        if self._is_over or self._is_answered or not self._is_busy:
            return
        size = 0
        for part in parts:
            size += len(part)
        try:
            if self._head and self._head.is_usual and not (self._is_leaving or self._is_closing):
                start = answer_head(status, fields, size, self.frontend.date_field, b"")
            else:
                start = self._answer_head(status, fields, size)
                if self._head and self._head.wants_only_head:
                    parts = ()
            if size <= _JOINED_BYTES:
                self.transport.write(b"".join((start, *parts)))
            else:
                self.transport.writelines([start, *parts])
            self._written += size
            self._finish()
        except Exception as error:
            self.abort_for_fault(error)

    def reply_error(self, error: ServingError) -> None:
        if self._is_streaming:
            self.abort()  # the status has gone out. A body without its last chunk is an error.
        else:
            self._send_error(error, self._head, JSON)

    def _send_error(self, error: ServingError, head: Head | None, fields: bytes) -> None:
        if access_log := self.frontend.access_log:
            access_log.on_http_error(self, head, error)
        body = head.error_body(error) if head else error_json(error)
        if isinstance(error, HttpError):
            self.reply(error.status, fields + error.fields, body)
        else:
            self.reply(HTTP_STATUS[error.code], fields, body)

    def begin_stream(self, status: int, fields: bytes) -> None:
        assert self._head is not None
        self._is_streaming, self._has_chunks = True, self._head.is_modern
        self._is_closing |= not self._has_chunks
        fields += b"Transfer-Encoding: chunked\r\n" if self._has_chunks else b""
        fields += b"X-Accel-Buffering: no\r\n"  # or nginx holds the stream back until it ends
        if not self._is_over:
            self.transport.write(self._answer_head(status, fields, None))

    def stream(self, data: bytes) -> None:
        """Adds to a streamed answer. All that is added in one turn of the loop is one chunk."""
        if not self._stream:
            self.frontend.loop.call_soon(self._write_chunk)
        self._stream.append(data)

    def end_stream(self) -> None:
        self._write_chunk()
        self._is_streaming = self._has_probed = False
        if not self._is_over:
            if self._has_chunks:
                self.transport.write(b"0\r\n\r\n")
            self._finish()

    def backlog(self) -> int:
        return self.transport.get_write_buffer_size() + sum(map(len, self._stream))

    def _write_chunk(self) -> None:
        parts, self._stream = self._stream, []
        size = sum(map(len, parts))
        if size and not self._is_over:
            try:
                if self._has_chunks:
                    parts = [b"%x\r\n" % size, *parts, b"\r\n"]
                self._written += sum(map(len, parts))
                self.transport.writelines(parts if size > _JOINED_BYTES else [b"".join(parts)])
                self._count_unsent()
            except Exception as error:
                self.abort_for_fault(error)

    def _count_unsent(self) -> None:
        """Counts the answer against the bytes in flight, while its client is behind."""
        if not self.is_lost:
            unsent = 0 if self._is_writable else self.transport.get_write_buffer_size()
            growth, self._unsent = unsent - self._unsent, unsent
            self._budget.used += growth
            self._charged += growth

    def _answer_head(self, status: int, fields: bytes, size: int | None) -> bytes:
        head = self._head
        is_last = self._is_closing or (self._is_leaving and self._unread is None)
        if is_last or head is None or not head.keeps_alive:
            self._is_closing, connection = True, b"Connection: close\r\n"
        else:
            connection = b"" if head.is_modern else b"Connection: keep-alive\r\n"
        fields += head.answer_fields if head else b""
        start = answer_head(status, fields, size, self.frontend.date_field, connection)
        if self._has_probed:
            start, self._has_probed = start[1:], False
        return start

    def _finish(self) -> None:
        """Goes on to the next request, once the client has taken most of this answer."""
        self.request = None
        self._is_answered = not self._is_writable
        if self._is_answered:
            self._count_unsent()
            return
        self._is_busy = False
        self._budget.used -= self._charged
        self._charged = 0
        if self._is_closing:
            self._close()
        elif self._unread is not None:
            self._read_on_soon()
        else:
            try:
                self._idle.move_to_end(self)
            except KeyError:
                self._idle[self] = None

    def _close(self) -> None:
        has_asked = self._head is not None and not self._head.keeps_alive and self._unread is None
        self._drop_input()
        if self._is_half_closed or (has_asked and self._written <= _JOINED_BYTES):
            self._is_over = True
            self.transport.close()  # the client sends no more, so no reset can discard the answer
        elif not self._is_over:
            self._close_when_sent()

    def _refuse(self, error: ServingError) -> None:
        """Answers a request that cannot be read to its end, and ends the connection."""
        self._drop_input()
        self._is_closing = True
        if not self._is_busy:  # otherwise the answer under way is the last
            head, self._head, self._is_busy = self._head, None, True
            self._send_error(error, head, JSON + head.answer_fields if head else JSON)
