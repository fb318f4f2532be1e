"""TLS between a socket and a connection, which sees it as a transport like any other.

The event loop's own TLS does not do for large answers. It encrypts a whole answer in one turn,
does not report the bytes that wait for a slow client, and drops them 30 seconds after `close`.
"""

from __future__ import annotations

import asyncio
import ssl
from collections import deque
from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import Any, cast

from stubd.base.errors import ServingError
from stubd.base.settings import Settings
from stubd.protocols.connection import ClientConnection
from stubd.protocols.frontend import STALLED_REQUEST_SECONDS

_RECORD_BYTES = 16 << 10  # OpenSSL takes one record whole or not at all
_STEP_BYTES = 256 << 10
_ALPN = {"http": "http/1.1", "grpc": "h2"}

Bytes = bytes | bytearray | memoryview


def tls_context(settings: Settings, name: str) -> ssl.SSLContext | None:
    """The TLS settings of the port with this name, or None if it has no TLS."""

    def setting(suffix: str) -> str:
        return str(getattr(settings, f"{name}_{suffix}") or "")

    if name not in _ALPN or not setting("use_ssl"):
        return None
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.options |= ssl.OP_NO_RENEGOTIATION  # so a write never has to wait for a read
    context.set_alpn_protocols([_ALPN[name]])
    try:
        context.load_cert_chain(setting("server_cert"), setting("server_key"), password="")
        if setting("use_ssl_mutual"):
            context.verify_mode = ssl.CERT_REQUIRED
            context.load_verify_locations(setting("root_cert"))
    except OSError as error:
        raise ServingError(
            f"cannot use the files of --{name}-server-cert, --{name}-server-key and "
            f"--{name}-root-cert: {error}. They must be PEM, and the key unencrypted."
        ) from None
    return context


