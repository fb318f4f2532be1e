"""One HTTP/2 connection: the opening and ending of its streams, and its writes."""

from __future__ import annotations

import asyncio
from collections.abc import Callable, Sequence
from functools import partial

from stubd.base.errors import ServingError
from stubd.base.faults import as_serving_error
from stubd.base.tasks import once_a_turn
from stubd.protocols.frontend import STALLED_REQUEST_SECONDS, Frontend
from stubd.protocols.grpc import frames
from stubd.protocols.grpc.deadlines import Deadlines
from stubd.protocols.grpc.frames import (
    END_HEADERS,
    END_STREAM,
    U32,
    WINDOW_UPDATE,
    Http2Error,
    frame,
)
from stubd.protocols.grpc.graceful_close import GracefulClose
from stubd.protocols.grpc.header_blocks import MAX_HEADER_BYTES, BlockDecoder, Headers
from stubd.protocols.grpc.methods import Metadata
from stubd.protocols.grpc.reading import MOST_UNREAD_REPLIES, WINDOW_BYTES, FrameReader
from stubd.protocols.grpc.rpc import Bytes
from stubd.protocols.grpc.writing import FrameWriter, Stream
from stubd_shm.messages import INLINE_BYTES

MAX_STREAMS = 10_000
_FREE_STREAMS = 100  # of a connection; any more count against the bytes in flight
_STREAM_BYTES = INLINE_BYTES + (2 << 10)  # the buffer for a small message, and its objects
_FIELD_BYTES = 128
_JOINED_BYTES = 64 << 10

_SETTINGS = {
    frames.MAX_CONCURRENT_STREAMS: MAX_STREAMS,
    frames.INITIAL_WINDOW_SIZE: WINDOW_BYTES,
    frames.MAX_FRAME_SIZE: frames.LARGEST_FRAME_LIMIT,
    frames.MAX_HEADER_LIST_SIZE: MAX_HEADER_BYTES,
}
_GREETING = frame(
    frames.SETTINGS, 0, 0, b"".join(frames.SETTING.pack(*each) for each in _SETTINGS.items())
) + frame(WINDOW_UPDATE, 0, 0, U32.pack(WINDOW_BYTES - frames.DEFAULT_WINDOW_BYTES))


