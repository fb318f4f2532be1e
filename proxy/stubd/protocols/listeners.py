"""The server's ports, from their opening to the drain at exit, and the connections' clock."""

from __future__ import annotations

import asyncio
import errno
import os
import socket
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from stubd.base.errors import ServingError, shutting_down
from stubd.base.log import log
from stubd.base.tasks import spawn
from stubd.protocols import sockets
from stubd.protocols.connection import ClientConnection
from stubd.protocols.frontend import Frontend
from stubd.protocols.grpc.connection import GrpcConnection
from stubd.protocols.http import routes
from stubd.protocols.http.connection import HttpConnection
from stubd.protocols.http.reading import Router
from stubd.protocols.tls import TlsLayer, tls_context

_BACKLOG = 4096
_SECONDS_TO_FLUSH = 1.0
_DEADLINE_CHECK_SECONDS = 0.1  # the deadline of a drain may move
_RETRY_SECONDS = 0.25
# How long a stopping server waits for another request on an idle connection. Where another server
# has the same port, no request need fail, so the wait is worth more.
_PATIENCE_SECONDS, _SHARED_PATIENCE_SECONDS = 0.5, 5.0
_ALPN = {"http": "http/1.1", "grpc": "h2"}

Factory = Callable[[], asyncio.BaseProtocol]


@dataclass
class _Port:
    name: str
    socket: socket.socket
    factory: Factory
    url: str
    is_shared: bool = False
    server: asyncio.Server | None = None  # once it listens


