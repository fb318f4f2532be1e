"""One HTTP/1.1 connection: it reads a request whole, hands it on, and writes the answer."""

from __future__ import annotations

from collections.abc import Callable
from typing import cast

from stubd.base.errors import ServingError
from stubd.base.faults import as_serving_error
from stubd.base.memo import Memo
from stubd.inference.budget import REQUEST_OVERHEAD_BYTES
from stubd.inference.request import Request
from stubd.protocols.connection import ClientConnection
from stubd.protocols.frontend import (
    STALLED_REQUEST_SECONDS,
    Frontend,
    forwarded,
)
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
from stubd.protocols.http.read_ahead import ReadAhead
from stubd.protocols.status import HTTP_STATUS
from stubd_shm.codes import Code
from stubd_shm.messages import INLINE_BYTES

_JOINED_BYTES = 32 << 10  # above this, copying parts together costs more than writing them apart
_LONGEST_KNOWN_HEAD, _MOST_KNOWN_FIELDS = 2 << 10, 32


class Router:
    """What the connections of one port share."""

    def __init__(self, find_handler: Callable[[Frontend, Head], Handler]) -> None:
        self.find_handler = find_handler
        self.known_heads = Memo[bytes, Head]()  # by their bytes, less the blank line


class HttpConnection(ClientConnection):
    def __init__(self, frontend: Frontend, router: Router) -> None:
        # For the life of the connection.
        super().__init__(frontend)
        self._budget = frontend.budget
        self._router = router
        self._unread: ReadAhead | None = None  # what came while a request was under way
        self._is_writable, self._will_read_on = True, False
        self._is_leaving = False  # the next answer is to say "Connection: close"
        self._is_closing = False  # an answer has said so

        # For one request.
        self._head: Head | None = None
        self._parser: Head | ChunkParser | None = None
        self._body: memoryview | None = None
        self._filled = self._charged = 0
        self._unsent = 0  # the part of `_charged` that is for the answer
        self._is_busy = self._is_answered = self._awaits_body = self._is_streaming = False
        self._stream: list[bytes] = []
        self.request: Request | None = None  # cancelled if the client goes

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
        """HTTP/1.1 can say so only in an answer. Closing without one may cross a request."""
        self._is_leaving = True
        is_idle = self.is_idle()

        def look_again() -> None:
            if is_idle:
                self.close_if_idle()
            if not self._is_over:
                self.wind_down(patience)

        self.frontend.loop.call_later(patience, look_again)

    def end_requests(self, error: ServingError) -> None:
        if self._is_midway():
            self._refuse(error)

    def _check_stalled_requests(self) -> None:
        if self._quiet_seconds > STALLED_REQUEST_SECONDS and self._is_midway():
            self._refuse(HttpError(f"nothing more came for {STALLED_REQUEST_SECONDS} s", 408))

    def _is_midway(self) -> bool:
        return self._parser is not None or self._body is not None or self._awaits_body

    # Reading.

    def get_buffer(self, sizehint: int) -> memoryview:
        """A large body is read from the socket straight into the heap."""
        return (
            self.frontend.read_buffer
            if self._body is None or self._unread is not None
            else self._body[self._filled :]
        )

    def buffer_updated(self, nbytes: int) -> None:
        self._quiet_seconds = 0
        try:
            if self._body is not None and self._unread is None:
                self._note_body(nbytes)
            elif not self._is_over and not self._is_closing:
                data = self.frontend.read_buffer[:nbytes].tobytes()
                if self._unread is not None:
                    self._unread.append(data)
                elif (position := self._consume(data, 0)) < nbytes and not self._is_over:
                    self._unread = ReadAhead(self._budget, self.transport)
                    self._unread.append(data[position:])
                    self._read_on_soon()
        except Exception as error:
            self._refuse(as_serving_error(error))

    def _consume(self, data: bytes, start: int) -> int:
        """Reads until a request is under way or the turn is used up. Gives the position."""
        position, end = start, len(data)
        while position < end and not self._is_busy and not self._is_over:
            if position > start and not self.frontend.slicer.has_time():
                break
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
        return position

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
        head.overhead = head.size + REQUEST_OVERHEAD_BYTES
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
                self.attempt(head.handler, head, data[position:end], length + head.overhead)
                return end
            if position == len(data) and not head.expects_continue:
                self._awaits_body = True  # many clients send it apart, and it then comes whole
                return position
        if length > INLINE_BYTES:
            self._budget.check_room(length)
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
        body, head = self._body, self._head
        assert body is not None and head is not None
        if len(body) > INLINE_BYTES:
            self._budget.check_room(size)
        self._budget.used += size
        self._charged += size
        self._filled += size
        if self._filled == len(body):
            self._body = None
            self.attempt(head.handler, head, body, head.overhead)

    def _read_chunks(self, parser: ChunkParser, data: bytes, start: int) -> int:
        position = parser.feed(data, start)
        self.charge(position - start)
        self._check_size(len(parser.body))
        if parser.size - parser.size_at_last_data > MAX_HEAD_BYTES:
            raise HttpError(f"a chunk's header or the trailers exceed {MAX_HEAD_BYTES} bytes", 431)
        if parser.is_complete and (head := self._head) is not None:
            self._drop_partial_request()
            self.attempt(head.handler, head, memoryview(parser.body), head.overhead)
        return position

    def _drop_partial_request(self) -> None:
        if self._parser is not None:
            self._parser.close()
        self._body = self._parser = None
        self._awaits_body = False

    def _drop_input(self) -> None:
        self._drop_partial_request()
        if self._unread is not None:
            self._unread.clear()
            self._unread = None

    def _check_size(self, size: int) -> None:
        if size > (most := self.frontend.settings.http_max_input_size):
            raise ServingError(
                f"request body size of {size} bytes exceeds the maximum allowed value of {most} "
                "bytes. Use --http-max-input-size to increase the limit.",
                Code.TOO_LARGE,
            )

    def _read_on_soon(self) -> None:
        if self._unread is not None and not self._is_busy and not self._will_read_on:
            self._will_read_on = True
            self.frontend.slicer.defer(self._read_on)

    def _read_on(self) -> None:
        self._will_read_on = False
        if self._unread is None or self._is_busy:
            return
        try:
            if self._unread.hand_over(self._consume_kept):
                self._unread = None
            self._read_on_soon()
        except Exception as error:
            self._refuse(as_serving_error(error))

    def _consume_kept(self, data: bytes, start: int) -> int:
        if self._body is None:
            return self._consume(data, start)
        piece = memoryview(data)[start : start + len(self._body) - self._filled]
        self._body[self._filled : self._filled + len(piece)] = piece
        self._note_body(len(piece))
        return start + len(piece)

    # Handling.

    def attempt(self, handler: Handler, head: Head, body: Body, uncounted: int = 0) -> None:
        """Runs a handler, and answers for it if it raises.

        `uncounted` bytes count unchecked, so that a probe gets through. `model_to_run` checks.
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

    def charge(self, size: int) -> None:
        if not self.is_lost:  # or nobody would give it back
            self._budget.charge(size)
            self._charged += size

    # Writing.

    def reply(self, status: int, fields: bytes = b"", *parts: Body) -> None:
        """`fields` are header lines. The transport keeps each part's block until it is sent."""
        if self._is_over or self._is_answered or not self._is_busy:
            return
        size = 0
        for part in parts:
            size += len(part)
        try:
            start = self._answer_head(status, fields, size)
            if self._head is not None and self._head.wants_only_head:
                self.transport.write(start)
            elif size <= _JOINED_BYTES:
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
        elif isinstance(error, HttpError):
            self.reply(error.status, JSON + error.fields, error_json(error))
        else:
            self.reply(HTTP_STATUS[error.code], JSON, error_json(error))

    def begin_stream(self, status: int, fields: bytes) -> None:
        assert self._head is not None
        self._is_streaming = True
        # HTTP/1.0 has no chunks: there the body ends when the connection does.
        self._is_closing |= not self._head.is_modern
        fields += b"Transfer-Encoding: chunked\r\n" if self._head.is_modern else b""
        fields += b"X-Accel-Buffering: no\r\n"  # or nginx holds the stream back until it ends
        if not self._is_over:
            self.transport.write(self._answer_head(status, fields, None))

    def stream(self, data: bytes) -> None:
        """All that is streamed in one turn of the loop goes out as one chunk."""
        if not self._stream:
            self.frontend.loop.call_soon(self._write_chunk)
        self._stream.append(data)

    def end_stream(self) -> None:
        self._write_chunk()
        self._is_streaming = False
        if not self._is_over:
            if self._head is not None and self._head.is_modern:
                self.transport.write(b"0\r\n\r\n")
            self._finish()

    def backlog(self) -> int:
        return self.transport.get_write_buffer_size() + sum(map(len, self._stream))

    def _write_chunk(self) -> None:
        parts, self._stream = self._stream, []
        size = sum(map(len, parts))
        if size and not self._is_over and self._head is not None:
            try:
                if self._head.is_modern:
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
        return answer_head(status, fields, size, self.frontend.date_field, connection)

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
            self._note_idle()

    def _close(self) -> None:
        has_asked = self._head is not None and not self._head.keeps_alive and self._unread is None
        self._drop_input()
        if has_asked and self._written <= _JOINED_BYTES:
            self._is_over = True
            self.transport.close()  # the client sends no more, and the answer has left
        elif not self._is_over:
            self._close_when_sent()

    def _refuse(self, error: ServingError) -> None:
        """Answers a request that cannot be read to its end, and ends the connection."""
        self._drop_input()
        self._is_closing = True
        if not self._is_busy:  # otherwise the answer under way is the last
            self._head, self._is_busy = None, True
            self.reply_error(error)