class GrpcConnection(FrameReader):
    # CPython reads attributes more slowly once an object's dict has about 30 of them.
    __slots__ = ("_after_greeting", "_graceful_close", "_last_served", "deadlines")

    def __init__(self, frontend: Frontend) -> None:
        super().__init__(frontend)
        # All the answers of one turn of the loop leave in one write.
        self._flush_soon = once_a_turn(frontend.loop, self._flush)
        self._blocks = BlockDecoder(partial(Metadata, frontend))
        self._writer = FrameWriter(frontend.budget, self._on_ended)
        self.deadlines = Deadlines(self._streams, frontend.slicer)
        self._graceful_close = GracefulClose(self)
        self._last_served: int | None = None  # the stream that the final GOAWAY named
        self._after_greeting: Callable[[], None] | None = None

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.reply(_GREETING)
        self._graceful_close.limit_age()
        super().connection_made(transport)

    def connection_lost(self, exc: Exception | None) -> None:
        super().connection_lost(exc)
        self._graceful_close.cancel()
        self.deadlines.close()
        self._forget_all()

    def pause_writing(self) -> None:
        self._writer.is_blocked = True

    def resume_writing(self) -> None:
        self._writer.is_blocked = False
        self._flush_soon()

    def is_busy(self) -> bool:
        if self._is_greeting() and not self._awaits_preface:
            return True  # its first call is on the way
        return bool(self._streams) or (self._is_midway() and not self._is_over)

    def refuse(self, reason: str) -> None:
        self._after_greeting = partial(self._go_away, Http2Error(reason, frames.ENHANCE_YOUR_CALM))

    def _is_greeting(self) -> bool:
        """Whether the client has yet to make a call, or to be silent for a second.

        If GOAWAY comes right behind the greeting, grpcio may miss it. Its channel then stays READY,
        and retries every call on the dead connection until the call's deadline.
        """
        return not (self._last_stream or self._is_over) and self._quiet_seconds < 2

    def _end_greeting(self) -> None:
        action, self._after_greeting = self._after_greeting, None
        if action is not None:
            action()

    def wind_down(self, patience: float) -> None:
        if self._awaits_preface and self._is_greeting():
            self._after_greeting = self._after_greeting or partial(
                self._graceful_close.begin, patience
            )
        elif not self._is_over:
            self._graceful_close.begin(patience)
            for stream in list(self._streams.values()):
                stream.rpc.wind_down()

    def take_no_more_calls(self) -> None:
        """Sends the final GOAWAY. The connection closes when the calls that it names have ended."""
        if self._last_served is None:
            self._last_served = self._last_stream
            self.reply(frames.go_away(self._last_stream))

    def end_requests(self, error: ServingError) -> None:
        self.take_no_more_calls()
        for stream in list(self._streams.values()):
            stream.rpc.fail(error)
        self._flush()

    def _announce_close(self) -> None:
        self.take_no_more_calls()
        self._flush()

    def _check_stalled_requests(self) -> None:
        if not self._is_greeting():
            self._end_greeting()
        is_waiting = self._awaits_preface or self._is_midway()
        if is_waiting and self._quiet_seconds > STALLED_REQUEST_SECONDS:
            self.abort()
        elif self._streams:
            is_blocked = self._writer.is_blocked
            self.frontend.slicer.for_each(
                self._streams.values(), lambda stream: stream.rpc.check_stalled(is_blocked)
            )

    # Frames other than DATA.

    def _on_headers(self, stream_id: int, flags: int, block: bytes) -> None:
        if flags != END_HEADERS:
            block = frames.header_block(flags, block)
            if not flags & END_HEADERS:
                self._open_headers = stream_id, flags & END_STREAM, block
                return
        # Even a block that we have no use for may change the table.
        metadata = self._blocks.known.get(block) or self._blocks.decode(block)
        if not stream_id & 1:
            raise Http2Error(f"a client cannot open stream {stream_id}")
        if stream_id <= self._last_stream:
            if (stream := self._streams.get(stream_id)) and not stream.is_half_closed:
                stream.is_half_closed = True  # trailers
                stream.rpc.receive(b"", 0, 0, True)
            return
        if not self._last_stream:
            self._end_greeting()
            if self._is_over:
                return
        self._last_stream = stream_id
        stream = Stream(stream_id, flags & END_STREAM != 0)
        is_crowded = len(self._streams) >= _FREE_STREAMS
        if self._last_served is not None or (is_crowded and len(self._streams) >= MAX_STREAMS):
            self._reset(stream, frames.REFUSED_STREAM)
            return
        stream.rpc = metadata.rpc_class(self, stream_id, metadata)
        self._streams[stream_id] = stream
        if not is_crowded or self._charge_for(stream, metadata):
            stream.rpc.begin(stream.is_half_closed)

    def _charge_for(self, stream: Stream, metadata: Metadata) -> bool:
        """Counts a stream as bytes in flight: a few bytes open one that holds thousands."""
        fields = metadata.headers.items()
        size = _STREAM_BYTES + sum(len(name) + len(value) + _FIELD_BYTES for name, value in fields)
        try:
            self.frontend.budget.charge(size)
        except ServingError as error:
            stream.rpc.fail(error)
            return False
        stream.charged = size
        return True

    def _widen(self, stream_id: int, size: int) -> None:
        if not size:
            raise Http2Error("a window cannot widen by 0")
        if (stream := self._streams.get(stream_id)) or not stream_id:
            self._writer.widen(stream, size)
            if self._writer.waiting:
                self._flush_soon()

    def _on_control(self, kind: int, flags: int, stream_id: int, payload: bytes) -> None:
        """Handles the other frames. It ignores unknown ones, and GOAWAY, whose sender closes."""
        frames.check_control(kind, flags, stream_id, len(payload))
        if kind == frames.RST_STREAM:
            if stream := self._streams.get(stream_id):
                self._forget(stream)
        elif kind == frames.PING and not flags & frames.ACK:
            self.reply(frame(frames.PING, frames.ACK, 0, payload))
        elif kind == frames.PING:
            self._graceful_close.on_ping_answered(payload)
        elif kind == frames.SETTINGS and not flags & frames.ACK:
            for setting, value in frames.SETTING.iter_unpack(payload):
                self._writer.apply(setting, value)
            self.reply(frame(frames.SETTINGS, frames.ACK, 0))
        elif kind == frames.CONTINUATION:
            if self._open_headers is None or self._open_headers[0] != stream_id:
                raise Http2Error("CONTINUATION of nothing")
            (_, ends, block), self._open_headers = self._open_headers, None
            if len(block) + len(payload) > MAX_HEADER_BYTES:
                raise Http2Error(
                    f"headers exceed {MAX_HEADER_BYTES} bytes", frames.ENHANCE_YOUR_CALM
                )
            self._on_headers(stream_id, ends | flags & END_HEADERS, block + payload)
        elif kind == frames.PUSH_PROMISE:
            raise Http2Error("a client cannot push")

    # For calls.

    def send(
        self,
        stream_id: int,
        headers: Headers | None,
        parts: Sequence[Bytes],
        size: int,
        trailers: Headers | None,
    ) -> None:
        if (stream := self._streams.get(stream_id)) is not None:
            try:
                self._writer.send(stream, headers, parts, size, trailers)
                self._flush_soon()
            except Exception as error:
                self.abort_for_fault(error)

    def give_up(self, stream_id: int) -> None:
        if stream := self._streams.get(stream_id):
            self._reset(stream, frames.CANCEL)

    def backlog(self, stream_id: int) -> int:
        stream = self._streams.get(stream_id)
        return stream.queued if stream else 0

    # Endings.

    def _on_ended(self, stream: Stream) -> None:
        if stream.is_half_closed:
            self._forget(stream)
        else:
            self._reset(stream, frames.NO_ERROR)  # it need send no more

    def _reset(self, stream: Stream, code: int) -> None:
        self.reply(frame(frames.RST_STREAM, 0, stream.id, U32.pack(code)))
        self._forget(stream)

    def _forget(self, stream: Stream) -> None:
        if self._streams.pop(stream.id, None) is None:
            return
        if stream is self._data_stream:
            self._data_stream = None
        if stream.queue is not None:
            self._writer.drop(stream)
        if stream.charged:
            self.frontend.budget.used -= stream.charged
        stream.rpc.close()
        if not self._streams and not self._is_over:
            try:
                self._idle.move_to_end(self)
            except KeyError:
                self._idle[self] = None
            if self._last_served is not None:
                self._flush_soon()

    def _forget_all(self) -> None:
        self._unparsed = b""
        self.frontend.slicer.for_each(self._streams.values(), self._forget)

    def _on_fault(self, error: Exception) -> None:
        """Ends the connection and its calls, because the place in the bytes is lost."""
        try:
            if not isinstance(error, Http2Error):
                failure = as_serving_error(error)
                for stream in list(self._streams.values()):
                    stream.rpc.fail(failure)
                error = Http2Error(failure.message, frames.INTERNAL_ERROR)
            self._go_away(error)
        except Exception as second:
            self.abort_for_fault(second)

    def _go_away(self, error: Http2Error) -> None:
        last = self._last_stream if self._last_served is None else self._last_served
        self.reply(frames.go_away(last, error.code, str(error)))
        self._awaits_preface = False
        self._flush()
        if not self._is_over:
            self._close_when_sent()
        self._forget_all()

    # Writing.

    def reply(self, control: bytes) -> None:
        self._writer.ready.append(control)
        self._flush_soon()

    def _flush(self) -> None:
        writer = self._writer
        # The greeting waits for the client's, so that closing a silent connection says nothing.
        if self._is_over or writer.is_blocked or self._awaits_preface:
            if len(writer.ready) > MOST_UNREAD_REPLIES:
                self.abort()
            return
        try:
            if writer.waiting:
                writer.advance()
            ready, size = writer.ready, writer.ready_data
            writer.ready, writer.ready_data = [], 0
            # The transport keeps each part, and with it a tensor's block, until it has been sent.
            if size <= _JOINED_BYTES:
                self.transport.write(joined := b"".join(ready))
                self._written += len(joined)
            else:
                self.transport.writelines(ready)
                self._written += sum(map(len, ready))
            if size and writer.waiting:
                self._flush_soon()
            elif self._last_served is not None and not self._streams:
                self._close_when_sent()
        except Exception as error:
            self.abort_for_fault(error)
