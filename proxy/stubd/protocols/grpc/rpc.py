"""One gRPC call: its messages out of and into a stream's bytes, its deadline and its status.

0            1                 5
+------------+-----------------+------------------+
| compressed | length: u32, BE | protobuf message |    one after another, cut anywhere
+------------+-----------------+------------------+
"""

from __future__ import annotations

import struct
from dataclasses import dataclass
from functools import partial
from time import monotonic_ns
from typing import TYPE_CHECKING

from stubd.base.api_keys import no_valid_key
from stubd.base.errors import ServingError
from stubd.base.faults import as_serving_error
from stubd.protocols.compression import WINDOW_BITS, deflate
from stubd.protocols.connection import WriteWatch
from stubd.protocols.frontend import STALLED_REQUEST_SECONDS
from stubd.protocols.grpc.header_blocks import Headers
from stubd.protocols.grpc.wire import first_tensor_offset
from stubd.protocols.slicing import JobQueue, Steps, awaited
from stubd.protocols.status import GRPC_STATUS, grpc_message
from stubd_shm.codes import Code
from stubd_shm.messages import INLINE_BYTES

if TYPE_CHECKING:
    from stubd.protocols.grpc.connection import GrpcConnection
    from stubd.protocols.grpc.methods import Metadata

Bytes = bytes | memoryview

MAX_MESSAGE_BYTES = (1 << 31) - 1
STEP_BYTES = 2 << 10  # of frames or messages, between two looks at the time
_PREFIX = struct.Struct(">?I")
_PREFIX_BYTES = _PREFIX.size
_JOINED_BYTES = 64 << 10
_END_OF_TIME_NS = (1 << 63) - 1  # a client may allow eleven thousand years
_QUEUED_OVERHEAD_BYTES = 256  # so that a flood of empty messages counts too
_HEADERS = (
    (b":status", b"200"),
    (b"content-type", b"application/grpc"),
    (b"grpc-accept-encoding", b"identity,deflate,gzip"),
)
_GZIP_HEADERS = (*_HEADERS, (b"grpc-encoding", b"gzip"))
_OK = ((b"grpc-status", b"0"),)


