"""A process that works for the proxy where the proxy itself must not stall or crash."""

from __future__ import annotations

import signal
import socket
import subprocess
import sys
from collections.abc import Callable
from contextlib import ExitStack


class HelperProcess:
    """Runs a module of stubd in a process, started at first need and again if it has died."""

    def __init__(
        self,
        module: str,
        kind: socket.SocketKind,
        reap: Callable[[subprocess.Popen[bytes]], object],
        *descriptors: int,
    ) -> None:
        """`reap` waits for a killed process. The module gets `descriptors` as its arguments."""
        self._command = [sys.executable, "-m", module, *map(str, descriptors)]
        self._kind, self._reap, self._descriptors = kind, reap, descriptors
        self._running: tuple[subprocess.Popen[bytes], socket.socket] | None = None

    @property
    def was_started(self) -> bool:
        return self._running is not None

    def channel(self) -> socket.socket:
        if self._running is not None and self._running[0].poll() is not None:
            self.stop()
        if self._running is None:
            ours, theirs = socket.socketpair(type=self._kind)
            with theirs, ExitStack() as on_failure:
                on_failure.enter_context(ours)
                process = subprocess.Popen(
                    self._command,
                    stdin=theirs.fileno(),
                    cwd="/",  # `-m` would import from the server's working directory
                    pass_fds=self._descriptors,
                    start_new_session=True,  # it ends when its socket does, not on Ctrl-C
                )
                on_failure.pop_all()
            self._running = process, ours
        return self._running[1]

    def stop(self) -> None:
        if self._running is not None:
            (process, channel), self._running = self._running, None
            process.kill()
            channel.close()
            self._reap(process)


def channel_to_proxy() -> socket.socket:
    """Returns the helper's end of its socket. Call this in the helper process."""
    signal.signal(signal.SIGTERM, signal.SIG_IGN)  # requests drain after a service is told to stop
    return socket.socket(fileno=0)
