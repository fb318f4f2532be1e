"""Builds the frames that an HTTP/2 connection sends, within the peer's flow-control windows."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from stubd.inference.budget import Budget
from stubd.protocols.grpc import frames
from stubd.protocols.grpc.frames import DATA, END_HEADERS, END_STREAM, HEADER, HEADERS, Http2Error
from stubd.protocols.grpc.header_blocks import BlockEncoder, Headers
from stubd.protocols.grpc.rpc import Bytes, Rpc

_TURN_BYTES = 1 << 20  # of one stream, before the next has its turn


@dataclass(slots=True, eq=False, repr=False)
class Stream:
    id: int
    is_half_closed: bool  # by the client
    rpc: Rpc = field(init=False)
    charged: int = 0  # against the bytes in flight, for itself
    received: int = 0  # since we last widened its window
    credit: int = 0  # its window, less the initial one, which the peer may change at any time
    queue: deque[Bytes] | None = None
    queued: int = 0
    trailers: Headers | None = None  # to follow the queue


class FrameWriter:
    def __init__(self, budget: Budget, on_ended: Callable[[Stream], None]) -> None:
        self.ready: list[Bytes] = []  # frames, in order
        self.ready_data = 0  # bytes of DATA in them
        self.is_blocked = False  # the socket is full, so data waits with its own stream
        self._budget = budget
        self._on_ended = on_ended
        self._encoder = BlockEncoder()
        self._window = self._initial_window = frames.DEFAULT_WINDOW_BYTES
        self._frame_limit = frames.SMALLEST_FRAME_LIMIT
        self.waiting: dict[int, Stream] = {}  # with a queue; the next to send comes first

    def send(
        self,
        stream: Stream,
        headers: Headers | None,
        parts: Sequence[Bytes],
        size: int,
        trailers: Headers | None,
    ) -> None:
        """Sends or queues the parts, which hold `size` bytes in all. Trailers end the stream."""
        if headers is not None:
            self._emit_headers(stream, headers, END_HEADERS)
        if size:
            if stream.queue is None and not self.is_blocked and size <= self._room(stream):
                self._emit(stream, parts, size)
            else:
                self._enqueue(stream, parts, size)
        if stream.queue is not None:
            stream.trailers = stream.trailers or trailers  # the first status stands
        elif trailers is not None:
            self._emit_headers(stream, trailers, END_HEADERS | END_STREAM)
            self._on_ended(stream)

    def advance(self) -> None:
        """Gives waiting streams their turns, until enough is ready for one write."""
        for stream in list(self.waiting.values()):
            if self._window <= 0 or self.ready_data >= _TURN_BYTES:
                break
            del self.waiting[stream.id]
            while stream.queue and self.ready_data < _TURN_BYTES and self._room(stream) > 0:
                self._emit_from_queue(stream, stream.queue)
            if stream.queue:
                self.waiting[stream.id] = stream
            else:
                stream.queue = None
                self.send(stream, None, (), 0, stream.trailers)

    def drop(self, stream: Stream) -> None:
        if self.waiting.pop(stream.id, None):
            self._budget.used -= stream.queued
            stream.queue, stream.queued = None, 0

    def widen(self, stream: Stream | None, size: int) -> None:
        if stream is None:
            window = self._window = self._window + size
        else:
            stream.credit += size
            window = self._initial_window + stream.credit
        if window > frames.LOW_31_BITS:
            raise Http2Error("a window is over 2**31 - 1", frames.FLOW_CONTROL_ERROR)

    def apply(self, setting: int, value: int) -> None:
        if setting == frames.INITIAL_WINDOW_SIZE:
            if value > frames.LOW_31_BITS:
                raise Http2Error("the initial window is over 2**31 - 1", frames.FLOW_CONTROL_ERROR)
            self._initial_window = value
        elif setting == frames.MAX_FRAME_SIZE:
            if not frames.SMALLEST_FRAME_LIMIT <= value <= frames.LARGEST_FRAME_LIMIT:
                raise Http2Error(f"{value} is not a valid maximum frame size")
            self._frame_limit = min(value, _TURN_BYTES)
        elif setting == frames.HEADER_TABLE_SIZE:
            self._encoder.limit_table(value)
        elif setting == frames.ENABLE_PUSH and value > 1:
            raise Http2Error(f"{value} is not a valid setting for push")

    def _room(self, stream: Stream) -> int:
        return min(self._window, self._initial_window + stream.credit, self._frame_limit)

    def _enqueue(self, stream: Stream, parts: Sequence[Bytes], size: int) -> None:
        if stream.queue is None:
            stream.queue = deque()
            self.waiting[stream.id] = stream
        stream.queue.extend(parts)
        stream.queued += size
        self._budget.used += size

    def _emit_headers(self, stream: Stream, headers: Headers, flags: int) -> None:
        # Our longest block fits the smallest frame, so none needs a CONTINUATION.
        block = self._encoder.known.get(headers) or self._encoder.encode(headers)
        self.ready.append(HEADER.pack(len(block) << 8 | HEADERS, flags, stream.id) + block)

    def _emit(self, stream: Stream, parts: Sequence[Bytes], size: int) -> None:
        self._window -= size
        stream.credit -= size
        self.ready_data += size
        self.ready.append(HEADER.pack(size << 8 | DATA, 0, stream.id))
        self.ready += parts

    def _emit_from_queue(self, stream: Stream, queue: deque[Bytes]) -> None:
        room = left = self._room(stream)
        parts = []
        while queue and len(queue[0]) <= left:
            parts.append(queue.popleft())
            left -= len(parts[-1])
        if queue and left:
            whole = memoryview(queue[0])
            parts.append(whole[:left])
            queue[0], left = whole[left:], 0
        stream.queued -= room - left
        self._budget.used -= room - left
        self._emit(stream, parts, room - left)