@dataclass(slots=True, eq=False, repr=False)
class Rpc:
    """Subclasses take `on_message` and `on_half_close`, and stop their work in `on_abandoned`."""

    connection: GrpcConnection
    stream: int
    metadata: Metadata
    is_finished: bool = False
    was_asked: bool = False  # a subclass sets this when it accepts a message
    charged: int = 0  # bytes in flight that no request has taken over
    deadline_ns: int = 0

    # For reading.
    _prefix: bytes = b""  # of the message that is arriving
    _message: memoryview | None = None
    _filled: int = 0
    _quiet_seconds: int = 0
    _inbox: JobQueue | None = None  # messages that wait for zlib, or for the request before them

    # For writing.
    _has_headers: bool = False
    _written: int = 0
    _write_watch: WriteWatch | None = None
    _compressing: JobQueue | None = None  # set to None to drop the messages that wait in it

    def on_message(self, message: Bytes) -> Steps[None] | None:
        """Takes a message. If it returns steps, they run before the next message is taken."""
        raise NotImplementedError

    def on_half_close(self) -> None:
        raise NotImplementedError

    def on_abandoned(self) -> None:
        pass

    def declared_size(self, start: memoryview) -> int:
        return 0

    def wind_down(self) -> None:
        pass

    def begin(self, half_closed: bool) -> None:
        if self.metadata.keys is not None and self._lacks_key():
            return self.refuse(no_valid_key())
        if self.metadata.refusal is not None:
            return self.refuse(self.metadata.refusal)
        if self.metadata.timeout_ns is not None:
            self.deadline_ns = min(monotonic_ns() + self.metadata.timeout_ns, _END_OF_TIME_NS)
            self.connection.deadlines.add(self.stream, self.deadline_ns)
        if half_closed:
            self.receive(b"", 0, 0, True)
        return None

    def refuse(self, error: ServingError) -> None:
        """Ends a call for what its headers say."""
        self._finish(_status(error), self.metadata.refusal_head)

    def _lacks_key(self) -> bool:
        keys, headers = self.metadata.keys, self.metadata.headers
        return keys is not None and not keys.accepts(headers.get(b"authorization", b""))

    def close(self) -> None:
        """Ends the call, because its stream is gone."""
        self._compressing = None
        if not self.is_finished:
            self._end()
            self.on_abandoned()

    def backlog(self) -> int:
        waiting = 0 if self._compressing is None else self._compressing.size
        return waiting + self.connection.backlog(self.stream)

    def check_stalled(self, is_socket_full: bool) -> None:
        """Gives up on a stalled client. While the socket is full, the connection decides that."""
        self._quiet_seconds += 1
        self._write_watch = watch = self._write_watch or WriteWatch()
        unsent = 0 if is_socket_full else self.connection.backlog(self.stream)
        patience = self.connection.frontend.settings.stream_stall_seconds
        if watch.seconds_stalled(self._written, unsent) > patience:
            self.connection.give_up(self.stream)
        elif self._prefix and self._quiet_seconds > STALLED_REQUEST_SECONDS:
            self.fail(
                ServingError(f"nothing more came for {STALLED_REQUEST_SECONDS} s", Code.CANCELLED)
            )
        elif self._lacks_key():  # a stream may stay open long after its key was withdrawn
            self.fail(no_valid_key())

    # Reading.

    def receive(self, data: bytes, position: int, end: int, half_closed: bool) -> int:
        """Reads `data[position:end]`, or one step of it. Gives the position that it has reached."""
        try:
            last = position + STEP_BYTES
            while position < end and not self.is_finished:
                if position > last:
                    return position
                position = self._read(data, position, end)
            if half_closed and not self.is_finished:
                if self._prefix:
                    raise ServingError("the call ended in the middle of a message")
                if self._inbox is None:
                    self.on_half_close()
                else:
                    self._inbox.end_with(self.on_half_close)
        except Exception as error:
            self.fail(as_serving_error(error))
        return end

    def _read(self, data: bytes, position: int, end: int) -> int:
        message = self._message
        if message is None:
            start = position + _PREFIX_BYTES - len(self._prefix)
            if start > end:
                self._prefix, self._quiet_seconds = self._prefix + data[position:end], 0
                return end
            prefix = self._prefix + data[position:start]
            compressed, size = _PREFIX.unpack(prefix)
            if size <= INLINE_BYTES and start + size <= end:
                self._prefix = b""
                after: int = start + size
                self._arrive(compressed, data[start:after])
                return after
            self._prefix, self._filled, position = prefix, 0, start
            message = self._message = self._buffer_for(size, memoryview(data)[start:end])
        piece = memoryview(data)[position : min(end, position + len(message) - self._filled)]
        message[self._filled : self._filled + len(piece)] = piece
        self.fill_gap(len(piece))
        return position + len(piece)

    def gap(self) -> memoryview | None:
        """What is missing of the message that is arriving, for the socket to be read into."""
        return None if self._message is None else self._message[self._filled :]

    def fill_gap(self, size: int) -> None:
        self._filled += size
        self._quiet_seconds = 0
        try:
            if (message := self._message) is None:
                return
            # A small request is refused by itself, once it is whole, and its stream goes on.
            budget = self.connection.frontend.budget
            if len(message) > INLINE_BYTES:
                budget.check_room(size)
            budget.used += size
            self.charged += size
            if self._filled == len(message):
                prefix, self._prefix, self._message = self._prefix, b"", None
                self._arrive(bool(prefix[0]), message)
        except Exception as error:
            self.fail(as_serving_error(error))

    def _buffer_for(self, size: int, start: memoryview) -> memoryview:
        if size > MAX_MESSAGE_BYTES:
            raise ServingError(
                f"a message of {size} bytes is over the limit of 2 GiB", Code.TOO_LARGE
            )
        if size <= INLINE_BYTES:
            return memoryview(bytearray(size))
        self.connection.frontend.budget.check_room(size)
        return self.connection.frontend.body_buffer(size, first_tensor_offset(start))

    def _charge(self, size: int) -> None:
        self.connection.frontend.budget.charge(size)
        self.charged += size

    def _refund(self, size: int) -> None:
        self.connection.frontend.budget.used -= size
        self.charged -= size

    def _arrive(self, compressed: bool, message: Bytes) -> None:
        if compressed or (self._inbox is not None and self._inbox.size):
            # A message that came in pieces, and so is a view, has been counted already.
            self._charge(_QUEUED_OVERHEAD_BYTES + (len(message) if type(message) is bytes else 0))
            steps: Steps[None] | None = self._take_queued(compressed, message)
        else:
            steps = self.on_message(message)
        if steps is not None:
            self._inbox = self._inbox or JobQueue(self.connection.frontend.slicer)
            self._inbox.add(steps, _QUEUED_OVERHEAD_BYTES, self.fail, lambda: not self.is_finished)

    def _take_queued(self, compressed: bool, message: Bytes) -> Steps[None]:
        if compressed and not self.is_finished:
            message = yield from self._inflate(message)
        if not self.is_finished:
            self._refund(_QUEUED_OVERHEAD_BYTES)
            yield from self.on_message(message) or ()

    def _inflate(self, message: Bytes) -> Steps[Bytes]:
        encoding = self.metadata.encoding
        if encoding not in WINDOW_BITS:
            raise ServingError(
                f"a message is compressed with '{encoding.decode('latin-1')}'; use gzip or deflate",
                Code.UNSUPPORTED,
            )
        frontend = self.connection.frontend
        plain = yield from awaited(
            frontend.inflate(message, encoding, MAX_MESSAGE_BYTES, self.declared_size)
        )
        self._refund(len(message))
        self._charge(len(plain))
        return memoryview(plain)

    # Writing.

    def send(self, parts: list[Bytes], *, last: bool = False, is_compressed: bool = False) -> None:
        """Sends one message, given in parts so that a tensor need not be copied into it."""
        if self.is_finished and not is_compressed:  # a compressed message was queued in time
            return None
        level, size = self.metadata.compression_level, 0
        for part in parts:
            size += len(part)
        if size > MAX_MESSAGE_BYTES:
            message = f"a response of {size} bytes is over gRPC's limit of 2 GiB"
            return self.fail(ServingError(message, Code.TOO_LARGE))
        if level and not is_compressed:
            return self._compress(parts, size, last)
        parts.insert(0, _PREFIX.pack(level, size))
        size += _PREFIX_BYTES
        joined = [b"".join(parts)] if size <= _JOINED_BYTES else parts
        headers = None if self._has_headers else _GZIP_HEADERS if level else _HEADERS
        self._has_headers = True
        self._written += size
        if last:
            self._end()
        return self.connection.send(self.stream, headers, joined, size, _OK if last else None)

    def _compress(self, parts: list[Bytes], size: int, last: bool) -> None:
        frontend = self.connection.frontend
        size += _QUEUED_OVERHEAD_BYTES
        frontend.budget.used += size
        self._compressing = self._compressing or JobQueue(frontend.slicer)
        # The job runs even if the stream goes, because it gives back the bytes in flight.
        self._compressing.add(self._send_compressed(parts, size), size, self.fail, lambda: True)
        if last:
            self.finish()

    def _send_compressed(self, parts: list[Bytes], size: int) -> Steps[None]:
        frontend = self.connection.frontend
        try:
            if not frontend.slicer.has_time():
                yield 0  # small messages too may come in thousands
            if self._compressing is not None:
                message = yield from deflate(parts, b"gzip", self.metadata.compression_level)
                self.send([message], is_compressed=True)
        except Exception as error:
            self._compressing = None
            self._send_status(_status(as_serving_error(error)), _HEADERS)
            self.close()
        frontend.budget.used -= size

    def finish(self) -> None:
        self._finish(_OK)

    def fail(self, error: ServingError) -> None:
        if not self.is_finished:
            self._finish(_status(error))
            self.on_abandoned()

    def _finish(self, status: Headers, head: Headers | None = None) -> None:
        if not self.is_finished:
            self._end()
            if self._compressing is None:
                self._send_status(status, head or _HEADERS)
            else:
                self._compressing.end_with(partial(self._send_status, status, _HEADERS))

    def _send_status(self, status: Headers, head: Headers) -> None:
        trailers = status if self._has_headers else (*head, *status)
        self.connection.send(self.stream, None, (), 0, trailers)

    def _end(self) -> None:
        self.is_finished = True
        self._message, self._prefix = None, b""
        if self.charged:
            self._refund(self.charged)


def _status(error: ServingError) -> Headers:
    return (
        (b"grpc-status", b"%d" % GRPC_STATUS[error.code]),
        (b"grpc-message", grpc_message(error.message)),
    )
