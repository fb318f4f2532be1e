"""Has a template or a parent stub fork a process, and adopts that process.

The fork takes tens of milliseconds for each gigabyte of the parent's, so the event loop goes on
meanwhile. The other end is `fork_stub` in stubd_stub/template.py.
"""

from __future__ import annotations

import asyncio
import ctypes
import os
import signal
import socket
import threading
from collections.abc import Callable
from contextlib import suppress

from stubd.base.errors import StubDied
from stubd_shm import linux
from stubd_shm.launch import Launch

_SECONDS_TO_FORK = 30.0
_SET_CHILD_SUBREAPER, _GET_CHILD_SUBREAPER = 36, 37


class Blank:
    """A new child of the proxy that waits to be told which stub it is. Launch it or discard it."""

    def __init__(self, pid: int, channel: socket.socket) -> None:
        self.pid = pid
        self._channel = channel

    def launch(self, launch: Launch) -> None:
        """From here on, whoever called this must reap the process."""
        with suppress(ConnectionError):  # it has died, which its pidfd will tell
            launch.send(self._channel)
        self._channel.close()

    def discard(self) -> None:
        """Ends the process, unless it has been launched."""
        if self._channel.fileno() >= 0:
            self._channel.close()
            with suppress(ProcessLookupError, ChildProcessError):
                os.kill(self.pid, signal.SIGKILL)
                os.waitpid(self.pid, 0)


class BlankSource:
    """A process that forks on request, one at a time."""

    def __init__(self, ask: Callable[[int], object], failure: Callable[[], StubDied]) -> None:
        """`ask` sends the process a socket's descriptor. `failure` says why no answer came."""
        self._ask = ask
        self._failure = failure
        self._turn = asyncio.Lock()

    async def fork(self) -> Blank:
        async with self._turn:
            forking = asyncio.ensure_future(self._fork())
            try:
                return await asyncio.shield(forking)
            except asyncio.CancelledError:
                forking.add_done_callback(_discard_result)
                raise

    async def _fork(self) -> Blank:
        ours, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        ours.setblocking(False)
        try:
            with _adopting_orphans:
                with theirs:
                    self._ask(theirs.fileno())
                if not (answer := await _receive(ours)):
                    raise self._failure()
                if not answer.isdigit():
                    raise OSError(f"fork: {answer.decode()}")
                await _receive(ours)  # its first parent has exited, or it has died itself
        except BaseException as error:
            ours.close()
            if isinstance(error, ConnectionError | asyncio.TimeoutError):
                raise self._failure() from None
            raise
        return Blank(int(answer), ours)


async def _receive(channel: socket.socket) -> bytes:
    receiving = asyncio.get_running_loop().sock_recv(channel, 256)
    return await asyncio.wait_for(receiving, _SECONDS_TO_FORK)


def _discard_result(forking: asyncio.Future[Blank]) -> None:
    if not forking.cancelled() and forking.exception() is None:
        forking.result().discard()


class _AdoptingOrphans:
    """Makes the proxy a subreaper briefly. A lasting one would have to reap models' orphans."""

    def __init__(self) -> None:
        self._lock = threading.Lock()  # a program may run several servers, each on its own thread
        self._forks = 0  # under way
        self._before = ctypes.c_int()

    def __enter__(self) -> None:
        with self._lock:
            if not self._forks:
                linux.libc.prctl(_GET_CHILD_SUBREAPER, ctypes.byref(self._before), 0, 0, 0)
                linux.libc.prctl(_SET_CHILD_SUBREAPER, ctypes.c_ulong(1), 0, 0, 0)
            self._forks += 1

    def __exit__(self, *_: object) -> None:
        with self._lock:
            self._forks -= 1
            if not self._forks:
                linux.libc.prctl(_SET_CHILD_SUBREAPER, ctypes.c_ulong(self._before.value), 0, 0, 0)


_adopting_orphans = _AdoptingOrphans()
