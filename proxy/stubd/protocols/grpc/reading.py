"""Cuts the bytes of an HTTP/2 connection into frames, and hands DATA to the calls."""

from __future__ import annotations

from stubd.protocols.connection import ClientConnection
from stubd.protocols.frontend import Frontend
from stubd.protocols.grpc import frames
from stubd.protocols.grpc.frames import (
    DATA,
    END_STREAM,
    HEADER,
    HEADERS,
    LOW_31_BITS,
    PADDED,
    U32,
    WINDOW_UPDATE,
    Http2Error,
    frame,
)
from stubd.protocols.grpc.header_blocks import MAX_HEADER_BYTES
from stubd.protocols.grpc.rpc import STEP_BYTES
from stubd.protocols.grpc.writing import FrameWriter, Stream

WINDOW_BYTES = 1 << 30  # what is in flight is limited by the frontend, not by flow control
_HALF_WINDOW_BYTES = WINDOW_BYTES // 2
_HEADER_BYTES = HEADER.size
_LAST_IN_STEP = STEP_BYTES - _HEADER_BYTES
_WHOLE_WINDOW_UPDATE = U32.size << 8 | WINDOW_UPDATE  # its length and type
MOST_UNREAD_REPLIES = 20_000  # frames queued for a peer that asks and asks but does not read
_DIRECT_BYTES = 32 << 10  # at least this much of a frame is read straight into its message


