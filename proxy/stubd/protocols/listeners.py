"""The listening sockets, and the connections' common clock."""

from __future__ import annotations

import asyncio
import os
import socket
import ssl
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path

from stubd.errors import ServingError
from stubd.log import log
from stubd.protocols.frontend import Frontend
from stubd.protocols.grpc.connection import GrpcConnection
from stubd.protocols.http import routes
from stubd.protocols.http.connection import HttpConnection, Router

_BACKLOG = 4096
_SECONDS_TO_FLUSH = 2.0
# A peer that has vanished is noticed in two minutes. The kernel's default is over two hours.
_KEEPALIVE = {socket.TCP_KEEPIDLE: 60, socket.TCP_KEEPINTVL: 10, socket.TCP_KEEPCNT: 6}

Factory = Callable[[], asyncio.BaseProtocol]


class Listeners:
    def __init__(self, frontend: Frontend) -> None:
        self.urls: dict[str, str] = {}  # by protocol
        self._frontend = frontend
        self._loop = frontend.services.loop
        self._servers: list[asyncio.Server] = []
        self._unix_socket: Path | None = None
        self._clock = self._loop.call_later(1, self._tick)

    async def open(self) -> None:
        frontend, settings = self._frontend, self._frontend.settings
        if settings.allow_http:
            api = partial(HttpConnection, frontend, Router(routes.find_api_route))
            await self._listen("http", api, settings.reuse_http_port, self._tls("http", "http/1.1"))
            if settings.http_unix_socket is not None:
                await self._listen_unix(api, settings.http_unix_socket)
        if settings.allow_grpc:
            rpc = partial(GrpcConnection, frontend)
            await self._listen("grpc", rpc, settings.reuse_grpc_port, self._tls("grpc", "h2"))
        if settings.allow_metrics:
            metrics = partial(HttpConnection, frontend, Router(routes.find_metrics_route))
            await self._listen("metrics", metrics, False, None)

        for name, url in self.urls.items():
            log.info(f"listening for {name} on {url}")

    async def close(self) -> None:
        """Lets each connection send what it still has."""
        self._clock.cancel()
        for server in self._servers:
            server.close()
        if self._unix_socket is not None:
            self._unix_socket.unlink(missing_ok=True)
        connections = self._frontend.connections
        for connection in list(connections):
            connection.wind_down()
        deadline = self._loop.time() + _SECONDS_TO_FLUSH
        while connections and self._loop.time() < deadline:
            await asyncio.sleep(0.005)
        for connection in list(connections):
            connection.abort()
        self._frontend.converter.stop()

    async def _listen(
        self, name: str, factory: Factory, reuse: bool, tls: ssl.SSLContext | None
    ) -> None:
        settings = self._frontend.settings
        host, port = (
            getattr(settings, f"{name}_address").strip("[]"),
            getattr(settings, f"{name}_port"),
        )
        try:
            family, _, _, _, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
            listener = socket.create_server(
                address[:2], family=family, reuse_port=reuse, dualstack_ipv6=host == "::"
            )
        except OSError as error:
            reason = os.strerror(error.errno) if error.errno and error.errno > 0 else error.strerror
            raise ServingError(
                f"cannot listen on {host}:{port}: {reason}. Choose another with --{name}-port or "
                f"--{name}-address."
            ) from None
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)  # connections inherit these
        for option, value in _KEEPALIVE.items():
            listener.setsockopt(socket.IPPROTO_TCP, option, value)
        self._servers.append(
            await self._loop.create_server(factory, sock=listener, backlog=_BACKLOG, ssl=tls)
        )
        scheme = "" if name == "grpc" else "https://" if tls else "http://"
        self.urls[name] = (
            f"{scheme}{f'[{host}]' if ':' in host else host}:{listener.getsockname()[1]}"
        )

    async def _listen_unix(self, factory: Factory, path: Path) -> None:
        listener = socket.socket(socket.AF_UNIX)
        try:
            with socket.socket(socket.AF_UNIX) as probe, suppress(FileNotFoundError):
                try:
                    probe.connect(str(path))
                except ConnectionRefusedError:
                    if path.is_socket():
                        path.unlink()  # left by a server that was killed
            os.fchmod(listener.fileno(), 0o660)  # the file takes this mode, less the umask
            listener.bind(str(path))
        except OSError as error:
            listener.close()
            raise ServingError(f"cannot listen on {path}: {error.strerror or error}") from None
        self._unix_socket = path
        self._servers.append(
            await self._loop.create_unix_server(factory, sock=listener, backlog=_BACKLOG)
        )
        self.urls["http (unix)"] = str(path)

    def _tls(self, name: str, protocol: str) -> ssl.SSLContext | None:
        def setting(suffix: str) -> str:
            return str(getattr(self._frontend.settings, f"{name}_{suffix}") or "")

        if not setting("use_ssl"):
            return None
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        context.set_alpn_protocols([protocol])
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

    def _tick(self) -> None:
        self._clock = self._loop.call_later(1, self._tick)
        for connection in list(self._frontend.connections):
            connection.look()
