"""Cuts the bytes of an HTTP/1.1 connection into requests, each with its whole body."""

from __future__ import annotations

import asyncio
from collections import deque
from collections.abc import Callable
from typing import cast

from stubd.base.errors import ServingError
from stubd.base.faults import as_serving_error
from stubd.inference.budget import REQUEST_OVERHEAD_BYTES, Budget
from stubd.protocols.connection import ClientConnection
from stubd.protocols.frontend import Frontend, forwarded
from stubd.protocols.http.head import (
    BLANK_LINE,
    MAX_HEAD_BYTES,
    Body,
    ChunkParser,
    Handler,
    Head,
    HttpError,
    combined,
)
from stubd.protocols.http.known_heads import LONGEST_KNOWN_HEAD, KnownHeads, WatchedHeaders
from stubd_shm.codes import Code
from stubd_shm.messages import INLINE_BYTES

_MOST_READ_AHEAD_BYTES = 256 << 10  # reading goes on this far, to notice a hang-up
_READ_OVERHEAD_BYTES = 64


class Router:
    """What the connections of one port share."""

    def __init__(self, find_handler: Callable[[Frontend, Head], Handler]) -> None:
        self.find_handler = find_handler
        self.known_heads = KnownHeads()


class ReadAhead:
    """What a client has sent beyond the request that is under way.

    It counts as bytes in flight. What has no room is dropped, and refused in its turn.
    """

    def __init__(self, budget: Budget, transport: asyncio.Transport) -> None:
        self._budget = budget
        self._transport = transport
        self._reads: deque[bytes] = deque()
        self._position = 0  # in the first read
        self._size = 0
        self._refusal: ServingError | None = None

    def append(self, data: bytes) -> None:
        size = len(data) + _READ_OVERHEAD_BYTES
        if self._refusal is None:
            try:
                self._budget.charge(size)
            except ServingError as error:
                self._refusal = error.with_traceback(None)
            else:
                self._size += size
                self._reads.append(data)
        if self._size > _MOST_READ_AHEAD_BYTES or self._refusal is not None:
            self._transport.pause_reading()

    def hand_over(self, consume: Callable[[bytes, int], int]) -> bool:
        """Offers the oldest read, and says whether nothing is left.

        `consume` takes the data and a position in it, and gives the position that it has reached.
        """
        if self._reads:
            self._position = consume(self._reads[0], self._position)
            if self._reads and self._position == len(self._reads[0]):
                self._release(len(self._reads.popleft()) + _READ_OVERHEAD_BYTES)
                self._position = 0
        elif self._refusal is not None:
            raise self._refusal
        if self._reads or self._refusal is not None:
            return False
        self._transport.resume_reading()
        return True

    def clear(self) -> None:
        self._reads.clear()
        self._release(self._size)

    def _release(self, size: int) -> None:
        self._size -= size
        self._budget.used -= size


class RequestReader(ClientConnection):
    __slots__ = ("_forward_pattern", "_most_body_bytes")  # see `HttpConnection`

    def __init__(self, frontend: Frontend, router: Router) -> None:
        # For the life of the connection.
        super().__init__(frontend)
        self._budget = frontend.budget
        self._router = router
        self._forward_pattern = frontend.settings.http_header_forward_pattern
        self._most_body_bytes = frontend.settings.http_max_input_size
        self._unread: ReadAhead | None = None  # what came while a request was under way
        self._will_read_on = False
        self._is_closing = False  # the answer under way is the last

        # For one request.
        self._head: Head | None = None
        self._parser: Head | ChunkParser | None = None
        self._body: memoryview | None = None
        self._filled = self._charged = 0
        self._is_busy = self._awaits_body = False

    # For `HttpConnection` to define.

    def attempt(self, handler: Handler, head: Head, body: Body, uncounted: int = 0) -> None:
        raise NotImplementedError

    def _refuse(self, error: ServingError) -> None:
        raise NotImplementedError

    # Reading.

    def charge(self, size: int) -> None:
        if not self.is_lost:  # or nobody would give it back
            self._budget.charge(size)
            self._charged += size

    def _is_midway(self) -> bool:
        return self._parser is not None or self._body is not None or self._awaits_body

    def get_buffer(self, sizehint: int) -> memoryview:
        """Where the socket is to be read into. A large body goes straight into the heap."""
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
                blank = data.find(BLANK_LINE, position, position + LONGEST_KNOWN_HEAD)
                text = data[position:blank] if blank > 0 and self._parser is None else b""
                known = self._router.known_heads
                if head := known.equal.get(text) or known.alike(text, self._forward_pattern):
                    self._head = head
                    position = self._begin_body(data, blank + len(BLANK_LINE))
                else:
                    position = self._read_head(data, position, text)
        return position

    def _read_head(self, data: bytes, start: int, text: bytes) -> int:
        """Parses a head. `text` is all of it, if it came whole and is short enough to cache."""
        head = self._parser = cast(Head, self._parser or Head())
        position = head.feed(data, start)
        if head.size > MAX_HEAD_BYTES:
            raise HttpError(f"the request's headers exceed {MAX_HEAD_BYTES} bytes", 431)
        if not head.is_complete:
            return position
        self._drop_partial_request()
        head.interpret(watched := WatchedHeaders(combined(head.fields)))
        head.overhead = head.size + REQUEST_OVERHEAD_BYTES
        self._head = head
        head.forwarded = forwarded(head.fields, self._forward_pattern)
        head.handler = self._router.find_handler(self.frontend, head)
        head.headers = watched.headers
        if text and head.size == len(text) + len(BLANK_LINE):
            self._router.known_heads.remember(text, head, watched.names_read)
        return self._begin_body(data, position)

    def _begin_body(self, data: bytes, position: int) -> int:
        head = self._head
        assert head is not None
        length, end = head.length, position + head.length
        if length > self._most_body_bytes:
            self._check_size(length)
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
        if size > (most := self._most_body_bytes):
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
