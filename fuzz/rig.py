"""A proxy without sockets or stubs: bytes go into a real connection, and a model echoes."""

from __future__ import annotations

import asyncio
import logging
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from stubd.base.errors import ServingError
from stubd.base.log import log
from stubd.base.schemas import config_pb
from stubd.base.settings import Settings
from stubd.inference.model import Model
from stubd.inference.request import Request, Response
from stubd.protocols.frontend import Frontend
from stubd.server.core import Core

_TURNS_TO_SETTLE = 4


class Echo(Model):
    def __init__(self) -> None:
        super().__init__("echo", 1, Path())
        self.configure(config_pb.ModelConfig(name="echo"))
        self.accepted: list[Request] = []

    def _run(self, request: Request) -> None:
        self.accepted.append(request)
        request.respond(Response(request.inputs))

    def problem(self) -> None:
        return None

    def abort(self, error: ServingError) -> None:
        pass


class _Transport(asyncio.Transport):
    def __init__(self) -> None:
        super().__init__()
        self.written = bytearray()
        self.is_closed = self.is_paused = False

    def write(self, data: Any) -> None:
        self.written += data

    def get_write_buffer_size(self) -> int:
        return 0

    def pause_reading(self) -> None:
        self.is_paused = True

    def resume_reading(self) -> None:
        self.is_paused = False

    def close(self) -> None:
        self.is_closed = True

    abort = write_eof = close


class Rig(logging.Handler):
    """The proxy logs a fault of its own and carries on. Here that fails the input."""

    def __init__(self) -> None:
        super().__init__(logging.ERROR)
        self.faults: list[object] = []
        self.loop = asyncio.new_event_loop()
        self.loop.set_exception_handler(lambda _, context: self.faults.append(context))
        self.loop.run_until_complete(self._build())
        log.addHandler(self)

    async def _build(self) -> None:
        self.core = core = Core(settings := Settings())
        self.model = core.repository.serving["echo", ""] = Echo()
        self.frontend = Frontend(settings, core.gateway, core.memory, core.regions)

    def emit(self, record: logging.LogRecord) -> None:
        self.faults.append(self.format(record))

    def shut_down(self) -> None:
        log.removeHandler(self)
        self.core.close()
        self.loop.close()

    def converse(
        self, connect: Callable[[Frontend], asyncio.BufferedProtocol], reads: Iterable[bytes]
    ) -> bytes:
        """All that a connection writes in answer to these reads."""
        self.faults.clear()
        self.model.accepted.clear()
        transport = _Transport()
        self.loop.run_until_complete(self._feed(connect(self.frontend), transport, reads))
        assert not self.faults, self.faults
        assert self.frontend.budget.used == 0
        return bytes(transport.written)

    async def _feed(
        self, connection: asyncio.BufferedProtocol, transport: _Transport, reads: Iterable[bytes]
    ) -> None:
        connection.connection_made(transport)
        for data in reads:
            while data and not transport.is_closed:
                buffer = memoryview(connection.get_buffer(-1))
                size = min(len(buffer), len(data))
                buffer[:size], data = data[:size], data[size:]
                connection.buffer_updated(size)
                while transport.is_paused and not transport.is_closed:
                    await asyncio.sleep(0)
        quiet_turns = 0
        while quiet_turns < _TURNS_TO_SETTLE:  # a task that ends may start steps, and they a task
            await self.frontend.slicer.drain()
            await asyncio.sleep(0)
            quiet_turns += 1
            if tasks := asyncio.all_tasks() - {asyncio.current_task()}:
                await asyncio.wait(tasks)
                quiet_turns = 0
        connection.connection_lost(None)
        await self.frontend.slicer.drain()
