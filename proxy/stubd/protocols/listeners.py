"""The server's ports, from their opening to the drain at exit."""

from __future__ import annotations

import asyncio
import errno
import os
import socket
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

from stubd.base.errors import ServingError
from stubd.base.log import log
from stubd.base.settings import Settings
from stubd.base.tasks import spawn
from stubd.protocols import sockets
from stubd.protocols.connections import BACKLOG
from stubd.protocols.tls import tls_context

_DEADLINE_CHECK_SECONDS = 0.1  # the deadline of a drain may move
_RETRY_SECONDS = 0.25
# How long a stopping server waits for another request on an idle connection. Where another server
# has the same port, no request need fail, so the wait is worth more.
_PATIENCE_SECONDS, _SHARED_PATIENCE_SECONDS = 0.5, 5.0


class Acceptor(Protocol):
    """Whatever serves the ports' clients: `Connections` in this process, or the front ends."""

    async def accept_from(self, listener: socket.socket, port: str) -> Callable[[], None]:
        """Serves the clients of a listening socket, until the returned function is called."""

    async def serve(self, client: socket.socket, port: str) -> None: ...

    def begin_drain(self, patience: float, takes_inference: bool) -> None:
        """Asks every client to leave. `takes_inference` is for those that connect from now on."""

    async def wait_for_clients(self) -> None:
        """Waits until the clients that have connected so far have left."""

    def refuse_requests(self) -> None: ...

    async def close(self) -> None:
        """Tells the clients that are left, and gives them a moment to read it."""


@dataclass
class _Port:
    name: str
    socket: socket.socket
    url: str
    is_shared: bool = False
    stop_accepting: Callable[[], None] | None = None  # once it listens


