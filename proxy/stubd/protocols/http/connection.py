"""One HTTP/1.1 connection: it reads a request whole, hands it on, and writes the answer."""

from __future__ import annotations

import asyncio
from collections.abc import Callable
from typing import cast

from stubd.errors import ServingError, StillLoading
from stubd.faults import as_serving_error
from stubd.inference.request import Request
from stubd.memo import Memo
from stubd.protocols.frontend import STALLED_REQUEST_SECONDS, Frontend, forwarded
from stubd.protocols.http.answers import JSON, answer_head, error_json
from stubd.protocols.http.head import (
    BLANK_LINE,
    MAX_HEAD_BYTES,
    Body,
    ChunkParser,
    Handler,
    Head,
    HttpError,
)
from stubd.protocols.stalls import WriteWatch
from stubd.protocols.status import HTTP_STATUS
from stubd_shm.codes import Code
from stubd_shm.messages import INLINE_BYTES

_JOINED_BYTES = 32 << 10  # above this, copying parts together costs more than writing them apart
_READ_AHEAD_BYTES = 256 << 10
_LINGER_SECONDS = 5
_LONGEST_KNOWN_HEAD, _MOST_KNOWN_FIELDS = 2 << 10, 32


class Router:
    """What the connections of one port share."""

    def __init__(self, find_handler: Callable[[Frontend, Head], Handler]) -> None:
        self.find_handler = find_handler
        self.known_heads = Memo[bytes, Head]()  # by their bytes, less the blank line