class Listeners:
    def __init__(self, frontend: Frontend) -> None:
        self.urls: dict[str, str] = {}  # by protocol
        self._frontend = frontend
        self._settings = settings = frontend.settings
        self._loop = frontend.loop
        self._router = Router(routes.find_api_route)
        self._ports: list[_Port] = []
        self._shares_http = settings.allow_http and settings.reuse_http_port
        self._shares_any = self._shares_http or (settings.allow_grpc and settings.reuse_grpc_port)
        self._unix_socket: tuple[Path, int] | None = None  # and its inode
        self._metrics_retry: asyncio.Task[None] | None = None
        self._clock = self._loop.call_later(1, self._tick)

    # Opening.

    async def open(self) -> None:
        """Takes every port, and listens on those that no other server may share."""
        settings = self._settings
        if settings.allow_http:
            await self._open_port("http", self._connect_http, shared=settings.reuse_http_port)
            if not self._shares_http:
                await self._open_unix_socket()
        if settings.allow_grpc:
            connect = partial(GrpcConnection, self._frontend)
            await self._open_port("grpc", connect, shared=settings.reuse_grpc_port)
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

    def _connect_http(self) -> ClientConnection:
        return HttpConnection(self._frontend, self._router)

    async def _open_port(
        self, name: str, connect: Callable[[], ClientConnection], *, shared: bool = False
    ) -> None:
        host = getattr(self._settings, f"{name}_address").strip("[]")
        number = getattr(self._settings, f"{name}_port")
        tls = tls_context(self._settings, name, _ALPN[name]) if name in _ALPN else None
        try:
            listener = sockets.bind_port(host, number, shared=shared)
        except OSError as error:
            raise _cannot_listen(name, f"{host}:{number}", error) from error
        scheme = "" if name == "grpc" else "https://" if tls else "http://"
        url = f"{scheme}{f'[{host}]' if ':' in host else host}:{listener.getsockname()[1]}"
        factory: Factory = partial(TlsLayer, tls, connect) if tls else connect
        self._ports.append(port := _Port(name, listener, factory, url, shared))
        if not shared:
            await self._listen(port)

    async def _listen(self, port: _Port) -> None:
        try:
            port.socket.listen(_BACKLOG)
        except OSError as error:
            raise _cannot_listen(port.name, port.url, error) from error
        is_unix = port.socket.family == socket.AF_UNIX
        create = self._loop.create_unix_server if is_unix else self._loop.create_server
        port.server = await create(port.factory, sock=port.socket, backlog=_BACKLOG)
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
        port = _Port("http (unix)", listener, self._connect_http, str(path), self._shares_http)
        self._ports.append(port)
        await self._listen(port)

    async def _open_metrics(self) -> bool:
        """Opens the metrics port. It is never shared: scrapes would mix two servers' counters.

        False means that the server which this one is to replace may still have it.
        """
        connect = partial(HttpConnection, self._frontend, Router(routes.find_metrics_route))
        try:
            await self._open_port("metrics", connect)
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
        frontend, began = self._frontend, self._loop.time()
        if self._metrics_retry is not None:
            self._metrics_retry.cancel()
        frontend.begin_drain(_SHARED_PATIENCE_SECONDS if self._shares_any else _PATIENCE_SECONDS)
        if not self._shares_http:
            self._router = Router(partial(routes.find_api_route, infers=False))
        await asyncio.gather(*map(self._give_up, filter(self._closes_first, self._ports)))
        await asyncio.sleep(0)  # a connection is made one turn after it is accepted
        try:
            # A second Ctrl-C sets the timeout to 0.
            return await self._wait_for_clients(lambda: began + self._settings.exit_timeout_secs)
        finally:
            frontend.is_closed = True

    async def close(self) -> None:
        """Tells the clients that are left, and gives them a moment to read it."""
        frontend = self._frontend
        self._clock.cancel()
        for port in self._ports:
            self._close_port(port)
        for connection in frontend.admission.everyone():
            connection.end_requests(shutting_down())
            connection.close_if_idle()
        deadline = self._loop.time() + _SECONDS_TO_FLUSH
        await self._wait_for_clients(lambda: deadline)
        for connection in frontend.admission.everyone():
            connection.abort()
        frontend.converter.stop()

    def _closes_first(self, port: _Port) -> bool:
        is_wanted = port.name == "metrics" and self._shares_any  # by the next server
        return port.is_shared or port.name == "grpc" or is_wanted

    async def _give_up(self, port: _Port) -> None:
        """Stops listening, and serves the clients that the kernel had already let in."""
        is_shared_tcp = port.is_shared and port.socket.family != socket.AF_UNIX
        if is_shared_tcp and port.server and (seconds := sockets.stop_handshakes(port.socket)):
            await asyncio.sleep(seconds)
        clients = list(sockets.waiting_clients(port.socket, _BACKLOG))
        self._close_port(port)
        for client in clients:
            with suppress(OSError):  # the client has gone
                await self._loop.connect_accepted_socket(port.factory, client)

    def _close_port(self, port: _Port) -> None:
        if port.socket.family == socket.AF_UNIX and self._unix_socket is not None:
            (path, inode), self._unix_socket = self._unix_socket, None
            with suppress(FileNotFoundError):
                if path.stat().st_ino == inode:  # no other server has taken it over
                    path.unlink()
        if port.server is not None:
            port.server.close()
        port.socket.close()

    async def _wait_for_clients(self, deadline: Callable[[], float]) -> bool:
        clients = list(self._frontend.admission.admitted)

        def have_left() -> bool:
            while clients and clients[-1].is_lost:
                clients.pop()
            return not clients

        while not have_left() and (seconds := deadline() - self._loop.time()) > 0:
            await self._frontend.departures.until(have_left, min(seconds, _DEADLINE_CHECK_SECONDS))
        return have_left()

    def _tick(self) -> None:
        self._clock = self._loop.call_later(1, self._tick)
        self._frontend.tick()


def _cannot_listen(name: str, address: str, error: OSError) -> ServingError:
    reason = os.strerror(error.errno) if error.errno and error.errno > 0 else error.strerror
    return ServingError(
        f"cannot listen on {address}: {reason}. Choose another with --{name}-port or "
        f"--{name}-address."
    )