class TlsLayer(asyncio.BufferedProtocol, asyncio.Transport):
    _socket: asyncio.Transport
    _handshake_timer: asyncio.TimerHandle

    def __init__(self, context: ssl.SSLContext, connect: Callable[[], ClientConnection]) -> None:
        self._connection = connect()
        self._frontend = self._connection.frontend
        self._incoming, self._outgoing = ssl.MemoryBIO(), ssl.MemoryBIO()
        self._tls: Any = context.wrap_bio(self._incoming, self._outgoing, server_side=True)
        self._queue: deque[Bytes] = deque()  # not yet encrypted
        self._queued = 0
        self._is_established = self._is_reading_paused = False
        self._is_socket_full = self._is_writing_paused = False
        self._ending: Callable[[], None] | None = None  # to follow the queue
        self._has_ended = False
        self._is_clear = False  # nothing keeps a write from going out at once

    # From the socket.

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._socket = cast(asyncio.Transport, transport)
        loop = self._frontend.loop
        self._handshake_timer = loop.call_later(STALLED_REQUEST_SECONDS, self.abort)
        self._connection.connection_made(self)

    def connection_lost(self, exc: Exception | None) -> None:
        self._drop_queue()
        self._handshake_timer.cancel()
        self._connection.connection_lost(exc)

    def get_buffer(self, sizehint: int) -> memoryview:
        return self._frontend.read_buffer

    def buffer_updated(self, nbytes: int) -> None:
        if self._has_ended:
            self._connection.buffer_updated(0)  # it only needs to know that the client is there
        else:
            self._incoming.write(self._frontend.read_buffer[:nbytes])
            self._receive()

    def eof_received(self) -> bool:
        if self._has_ended or not self._connection.eof_received():
            self.close()
        return True

    def pause_writing(self) -> None:
        self._is_socket_full = True
        self._update_pause()

    def resume_writing(self) -> None:
        self._is_socket_full = False
        self._frontend.slicer.defer(self._send)

    # From the connection.

    def get_extra_info(self, name: str, default: Any = None) -> Any:
        return self._socket.get_extra_info(name, default)

    def get_write_buffer_size(self) -> int:
        """The bytes that wait for the client. Those queued during the handshake do not count."""
        return self._socket.get_write_buffer_size() + self._queued * self._is_established

    def pause_reading(self) -> None:
        self._is_reading_paused = True
        self._socket.pause_reading()

    def resume_reading(self) -> None:
        if self._is_reading_paused:
            self._is_reading_paused = False
            self._socket.resume_reading()
            self._frontend.loop.call_soon(self._receive)

    def write(self, data: Bytes) -> None:
        if self._is_clear and 0 < len(data) <= _RECORD_BYTES:  # it need not be queued
            try:
                self._tls.write(data)
                self._socket.write(self._outgoing.read())
            except ssl.SSLError:
                self.abort()
        else:
            self.writelines((data,))

    def writelines(self, list_of_data: Iterable[Bytes]) -> None:
        if self._ending is None and not self._has_ended:
            for data in list_of_data:
                if data:
                    self._queue.append(data)
                    self._queued += len(data)
            if not self._is_writing_paused:
                self._send()

    def write_eof(self) -> None:
        self._ending = self._ending or self._socket.write_eof
        self._send()

    def close(self) -> None:
        self._ending = self._socket.close
        if self._has_ended or not self._is_established:
            self._drop_queue()
            self._socket.close()
        else:
            self._send()

    def abort(self) -> None:
        self._drop_queue()
        self._socket.abort()

    # The work.

    def _receive(self) -> None:
        try:
            if not self._is_established and not self._has_ended:
                self._tls.do_handshake()
                self._is_established = True
                self._handshake_timer.cancel()
                self._send()
            while not self._is_reading_paused and not self._has_ended and self._decrypt():
                pass
        except ssl.SSLWantReadError:
            pass
        except ssl.SSLError:
            self._flush()  # the alert that says what was wrong
            self._drop_queue()
            self._socket.close()
        except Exception as error:
            self._connection.abort_for_fault(error)
        if self._outgoing.pending:
            self._flush()

    def _decrypt(self) -> bool:
        """Fills one of the connection's buffers. Says whether there may be more."""
        tls, buffer, filled, count = self._tls, self._connection.get_buffer(-1), 0, -1
        room = len(buffer)
        # Asking what is pending costs less than the exception of a read that finds nothing.
        try:
            while count and filled < room and (self._incoming.pending or tls.pending()):
                count = tls.read(room - filled, buffer[filled:] if filled else buffer)
                filled += count
        except ssl.SSLWantReadError:
            pass
        if filled:
            self._connection.buffer_updated(filled)
        if not count:
            self.eof_received()  # the client has sent close_notify
        return count != 0 and filled == room

    def _send(self) -> None:
        if self._has_ended or not self._is_established:
            return
        try:
            while self._queue and not self._is_socket_full:
                self._encrypt()
                if self._queue and not self._frontend.slicer.has_time():
                    self._frontend.slicer.defer(self._send)
                    break
            if self._ending is not None and not self._queue:
                with suppress(ssl.SSLError):  # it sends close_notify, and then wants the client's
                    self._tls.unwrap()
                self._flush()
                self._has_ended = True
                self._ending()
            self._update_pause()
        except ssl.SSLError:
            self.abort()
        except Exception as error:
            self._connection.abort_for_fault(error)

    def _encrypt(self) -> None:
        queue, room = self._queue, _STEP_BYTES
        while queue and room:
            data = queue.popleft()
            count = self._tls.write(data if len(data) <= room else memoryview(data)[:room])
            if count < len(data):
                queue.appendleft(memoryview(data)[count:])
            room -= count
        self._queued -= _STEP_BYTES - room
        self._flush()

    def _flush(self) -> None:
        if self._outgoing.pending and not self._has_ended and not self._socket.is_closing():
            self._socket.write(self._outgoing.read())

    def _update_pause(self) -> None:
        must_pause = self._is_socket_full or bool(self._queue)
        self._is_clear = self._is_established and not (must_pause or self._has_ended)
        if must_pause != self._is_writing_paused:
            self._is_writing_paused = must_pause
            if must_pause:
                self._connection.pause_writing()
            else:
                self._connection.resume_writing()

    def _drop_queue(self) -> None:
        self._has_ended, self._is_clear = True, False
        self._queue.clear()
        self._queued = 0