class FrameReader(ClientConnection):
    _writer: FrameWriter

    def __init__(self, frontend: Frontend) -> None:
        # For the life of the connection.
        super().__init__(frontend)
        self._streams: dict[int, Stream] = {}
        self._last_stream = self._received = 0
        self._awaits_preface = True

        # For a frame that has come only in part.
        self._unparsed = b""
        self._data_stream: Stream | None = None  # None while the payload is to be dropped
        self._data_left = self._padding_left = self._data_flags = 0
        self._is_direct = False
        self._open_headers: tuple[int, int, bytes] | None = None  # stream, flags, block so far

    # For `GrpcConnection` to define.

    def reply(self, control: bytes) -> None:
        raise NotImplementedError

    def _on_headers(self, stream_id: int, flags: int, block: bytes) -> None:
        raise NotImplementedError

    def _on_control(self, kind: int, flags: int, stream_id: int, payload: bytes) -> None:
        raise NotImplementedError

    def _on_fault(self, error: Exception) -> None:
        raise NotImplementedError

    def _widen(self, stream_id: int, size: int) -> None:
        raise NotImplementedError

    def _reset(self, stream: Stream, code: int) -> None:
        raise NotImplementedError

    def _flush(self) -> None:
        raise NotImplementedError

    # Reading.

    def _is_midway(self) -> bool:
        return bool(self._unparsed or self._data_left or self._open_headers)

    def get_buffer(self, sizehint: int) -> memoryview:
        stream = self._data_stream
        if self._data_left >= _DIRECT_BYTES and stream and (gap := stream.rpc.gap()):
            self._is_direct = True
            return gap[: self._data_left]
        self._is_direct = False
        return self.frontend.read_buffer

    def buffer_updated(self, nbytes: int) -> None:
        self._quiet_seconds = 0
        try:
            if self._is_direct and self._data_stream is not None:
                self._data_stream.rpc.fill_gap(nbytes)
                self._data_left -= nbytes
                self._read_data(b"", 0)
            elif not self._is_direct and not self._is_over:
                data = self._unparsed + self.frontend.read_buffer[:nbytes]
                position = self._read_frames(data, 0)
                if position == len(data):
                    self._unparsed = b""
                else:
                    self._read_rest(data, position)
                if len(self._writer.ready) > MOST_UNREAD_REPLIES:
                    self._flush()  # one turn of the loop may read megabytes of pings
        except Exception as error:
            self._on_fault(error)

    def _read_rest(self, data: bytes, position: int) -> bool:
        """Says whether the turn was long enough for all the frames that are whole."""
        while position < len(data) and not self._is_over:
            if not self.frontend.slicer.has_time():
                self._unparsed = data[position:]
                self.transport.pause_reading()
                self.frontend.slicer.defer(self._read_on)
                return False
            position, before = self._read_frames(data, position), position
            if position == before:
                break
        self._unparsed = data[position:]
        return True

    def _read_on(self) -> None:
        if not self._is_over:
            self._quiet_seconds = 0
            try:
                data = self._unparsed
                if self._read_rest(data, self._read_frames(data, 0)) and not self._is_over:
                    self.transport.resume_reading()
            except Exception as error:
                self._on_fault(error)

    def _read_frames(self, data: bytes, position: int) -> int:
        """Reads one step's worth, and gives the position that it has reached."""
        end = len(data)
        if self._awaits_preface:
            if not data.startswith(frames.PREFACE[:end]):
                raise Http2Error("this port speaks gRPC, over HTTP/2")
            if end < len(frames.PREFACE):
                return 0
            self._awaits_preface, position = False, len(frames.PREFACE)
        elif self._data_left or self._padding_left:
            return self._read_data(data, position)
        last = end - _HEADER_BYTES if end - position < STEP_BYTES else position + _LAST_IN_STEP
        while position <= last:
            word, flags, stream_id = HEADER.unpack_from(data, position)
            kind, length, start = word & 0xFF, word >> 8, position + _HEADER_BYTES
            stream_id &= LOW_31_BITS
            if self._open_headers is not None and kind != frames.CONTINUATION:
                raise Http2Error("a header block was interrupted")
            if word == _WHOLE_WINDOW_UPDATE and start + length <= end:  # grpcio sends two a call
                position = start + length
                self._widen(stream_id, U32.unpack_from(data, start)[0] & LOW_31_BITS)
            elif kind == DATA:
                if flags & PADDED and start == end and length:
                    break  # for the byte that says how much is padding
                position = self._on_data(stream_id, flags, length, data, start)
                if self._data_left:
                    break
            elif length > MAX_HEADER_BYTES:
                raise Http2Error(f"a frame of {length} bytes is too long", frames.FRAME_SIZE_ERROR)
            elif start + length > end:
                break
            else:
                position = start + length
                if kind == HEADERS:
                    self._on_headers(stream_id, flags, data[start:position])
                else:
                    self._on_control(kind, flags, stream_id, data[start:position])
        return position

    def _on_data(self, stream_id: int, flags: int, length: int, data: bytes, start: int) -> int:
        stream = self._streams.get(stream_id)
        if stream is None:
            if not 0 < stream_id <= self._last_stream:
                raise Http2Error(f"DATA on stream {stream_id}, which was never opened")
        elif stream.is_half_closed:
            self._reset(stream, frames.STREAM_CLOSED)
            stream = None
        elif not flags & END_STREAM:
            stream.received = self._give_back(stream_id, stream.received + length)
        self._received += length
        if self._received >= _HALF_WINDOW_BYTES:
            self._received = self._give_back(0, self._received)
        if flags & PADDED:
            if not length or data[start] >= length:
                raise Http2Error("a DATA frame is shorter than its padding")
            self._padding_left = data[start]
            start, length = start + 1, length - 1 - data[start]
        elif stream is not None and length <= STEP_BYTES and (end := start + length) <= len(data):
            stream.is_half_closed = ends = flags & END_STREAM != 0
            return stream.rpc.receive(data, start, end, ends)
        self._data_stream, self._data_left, self._data_flags = stream, length, flags
        return self._read_data(data, start)

    def _give_back(self, stream_id: int, received: int) -> int:
        """Widens a window that is half used. Says how much of it stays used."""
        if received < _HALF_WINDOW_BYTES:
            return received
        self.reply(frame(WINDOW_UPDATE, 0, stream_id, U32.pack(received)))
        return 0

    def _read_data(self, data: bytes, start: int) -> int:
        """Hands on as much of a DATA frame as has come, or as its call takes in one step."""
        position = min(start + self._data_left, len(data))
        if (stream := self._data_stream) is not None:
            is_last = position == start + self._data_left and self._data_flags & END_STREAM != 0
            stream.is_half_closed = is_last  # a call that ends within `receive` needs no reset
            position = stream.rpc.receive(data, start, position, is_last)
        self._data_left -= position - start
        if self._data_left:
            if stream is not None:
                stream.is_half_closed = False
            return position
        self._data_stream = None
        if self._padding_left:
            skipped = min(self._padding_left, len(data) - position)
            self._padding_left -= skipped
            position += skipped
        return position
