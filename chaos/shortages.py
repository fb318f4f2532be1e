"""Leaves the proxy or a front end short of descriptors or of address space, for a moment."""

import random
import socket
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager, suppress

import psutil

from chaos.checks import Row
from chaos.clients import HttpClient
from chaos.load import ask_for_copies
from chaos.rounds import Rounds
from chaos.server import Server

_SECONDS, _SECONDS_TO_RECOVER = 0.4, 0.3
_IDLE_CONNECTIONS = 150
_FEWEST_DESCRIPTORS = 16
_MB = 1 << 20


class Shortages:
    def __init__(self, server: Server, rounds: Rounds, seed: int) -> None:
        self._server = server
        self._rounds = rounds
        self._random = random.Random(seed)
        self._count = 0
        self._victim = server.proxy

    def disturb(self) -> None:
        kinds = [self._few_descriptors, self._little_address_space, self._idle_connections]
        for kind in self._random.sample(kinds, len(kinds)):
            self._server.require_running()
            self._victim = self._random.choice([self._server.proxy, *self._server.front_ends()])
            with suppress(psutil.NoSuchProcess):
                kind()
            self._count += 1
            time.sleep(_SECONDS_TO_RECOVER)

    def end(self) -> None:
        pass

    def rows(self) -> list[Row]:
        return [Row("limits lowered", str(self._count), "1 or more", not self._count)]

    def _few_descriptors(self) -> None:
        most = max(self._victim.num_fds() + self._random.randint(-60, 5), _FEWEST_DESCRIPTORS)
        with self._limited(psutil.RLIMIT_NOFILE, most):
            time.sleep(_SECONDS)

    def _little_address_space(self) -> None:
        most = self._victim.memory_info().vms + self._random.randint(2, 16) * _MB
        with self._limited(psutil.RLIMIT_AS, most):
            time.sleep(_SECONDS)

    def _idle_connections(self) -> None:
        server = self._server
        most = self._victim.num_fds() + _IDLE_CONNECTIONS // 3
        with self._limited(psutil.RLIMIT_NOFILE, most), ExitStack() as connections:
            for _ in range(_IDLE_CONNECTIONS):
                port = self._random.choice([server.http_port, server.grpc_port])
                connection = connections.enter_context(socket.socket())
                connection.setblocking(False)
                connection.connect_ex(("127.0.0.1", port))
            time.sleep(_SECONDS)

    @contextmanager
    def _limited(self, resource: int, most: int) -> Iterator[None]:
        victim = self._victim
        usual = victim.rlimit(resource)
        with closing(HttpClient(self._server.http_port)) as client, ThreadPoolExecutor(1) as pool:
            client.call("GET", "/v2/health/live")  # connected before the shortage
            victim.rlimit(resource, (most, usual[1]))
            try:
                # Larger than any answer of the load, so the proxy has no mapping for it yet.
                model = self._random.choice(["plain", "spared", "batched"])
                large = pool.submit(ask_for_copies, client, model, self._random.randint(2, 40))
                yield
            finally:
                victim.rlimit(resource, usual)
                self._restore_inherited(resource, most, usual)
        self._rounds.outcomes.append(large.result())

    def _restore_inherited(self, resource: int, most: int, usual: tuple[int, int]) -> None:
        for child in self._server.proxy.children(recursive=True):
            with suppress(psutil.NoSuchProcess):
                if child.rlimit(resource)[0] == most:
                    child.rlimit(resource, usual)
