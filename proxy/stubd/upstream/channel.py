"""The client's end of one gRPC connection, on the server's own event loop."""

from __future__ import annotations

import asyncio
import struct
from collections.abc import Container, Sequence
from typing import Any, cast
from urllib.parse import unquote

import ngh2

from stubd.base.errors import ServingError
from stubd.base.faults import as_serving_error
from stubd.base.schemas import Message, service_pb
from stubd.base.tasks import once_a_turn
from stubd.protocols.grpc.header_blocks import Headers
from stubd.protocols.grpc.rpc import MAX_MESSAGE_BYTES, Bytes
from stubd.protocols.status import GRPC_STATUS
from stubd.upstream.endpoint import Endpoint
from stubd_shm.codes import Code

_PREFIX = struct.Struct(">?I")  # compressed, length
_CODES = {b"%d" % status: code for code, status in GRPC_STATUS.items()}
_PIECE_BYTES = 512 << 10
_SETTINGS: dict[int, int] = {
    ngh2.Setting.ENABLE_PUSH: 0,
    ngh2.Setting.INITIAL_WINDOW_SIZE: 4 << 20,  # what a held call can still receive
    ngh2.Setting.MAX_FRAME_SIZE: 1 << 20,
}
_CONNECTION_WINDOW_BYTES = (1 << 31) - 1


class ClientCall:
    """One call on a channel: any number of `on_message`, and then one `on_end`."""

    __slots__ = ("channel", "filled", "held", "message", "prefix", "reply", "stream")

    def __init__(self, channel: Channel) -> None:
        self.channel = channel
        self.stream = self.filled = 0
        self.prefix = b""
        self.message: memoryview | None = None  # while a message arrives in pieces
        self.reply: Bytes = b""  # of a unary call
        self.held: int | None = None  # while the call is paused: bytes not yet acknowledged

    def is_stuck(self, request: object, stuck: Container[object]) -> bool:
        """Part of `Holder`. No request in Triton is known to wait for a stub."""
        return False

    def on_message(self, message: Bytes) -> None:
        self.reply = message

    def on_end(self, error: ServingError | None, *, by_triton: bool) -> None:
        """Unless it was Triton that ended the call, Triton may still be working on it."""
        raise NotImplementedError

    def receive(self, data: bytes) -> None:
        position = 0
        while position < len(data) and self.stream:
            if self.message is None:
                start = position + _PREFIX.size - len(self.prefix)
                self.prefix += data[position:start]
                if start > len(data):
                    return
                size, self.prefix = _PREFIX.unpack(self.prefix)[1], b""
                position = start + size
                if position <= len(data):
                    self.on_message(data[start:position])
                    continue
                self.message, self.filled, position = memoryview(bytearray(size)), 0, start
            piece = memoryview(data)[position : position + len(self.message) - self.filled]
            self.message[self.filled : self.filled + len(piece)] = piece
            self.filled += len(piece)
            position += len(piece)
            if self.filled == len(self.message):
                message, self.message = self.message, None
                self.on_message(message)


class _ControlCall(ClientCall):
    __slots__ = ("answer",)

    def __init__(self, channel: Channel) -> None:
        super().__init__(channel)
        self.answer: asyncio.Future[bytes] = asyncio.get_running_loop().create_future()

    def on_end(self, error: ServingError | None, *, by_triton: bool) -> None:
        if self.answer.done():
            return
        if error is None:
            self.answer.set_result(bytes(self.reply))
        else:
            self.answer.set_exception(error)