class HttpConnection(asyncio.BufferedProtocol):
    transport: asyncio.Transport

    def __init__(self, frontend: Frontend, router: Router) -> None:
        # For the life of the connection.
        self.frontend = frontend
        self._router = router
        self._write_watch = WriteWatch()
        self._unread = bytearray()  # what came while a request was under way
        self._quiet_seconds = self._streamed = 0
        self._is_writable = True
        self._is_closing = self._is_discarding = self._is_reading_paused = False
        self.is_lost = False

        # For one request.
        self._head: Head | None = None
        self._parser: Head | ChunkParser | None = None
        self._body: memoryview | None = None
        self._filled = self._charged = 0
        self._is_busy = self._is_answered = self._awaits_body = False
        self._stream: list[bytes] = []
        self.request: Request | None = None  # cancelled if the client goes

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = cast(asyncio.Transport, transport)
        if reason := self.frontend.admit(self, transport):
            self._refuse(HttpError(reason, 503))

    def connection_lost(self, exc: Exception | None) -> None:
        self.is_lost = True
        self.frontend.connections.discard(self)
        self._drop_partial_request()
        if self.request is not None:
            self.request.cancel()
        self._refund()

    def pause_writing(self) -> None:
        self._is_writable = False

    def resume_writing(self) -> None:
        self._is_writable = True
        if self._is_answered:
            self._finish()

    def look(self) -> None:
        self._quiet_seconds += 1
        patience = self.frontend.settings.stream_stall_seconds
        unsent = self.transport.get_write_buffer_size()
        if self._write_watch.seconds_stalled(self._streamed, unsent) > patience:
            self.abort()
        elif self._is_discarding:
            if self._quiet_seconds > _LINGER_SECONDS:
                self.abort()
        elif self._quiet_seconds > STALLED_REQUEST_SECONDS and (
            self._parser or self._body or self._awaits_body
        ):
            self._refuse(HttpError(f"nothing more came for {STALLED_REQUEST_SECONDS} s", 408))

    def wind_down(self) -> None:
        self._is_closing = True
        if not self._is_busy:
            self.transport.close()

    def abort(self) -> None:
        self.transport.abort()

    # Reading.

    def get_buffer(self, sizehint: int) -> memoryview:
        """A large body is read from the socket straight into the heap."""
        return self.frontend.read_buffer if self._body is None else self._body[self._filled :]

    def buffer_updated(self, nbytes: int) -> None:
        self._quiet_seconds = 0
        try:
            if self._body is not None:
                self._note_body(nbytes)
            elif not self._is_discarding:
                self._consume(self.frontend.read_buffer[:nbytes].tobytes())
        except ServingError as error:
            self._refuse(error)

    def _consume(self, data: bytes) -> None:
        position, end = 0, len(data)
        while position < end and not self._is_discarding:
            if self._is_busy or self._unread:
                return self._keep_for_later(data[position:])
            if self._awaits_body:
                self._awaits_body = False
                position = self._begin_body(data, position)
            elif type(self._parser) is ChunkParser:
                position = self._read_chunks(self._parser, data, position)
            else:
                blank = data.find(BLANK_LINE, position, position + _LONGEST_KNOWN_HEAD)
                text = data[position:blank] if blank > 0 and self._parser is None else b""
                if head := self._router.known_heads.get(text):
                    self._head = head
                    position = self._begin_body(data, blank + len(BLANK_LINE))
                else:
                    position = self._read_head(data, position, text)
        return None

    def _read_head(self, data: bytes, start: int, text: bytes) -> int:
        """`text` is the head, if it has come whole and is short enough to be remembered."""
        head = self._parser = cast(Head, self._parser or Head())
        position = head.feed(data, start)
        if head.size > MAX_HEAD_BYTES:
            raise HttpError(f"the request's headers exceed {MAX_HEAD_BYTES} bytes", 431)
        if not head.is_complete:
            return position
        self._drop_partial_request()
        head.interpret()
        self._head = head
        self._check_size(head.length)
        head.forwarded = forwarded(head.fields, self.frontend.settings.http_header_forward_pattern)
        head.handler = self._router.find_handler(self.frontend, head)
        if (
            text
            and head.size == len(text) + len(BLANK_LINE)
            and len(head.fields) <= _MOST_KNOWN_FIELDS
        ):
            self._router.known_heads.remember(text, head)
        return self._begin_body(data, position)

    def _begin_body(self, data: bytes, position: int) -> int:
        head = self._head
        assert head is not None
        length, end = head.length, position + head.length
        if length <= INLINE_BYTES and not head.is_chunked:
            if end <= len(data):
                self.attempt(head.handler, head, data[position:end])
                return end
            if position == len(data) and not head.expects_continue:
                self._awaits_body = True  # many clients send it apart, and it then comes whole
                return position
        self.frontend.budget.check_room(length)
        if head.expects_continue:
            self.transport.write(b"HTTP/1.1 100 Continue\r\n\r\n")
        if head.is_chunked:
            self._parser = ChunkParser()
            return position
        if length <= INLINE_BYTES:
            body = memoryview(bytearray(length))
        else:
            body = self.frontend.body_buffer(length, head.json_length or 0)
        arrived = memoryview(data)[position:end]
        body[: len(arrived)] = arrived
        self._body, self._filled = body, 0
        self._note_body(len(arrived))
        return position + len(arrived)

    def _note_body(self, size: int) -> None:
        self.charge(size)
        self._filled += size
        body, head = self._body, self._head
        if body is not None and head is not None and self._filled == len(body):
            self._body = None
            self.attempt(head.handler, head, body)

    def _read_chunks(self, parser: ChunkParser, data: bytes, start: int) -> int:
        position = parser.feed(data, start)
        self.charge(position - start)
        self._check_size(len(parser.body))
        if parser.size - parser.size_at_last_data > MAX_HEAD_BYTES:
            raise HttpError(f"a chunk's header or the trailers exceed {MAX_HEAD_BYTES} bytes", 431)
        if parser.is_complete and self._head is not None:
            self._drop_partial_request()
            self.attempt(self._head.handler, self._head, memoryview(parser.body))
        return position

    def _drop_partial_request(self) -> None:
        if self._parser is not None:
            self._parser.close()
        self._body = self._parser = None
        self._awaits_body = False

    def _check_size(self, size: int) -> None:
        if size > (most := self.frontend.settings.http_max_input_size):
            raise ServingError(
                f"request body size of {size} bytes exceeds the maximum allowed value of {most} "
                "bytes. Use --http-max-input-size to increase the limit.",
                Code.TOO_LARGE,
            )

    def _keep_for_later(self, data: bytes) -> None:
        # Reading goes on for a while, since that is how a client's hang-up is noticed.
        self._unread += data
        if len(self._unread) > _READ_AHEAD_BYTES and not self._is_reading_paused:
            self._is_reading_paused = True
            self.transport.pause_reading()

    def _read_on(self) -> None:
        if self.is_lost or self._is_busy:
            return
        data, self._unread = bytes(self._unread), bytearray()
        if self._is_reading_paused:
            self._is_reading_paused = False
            self.transport.resume_reading()
        try:
            self._consume(data)
        except ServingError as error:
            self._refuse(error)

    # Handling.

    def attempt(self, handler: Handler, head: Head, body: Body) -> None:
        """Runs a handler, and answers for it if it raises."""
        self._is_busy = True
        try:
            if not self.is_lost:
                handler(self, head, body)
        except StillLoading as loading:
            loading.then(lambda: self.attempt(handler, head, body))
        except Exception as error:
            self.reply_error(as_serving_error(error))

    def charge(self, size: int) -> None:
        self.frontend.budget.charge(size)
        self._charged += size

    def _refund(self) -> None:
        self.frontend.budget.used -= self._charged
        self._charged = 0

    # Writing.

    def reply(self, status: int, fields: bytes = b"", *parts: Body) -> None:
        """`fields` are header lines. The transport keeps each part's block until it is sent."""
        if self.is_lost:
            return
        size = 0
        for part in parts:
            size += len(part)
        start = answer_head(status, fields, size, self._connection_field())
        if self._head is not None and self._head.wants_only_head:
            self.transport.write(start)
        elif size <= _JOINED_BYTES:
            self.transport.write(b"".join((start, *parts)))
        else:
            self.transport.writelines([start, *parts])
        self._finish()

    def reply_error(self, error: ServingError) -> None:
        status = error.status if isinstance(error, HttpError) else HTTP_STATUS[error.code]
        self.reply(status, JSON, error_json(error))

    def begin_stream(self, status: int, fields: bytes) -> None:
        assert self._head is not None
        # HTTP/1.0 has no chunks: there the body ends when the connection does.
        self._is_closing |= not self._head.is_modern
        fields += b"Transfer-Encoding: chunked\r\n" if self._head.is_modern else b""
        if not self.is_lost:
            self.transport.write(answer_head(status, fields, None, self._connection_field()))

    def stream(self, data: bytes) -> None:
        """All that is streamed in one turn of the loop goes out as one chunk."""
        if not self._stream:
            self.frontend.services.loop.call_soon(self._write_chunk)
        self._stream.append(data)

    def end_stream(self) -> None:
        self._write_chunk()
        if not self.is_lost:
            if self._head is not None and self._head.is_modern:
                self.transport.write(b"0\r\n\r\n")
            self._finish()

    def backlog(self) -> int:
        return self.transport.get_write_buffer_size() + sum(map(len, self._stream))

    def _write_chunk(self) -> None:
        data = b"".join(self._stream)
        self._stream.clear()
        if data and not self.is_lost and self._head is not None:
            chunk = b"%x\r\n%b\r\n" % (len(data), data) if self._head.is_modern else data
            self._streamed += len(chunk)
            self.transport.write(chunk)

    def _connection_field(self) -> bytes:
        head = self._head
        if self._is_closing or head is None or not head.keeps_alive:
            self._is_closing = True
            return b"Connection: close\r\n"
        return b"" if head.is_modern else b"Connection: keep-alive\r\n"

    def _finish(self) -> None:
        """Goes on to the next request, once the client has taken most of this answer."""
        self.request = None
        self._is_answered = not self._is_writable
        if self._is_answered:
            return
        self._is_busy = False
        if self._charged:
            self._refund()
        if self._is_discarding:
            if self.transport.can_write_eof():
                self.transport.write_eof()
        elif self._is_closing:
            self._is_discarding = True
            self.transport.close()
        elif self._unread:
            self.frontend.services.loop.call_soon(self._read_on)

    def _refuse(self, error: ServingError) -> None:
        """Answers a request that cannot be read to its end, and lets the rest of it run out.

        Closing at once would reset the connection, and the client would never see the reason.
        """
        self._drop_partial_request()
        self._head = None
        self._is_discarding = True
        self._quiet_seconds = 0
        self.reply_error(error)
