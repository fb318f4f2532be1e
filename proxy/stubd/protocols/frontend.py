"""What the connections of all protocols share: the server behind them, and its limits."""

from __future__ import annotations

import asyncio
import hmac
import math
import re
import resource
import sys
from collections.abc import Iterable, Mapping
from typing import Protocol

from stubd.errors import ServingError, StillLoading
from stubd.inference.model import Model
from stubd.inference.request import Parameters
from stubd.protocols.compression import Declared, inflate
from stubd.protocols.converter import Converter
from stubd.protocols.precedents import Precedents
from stubd.protocols.regions import Regions
from stubd.services import Services
from stubd.settings import ApiKey
from stubd_shm.codes import Code

STALLED_REQUEST_SECONDS = 60
TENSOR_ALIGNMENT = 64
_SPARE_DESCRIPTORS = 32  # for refusals, and for a stub that has to be replaced


class Connection(Protocol):
    def look(self) -> None:
        """Called once a second, to give up on a peer that has stalled."""

    def wind_down(self) -> None:
        """Closes once nothing is under way."""

    def abort(self) -> None: ...


class Frontend:
    def __init__(self, services: Services) -> None:
        self.services = services
        self.settings = services.settings
        self.repository = services.repository
        self.regions = Regions(services)
        self.http_precedents, self.grpc_precedents = Precedents(), Precedents()
        self.converter = Converter(lambda size: self.body_buffer(size, 0))
        self.connections: set[Connection] = set()
        self.budget = services.budget
        self._inflating = asyncio.Semaphore(2)
        # Every read is copied out or parsed before the next, so one buffer serves all sockets.
        self.read_buffer = memoryview(bytearray(256 << 10))

    def admit(self, connection: Connection, transport: asyncio.BaseTransport) -> str | None:
        """Gives the reason, if the connection is to be refused."""
        self.connections.add(connection)
        if len(self.connections) > (most := self.settings.max_connections):
            return f"the server has {most} connections (--max-connections)"
        # The kernel gives out the lowest free number, so a high one means that few are left.
        most, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
        socket = transport.get_extra_info("socket")
        if socket is not None and socket.fileno() >= most - _SPARE_DESCRIPTORS:
            return f"the server is near its limit of {most} file descriptors (ulimit -n)"
        return None

    def model_to_run(self, name: str, version: str) -> Model:
        if self.repository.stopping:
            raise ServingError("the server is shutting down", Code.UNAVAILABLE)
        # Answers count too, and cannot be refused: small requests must not pile up more of them.
        if self.budget.used > self.budget.limit:
            self.budget.check_room(0)
        return self.repository.find(name, version)

    async def inflate(
        self, body: bytes | memoryview, encoding: bytes, limit: int, declared: Declared
    ) -> bytearray:
        """A few at a time, since what they will take is not known, or counted, until they end."""
        async with self._inflating:
            return await asyncio.to_thread(
                inflate, body, encoding, limit, declared, self.budget.check_room
            )

    def most_elements(self, model_name: str, version: str) -> int:
        """In any request that the model would accept: a compressed one may declare no more."""
        try:
            signature = self.repository.find(model_name, version).signature
        except ServingError as error:
            return sys.maxsize if isinstance(error, StillLoading) else 0
        total = sys.maxsize if signature.is_open else 0
        for spec in signature.inputs.values():
            shape = (signature.max_rows, *spec.shape[1:]) if signature.max_rows else spec.shape
            total += sys.maxsize if -1 in shape or spec.datatype == "BYTES" else math.prod(shape)
        return total

    def body_buffer(self, size: int, first_tensor: int) -> memoryview:
        """Heap memory for a body, placed so that the tensor at that offset is aligned.

        Pages are committed only as they are written, so a size that is a lie costs nothing.
        """
        padding = -first_tensor % TENSOR_ALIGNMENT
        try:
            return self.services.memory.allocator.allocate(padding + size).data[padding:]
        except MemoryError as error:
            raise ServingError(str(error), Code.OVERLOADED) from None


def check_key(key: ApiKey | None, headers: Mapping[bytes, bytes], prefix: str = "") -> None:
    """`headers` has names in lower case."""
    if key is not None:
        name = prefix + key.header
        if not hmac.compare_digest(headers.get(name.lower().encode(), b""), key.value.encode()):
            subject = "protocol" if prefix else "API"
            raise ServingError(
                f"This {subject} is restricted, expecting header '{name}'", Code.FORBIDDEN
            )


def forwarded(headers: Iterable[tuple[bytes, bytes]], pattern: str) -> Parameters | None:
    """The headers that join a request's parameters."""
    if not pattern:
        return None
    texts = ((name.decode("latin-1"), value.decode(errors="replace")) for name, value in headers)
    return {
        name: value
        for name, value in texts
        if not name.startswith(":") and re.search(pattern, name, re.IGNORECASE)
    }