class Channel(asyncio.BufferedProtocol):
    _transport: asyncio.Transport

    def __init__(self, endpoint: Endpoint) -> None:
        self.endpoint = endpoint
        self._loop = asyncio.get_running_loop()
        self.lost: asyncio.Future[ServingError] = self._loop.create_future()
        self.reads = 0
        self._h2 = ngh2.Connection(ngh2.Role.CLIENT, ngh2.Configuration(auto_window_update=False))
        self._calls: dict[int, ClientCall] = {}
        self._buffer = memoryview(bytearray(256 << 10))
        self._is_writable = True
        self._flush_soon = once_a_turn(self._loop, self._flush)

    @classmethod
    async def open(cls, endpoint: Endpoint) -> Channel:
        _, channel = await asyncio.get_running_loop().create_connection(
            lambda: cls(endpoint), endpoint.host, endpoint.port, ssl=endpoint.tls
        )
        return channel

    @property
    def is_usable(self) -> bool:
        """False once Triton takes no new calls here, although it may still finish the open ones."""
        return not self.lost.done() and self._h2.can_send_request

    @property
    def is_idle(self) -> bool:
        return not self._calls

    async def ask(self, method: str, **fields: Any) -> Message:
        """Calls a unary method by name, as in `ask("ModelReady", name="m")`."""
        call = _ControlCall(self)
        request = getattr(service_pb, f"{method}Request")(**fields).SerializeToString()
        self.start(call, self.endpoint.headers(method), [request])
        try:
            return getattr(service_pb, f"{method}Response").FromString(await call.answer)
        finally:
            self.cancel(call)

    def start(
        self, call: ClientCall, headers: Headers, parts: list[Bytes], *, last: bool = True
    ) -> None:
        message = _framed(parts)
        if self.lost.done():
            raise self.lost.result()
        try:
            call.stream = self._h2.send_request(headers)
        except ngh2.NGH2Error:
            raise self.endpoint.unavailable("it is closing the connection") from None
        self._calls[call.stream] = call
        self._write(call, message, last)

    def send(self, call: ClientCall, parts: list[Bytes]) -> None:
        self._write(call, _framed(parts), False)

    def half_close(self, call: ClientCall) -> None:
        self._write(call, [b""], True)

    def cancel(self, call: ClientCall, error: ServingError | None = None) -> None:
        if stream := call.stream:
            try:
                self._h2.reset_stream(stream)
            except ngh2.NGH2Error:
                pass  # the stream has ended, and its event is still to be handled
            self._flush_soon()
            error = error or ServingError("Request was cancelled", Code.CANCELLED)
            self._end(stream, error, by_triton=False)

    def resume(self, call: ClientCall) -> None:
        """Lets Triton send again on a call that paused itself by setting `held` to 0."""
        held, call.held = call.held, None
        if held and not self.lost.done():
            self._acknowledge(held, call.stream)
            self._flush_soon()

    def close(self, reason: str) -> None:
        if not self.lost.done():
            self.lost.set_result(error := self.endpoint.unavailable(reason))
            self._transport.abort()
            for stream in list(self._calls):
                self._end(stream, error, by_triton=False)

    # The transport's side.

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)
        self._h2.initiate_connection(_SETTINGS)
        self._h2.set_local_window_size(_CONNECTION_WINDOW_BYTES)
        self._flush_soon()

    def connection_lost(self, exc: Exception | None) -> None:
        self.close(f"the connection was lost{f': {exc}' if exc else ''}")

    def pause_writing(self) -> None:
        self._is_writable = False

    def resume_writing(self) -> None:
        self._is_writable = True
        self._flush_soon()

    def get_buffer(self, sizehint: int) -> memoryview:
        return self._buffer

    def buffer_updated(self, nbytes: int) -> None:
        self.reads += 1
        try:
            self._h2.receive_data(self._buffer[:nbytes])
        except ngh2.NGH2Error as error:
            return self.close(f"it does not speak gRPC ({error})")
        self._handle_events()
        return self._flush_soon()

    def _handle_events(self) -> None:
        event: Any
        for event in self._h2.events():
            kind = type(event)
            if kind is ngh2.DataReceived:
                self._on_data(event.stream_id, event.data)
            elif kind is ngh2.TrailersReceived or (
                kind is ngh2.ResponseReceived and event.end_stream
            ):
                self._on_status(event.stream_id, dict(event.headers))
            elif kind is ngh2.StreamClosed or kind is ngh2.StreamReset:
                if event.stream_id in self._calls:
                    error = self.endpoint.unavailable("it dropped the call")
                    self._end(event.stream_id, error, by_triton=False)
            elif kind is ngh2.ConnectionClosed:
                self.close("it closed the connection, or this is not its gRPC port")

    def _on_data(self, stream: int, data: bytes) -> None:
        call = self._calls.get(stream)
        if call is not None and call.held is not None:
            call.held += len(data)
        else:
            self._acknowledge(len(data), stream)
        if call is not None:
            try:
                call.receive(data)
            except Exception as error:
                self.cancel(call, as_serving_error(error))

    def _on_status(self, stream: int, fields: dict[bytes, bytes]) -> None:
        status, error = fields.get(b"grpc-status"), None
        if status is None:
            error = self.endpoint.unavailable("its answer is not gRPC")
        elif status != b"0":
            message = unquote(fields.get(b"grpc-message", b"").decode(errors="replace"))
            error = ServingError(message, _CODES.get(status, Code.UNKNOWN))
        self._end(stream, error, by_triton=status is not None)

    def _end(self, stream: int, error: ServingError | None, *, by_triton: bool) -> None:
        if call := self._calls.pop(stream, None):
            self.resume(call)
            call.stream, call.message = 0, None
            call.on_end(error, by_triton=by_triton)

    def _acknowledge(self, size: int, stream: int) -> None:
        try:
            self._h2.acknowledge_received_data(size, stream)
        except ngh2.NGH2Error:
            pass  # the connection is closing

    def _write(self, call: ClientCall, parts: Sequence[Bytes], last: bool) -> None:
        try:
            for part in parts[:-1]:
                self._h2.send_data(call.stream, part)
            self._h2.send_data(call.stream, parts[-1], end_stream=last)
        except ngh2.NGH2Error:
            return  # the stream has ended, and the event that says why is still to be handled
        self._flush_soon()

    def _flush(self) -> None:
        if not self._is_writable or self.lost.done() or self._transport.is_closing():
            return None
        try:
            data = self._h2.data_to_send(_PIECE_BYTES)
        except ngh2.NGH2Error as error:
            return self.close(str(error))
        if data:
            self._transport.write(data)
            self._handle_events()
        return self._flush_soon() if len(data) >= _PIECE_BYTES else None


def _framed(parts: list[Bytes]) -> list[Bytes]:
    size = sum(map(len, parts))
    if size > MAX_MESSAGE_BYTES:
        message = f"a request of {size} bytes to Triton is over gRPC's limit of 2 GiB"
        raise ServingError(message, Code.TOO_LARGE)
    parts = [_PREFIX.pack(False, size), *parts]
    return [b"".join(parts)] if size <= _PIECE_BYTES else [part for part in parts if part]
