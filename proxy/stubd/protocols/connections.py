"""The client connections of one process: making them, their clock, and the drain at exit."""

from __future__ import annotations

import asyncio
import socket
from collections.abc import Callable
from contextlib import suppress
from functools import cache, partial

from stubd.base.errors import shutting_down
from stubd.base.tasks import spawn
from stubd.protocols.connection import ClientConnection
from stubd.protocols.frontend import Frontend
from stubd.protocols.grpc.connection import GrpcConnection
from stubd.protocols.http import routes
from stubd.protocols.http.connection import HttpConnection
from stubd.protocols.http.reading import Router
from stubd.protocols.sockets import waiting_clients
from stubd.protocols.tls import TlsLayer, tls_context

BACKLOG = 4096
_MORE_ACCEPTS_A_TURN = 12  # few, since each holds a descriptor before any limit is checked
_SECONDS_TO_FLUSH = 1.0


class Connections:
    """Serves clients in this process. A `port` is "http", "http (unix)", "grpc" or "metrics"."""

    def __init__(self, frontend: Frontend) -> None:
        self._frontend = frontend
        self._loop = frontend.loop
        self._tls = cache(partial(tls_context, frontend.settings))
        self._takes_inference = True
        self._api_routers = {
            infers: Router(partial(routes.find_api_route, infers=infers))
            for infers in (True, False)
        }
        self._metrics_router = Router(routes.find_metrics_route)
        self._clock = self._loop.call_later(1, self._tick)
        for port in "http", "grpc":  # now, as the files may be gone when a client comes
            if getattr(frontend.settings, f"allow_{port}"):
                self._tls(port)

    async def accept_from(self, listener: socket.socket, port: str) -> Callable[[], None]:
        is_unix = listener.family == socket.AF_UNIX
        create = self._loop.create_unix_server if is_unix else self._loop.create_server

        def on_accepted() -> asyncio.BaseProtocol:
            # libuv accepts one client a turn, and a busy server has few turns.
            for client in waiting_clients(listener, _MORE_ACCEPTS_A_TURN):
                spawn(self.serve(client, port, self._takes_inference))
            return self._connect(port)

        return (await create(on_accepted, sock=listener, backlog=BACKLOG)).close

    async def serve(
        self, client: socket.socket, port: str, takes_inference: bool | None = None
    ) -> None:
        """`takes_inference` is what held when the client was accepted, if that was elsewhere."""
        try:
            connect = partial(self._connect, port, takes_inference)
            await self._loop.connect_accepted_socket(connect, client)
        except OSError:  # the client has gone
            client.close()

    def begin_drain(self, patience: float, takes_inference: bool) -> None:
        self._takes_inference = takes_inference
        self._frontend.begin_drain(patience)

    async def wait_for_clients(self) -> None:
        await asyncio.sleep(0)  # a connection is made one turn after it is accepted
        clients = list(self._frontend.admission.admitted)

        def have_left() -> bool:
            while clients and clients[-1].is_lost:
                clients.pop()
            return not clients

        await self._frontend.departures.until(have_left)

    def refuse_requests(self) -> None:
        self._frontend.is_closed = True

    async def close(self) -> None:
        frontend = self._frontend
        self._clock.cancel()
        for connection in frontend.admission.everyone():
            connection.end_requests(shutting_down())
            connection.close_if_idle()
        with suppress(asyncio.TimeoutError):
            await asyncio.wait_for(self.wait_for_clients(), _SECONDS_TO_FLUSH)
        for connection in frontend.admission.everyone():
            connection.abort()
        frontend.converter.stop()

    def _connect(self, port: str, takes_inference: bool | None = None) -> asyncio.BaseProtocol:
        connect: Callable[[], ClientConnection]
        if port == "grpc":
            connect = partial(GrpcConnection, self._frontend)
        elif port == "metrics":
            connect = partial(HttpConnection, self._frontend, self._metrics_router)
        else:
            infers = self._takes_inference if takes_inference is None else takes_inference
            connect = partial(HttpConnection, self._frontend, self._api_routers[infers])
        tls = self._tls(port)
        return TlsLayer(tls, connect) if tls else connect()

    def _tick(self) -> None:
        self._clock = self._loop.call_later(1, self._tick)
        self._frontend.tick()
