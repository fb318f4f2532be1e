"""The life of a client's connection, whatever its protocol: admission, stalls and closing."""

from __future__ import annotations

import asyncio
import fcntl
import sys
import termios
from typing import cast

from stubd.base.errors import ServingError
from stubd.base.faults import as_serving_error
from stubd.protocols.frontend import Frontend

_LINGER_SECONDS = 5
_UNACKNOWLEDGED, _UNREAD = termios.TIOCOUTQ, termios.FIONREAD  # SIOCOUTQ and SIOCINQ of tcp(7)


class WriteWatch:
    """Tells a slow reader from one that has stopped."""

    def __init__(self) -> None:
        self._taken = self._seconds = 0

    def seconds_stalled(self, written: int, unsent: int) -> int:
        """Call this once a second, with the bytes written so far and those still waiting.

        The backlog alone would not do: it also grows while a reader is merely the slower one.
        """
        taken = written - unsent
        self._seconds = self._seconds + 1 if unsent and taken == self._taken else 0
        self._taken = taken
        return self._seconds


class ClientConnection(asyncio.BufferedProtocol):
    transport: asyncio.Transport

    def __init__(self, frontend: Frontend) -> None:
        self.frontend = frontend
        self.descriptor = -1
        self.is_lost = False
        self._idle = frontend.admission.idle
        self._write_watch = WriteWatch()
        self._written = self._quiet_seconds = 0
        self._is_over = False  # nothing more is to be parsed or written

    # For each protocol to define.

    def get_buffer(self, sizehint: int) -> memoryview:
        raise NotImplementedError

    def is_busy(self) -> bool:
        """Whether any part of a request has been read and not yet answered."""
        raise NotImplementedError

    def refuse(self, reason: str) -> None:
        """Tells the client that there is no room for its connection."""
        raise NotImplementedError

    def wind_down(self, patience: float) -> None:
        """Asks the client to leave. For `patience` seconds it may still begin a request."""
        raise NotImplementedError

    def end_requests(self, error: ServingError) -> None:
        """Ends every request on this connection with the error, as far as that can be said."""
        raise NotImplementedError

    def _check_stalled_requests(self) -> None:
        raise NotImplementedError

    def _announce_close(self) -> None:
        pass

    # From the event loop.

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = cast(asyncio.Transport, transport)
        try:
            if (socket := transport.get_extra_info("socket")) is not None:
                self.descriptor = socket.fileno()
            if reason := self.frontend.admission.admit(self):
                self.refuse(reason)
            elif self.frontend.patience is not None:
                self.wind_down(self.frontend.patience)
        except Exception as error:
            self.abort_for_fault(error)

    def connection_lost(self, exc: Exception | None) -> None:
        self.is_lost = self._is_over = True
        self.frontend.admission.forget(self)
        if self.frontend.departures.waiters:
            self.frontend.departures.notify()

    def check_stalled(self) -> None:
        """Called once a second, to give up on a peer that has stalled."""
        if self.is_lost:
            return
        try:
            self._quiet_seconds += 1
            if self._seconds_stalled() > self.frontend.settings.stream_stall_seconds or (
                self._is_over and self._quiet_seconds > _LINGER_SECONDS
            ):
                self.abort()
            elif not self._is_over:
                self._check_stalled_requests()
            if self not in self._idle and not self.is_busy():
                self._idle[self] = None  # a search met it while its answer was on the way
        except Exception as error:
            self.abort_for_fault(error)

    def _seconds_stalled(self) -> int:
        unsent = self.transport.get_write_buffer_size()
        if not unsent and not self._is_over:
            return self._write_watch.seconds_stalled(self._written, 0)
        # The kernel takes more only when megabytes have left. Its own count moves sooner.
        unsent += self._in_kernel(_UNACKNOWLEDGED)
        if unsent and self._is_over:
            self._quiet_seconds = 0
        return self._write_watch.seconds_stalled(self._written, unsent)

    # Closing.

    def is_idle(self) -> bool:
        return not (
            self.is_lost
            or self.is_busy()
            or self.transport.get_write_buffer_size()
            or self._in_kernel(_UNACKNOWLEDGED)
            or self._in_kernel(_UNREAD)
        )

    def close_if_idle(self) -> None:
        if self.is_idle():
            self.frontend.admission.forget(self)
            if not self._is_over:
                self._announce_close()
            self._is_over = True
            self.transport.close()

    def abort(self) -> None:
        self._is_over = True
        self.transport.abort()

    def abort_for_fault(self, error: Exception) -> None:
        """Aborts after a fault of the server's own, which may have left a message half written."""
        self.abort()
        as_serving_error(error)  # it logs a bug

    def _close_when_sent(self) -> None:
        """Ends our side, and drops what the client sends until it ends its own.

        A socket that is closed answers any byte with a reset, which discards what is on the way.
        """
        self._is_over, self._quiet_seconds = True, 0
        self.transport.resume_reading()
        self.transport.write_eof()
        self._idle[self] = None
        self._idle.move_to_end(self, last=False)

    def _in_kernel(self, queue: int) -> int:
        try:
            return int.from_bytes(fcntl.ioctl(self.descriptor, queue, bytes(4)), sys.byteorder)
        except (OSError, ValueError):  # the socket is closed, or this kernel does not tell
            return 0