class Listeners:
    def __init__(self, settings: Settings, acceptor: Acceptor) -> None:
        self.urls: dict[str, str] = {}  # by protocol
        self._settings = settings
        self._acceptor = acceptor
        self._loop = asyncio.get_running_loop()
        self._ports: list[_Port] = []
        self._shares_http = settings.allow_http and settings.reuse_http_port
        self._shares_any = self._shares_http or (settings.allow_grpc and settings.reuse_grpc_port)
        self._unix_socket: tuple[Path, int] | None = None  # and its inode
        self._metrics_retry: asyncio.Task[None] | None = None

    # Opening.

    async def open(self) -> None:
        """Takes every port, and listens on those that no other server may share."""
        settings = self._settings
        if settings.allow_http:
            await self._open_port("http", shared=settings.reuse_http_port)
            if not self._shares_http:
                await self._open_unix_socket()
        if settings.allow_grpc:
            await self._open_port("grpc", shared=settings.reuse_grpc_port)
        if settings.allow_metrics and not await self._open_metrics():
            log.warning(
                f"port {settings.metrics_port} is in use, so metrics are not served until it is "
                "free. Servers that run side by side each need their own --metrics-port."
            )
            self._metrics_retry = spawn(self._open_metrics_later())

    async def join_shared_ports(self) -> None:
        """Listens on the shared ports, so the kernel gives this server its share of clients."""
        for port in self._ports:
            if port.is_shared:
                await self._listen(port)
        if self._shares_http:
            await self._open_unix_socket()

    async def _open_port(self, name: str, *, shared: bool = False) -> None:
        host = getattr(self._settings, f"{name}_address").strip("[]")
        number = getattr(self._settings, f"{name}_port")
        tls = tls_context(self._settings, name)
        try:
            listener = sockets.bind_port(host, number, shared=shared)
        except OSError as error:
            raise _cannot_listen(name, f"{host}:{number}", error) from error
        scheme = "" if name == "grpc" else "https://" if tls else "http://"
        url = f"{scheme}{f'[{host}]' if ':' in host else host}:{listener.getsockname()[1]}"
        self._ports.append(port := _Port(name, listener, url, shared))
        if not shared:
            await self._listen(port)

    async def _listen(self, port: _Port) -> None:
        try:
            port.socket.listen(BACKLOG)
        except OSError as error:
            raise _cannot_listen(port.name, port.url, error) from error
        port.stop_accepting = await self._acceptor.accept_from(port.socket, port.name)
        self.urls[port.name] = port.url
        log.info(f"listening for {port.name} on {port.url}")

    async def _open_unix_socket(self) -> None:
        if (path := self._settings.http_unix_socket) is None:
            return
        try:
            listener = sockets.listen_at_path(path, take_over=self._shares_http)
        except OSError as error:
            raise ServingError(f"cannot listen on {path}: {error.strerror or error}") from None
        self._unix_socket = path, path.stat().st_ino
        port = _Port("http (unix)", listener, str(path), self._shares_http)
        self._ports.append(port)
        await self._listen(port)

    async def _open_metrics(self) -> bool:
        """Opens the metrics port. It is never shared: scrapes would mix two servers' counters.

        False means that the server which this one is to replace may still have it.
        """
        try:
            await self._open_port("metrics")
        except ServingError as error:
            if self._shares_any and getattr(error.__cause__, "errno", 0) == errno.EADDRINUSE:
                return False
            raise
        return True

    async def _open_metrics_later(self) -> None:
        while not await self._open_metrics():
            await asyncio.sleep(_RETRY_SECONDS)

    # Closing.

    async def drain(self) -> bool:
        """Serves the clients that have connected until they leave. Says if they left in time.

        An HTTP port that is not shared stays open for probes, and refuses inference.
        """
        began = self._loop.time()
        if self._metrics_retry is not None:
            self._metrics_retry.cancel()
        patience = _SHARED_PATIENCE_SECONDS if self._shares_any else _PATIENCE_SECONDS
        self._acceptor.begin_drain(patience, takes_inference=self._shares_http)
        await asyncio.gather(*map(self._give_up, filter(self._closes_first, self._ports)))
        leaving = spawn(self._acceptor.wait_for_clients())
        try:
            await asyncio.wait([leaving], timeout=_DEADLINE_CHECK_SECONDS)
            # A second Ctrl-C sets the timeout to 0.
            while (
                not leaving.done() and self._loop.time() < began + self._settings.exit_timeout_secs
            ):
                await asyncio.wait([leaving], timeout=_DEADLINE_CHECK_SECONDS)
            return leaving.done()
        finally:
            leaving.cancel()
            self._acceptor.refuse_requests()

    async def close(self) -> None:
        for port in self._ports:
            self._close_port(port)
        await self._acceptor.close()

    def _closes_first(self, port: _Port) -> bool:
        is_wanted = port.name == "metrics" and self._shares_any  # by the next server
        return port.is_shared or port.name == "grpc" or is_wanted

    async def _give_up(self, port: _Port) -> None:
        """Stops listening, and serves the clients that the kernel had already let in."""
        is_shared_tcp = port.is_shared and port.socket.family != socket.AF_UNIX
        is_listening = port.stop_accepting is not None
        if is_shared_tcp and is_listening and (seconds := sockets.stop_handshakes(port.socket)):
            await asyncio.sleep(seconds)
        clients = list(sockets.waiting_clients(port.socket, BACKLOG))
        self._close_port(port)
        for client in clients:
            await self._acceptor.serve(client, port.name)

    def _close_port(self, port: _Port) -> None:
        if port.socket.family == socket.AF_UNIX and self._unix_socket is not None:
            (path, inode), self._unix_socket = self._unix_socket, None
            with suppress(FileNotFoundError):
                if path.stat().st_ino == inode:  # no other server has taken it over
                    path.unlink()
        if port.stop_accepting is not None:
            port.stop_accepting()
        port.socket.close()


def _cannot_listen(name: str, address: str, error: OSError) -> ServingError:
    reason = os.strerror(error.errno) if error.errno and error.errno > 0 else error.strerror
    return ServingError(
        f"cannot listen on {address}: {reason}. Choose another with --{name}-port or "
        f"--{name}-address."
    )
