"""A front end's process: it serves the connections that the core hands to it."""

from __future__ import annotations

import asyncio
import faulthandler
import gc
import logging
import os
import pickle
import signal
import socket
import sys
from contextlib import suppress
from functools import partial

import msgpack
import uvloop

from stubd.base.collector import collect_rarely
from stubd.base.log import take_over_logging
from stubd.base.tasks import Progress, spawn
from stubd.front_ends.core_link import CoreLink
from stubd.front_ends.messages import QUESTION_BYTES, Handover, Launch
from stubd.front_ends.remote_gateway import RemoteGateway
from stubd.front_ends.remote_regions import RemoteRegions
from stubd.front_ends.tallies import SharedAdmission, Tallies
from stubd.memory.tensor_memory import TensorMemory
from stubd.protocols.connections import Connections
from stubd.protocols.frontend import Frontend
from stubd_shm.heap import Heap
from stubd_shm.linux import libc

_PR_SET_PDEATHSIG = 1
_SOCKETS_A_TURN = 8  # they count as admitted only two turns later, and descriptors may be short


class _ToCore(logging.Handler):
    """Sends each entry to the core, which has the log and its settings."""

    def __init__(self, core: CoreLink) -> None:
        super().__init__()
        self._core = core

    def emit(self, record: logging.LogRecord) -> None:
        with suppress(RuntimeError):  # the loop has closed
            tell = partial(self._core.tell, "log", record.levelno, self.format(record))
            self._core.loop.call_soon_threadsafe(tell)


class _Door:
    """Takes the sockets that the core hands over, and returns those for which there is no room."""

    def __init__(
        self, launch: Launch, frontend: Frontend, connections: Connections, tallies: Tallies
    ) -> None:
        self._socket = socket.socket(fileno=launch.clients)
        self._socket.setblocking(False)
        self._admission, self._connections = frontend.admission, connections
        self._taken, self._row = tallies.sockets_taken, launch.row
        self._arriving = 0
        self._arrivals = Progress(frontend.loop)
        frontend.loop.add_reader(self._socket, self._take_some)

    async def wait_for_clients(self) -> None:
        """Waits until every client that was handed over so far has come and gone."""
        while self._take_some():
            await asyncio.sleep(0)
        await self._arrivals.until(lambda: not self._arriving)
        await self._connections.wait_for_clients()

    def _take_some(self) -> bool:
        """Returns False if it has taken all that were waiting."""
        for _ in range(_SOCKETS_A_TURN):
            try:
                message, descriptors, _, _ = socket.recv_fds(
                    self._socket, QUESTION_BYTES, 1, socket.MSG_CMSG_CLOEXEC
                )
            except (BlockingIOError, ConnectionError):
                return False
            if not message:
                return False
            handover = Handover(*msgpack.unpackb(message, use_list=False))
            if descriptors and not self._returns(descriptors[0], message, handover):
                self._arriving += 1
                spawn(self._serve(socket.socket(fileno=descriptors[0]), handover))
            else:
                self._taken[self._row] += 1
        return True

    def _returns(self, descriptor: int, message: bytes, handover: Handover) -> bool:
        """Sends a socket back if there is no room here. Another may have an idle one to close."""
        if not handover.is_last_try and self._admission.make_room(1 + self._arriving):
            with suppress(OSError):
                socket.send_fds(self._socket, [message], [descriptor])
                os.close(descriptor)
                return True
        return False

    async def _serve(self, client: socket.socket, handover: Handover) -> None:
        try:
            await self._connections.serve(client, handover.port, handover.takes_inference)
        finally:
            self._arriving -= 1
            self._taken[self._row] += 1
            self._arrivals.notify()


async def _serve(launch: Launch) -> None:
    loop, settings = asyncio.get_running_loop(), launch.settings
    memory = TensorMemory(loop, {}, Heap(launch.heap), launch.zone)
    tallies = Tallies(launch.front_ends, launch.tallies)
    core = CoreLink(memory, launch)

    take_over_logging(_ToCore(core))
    frontend = Frontend(
        settings,
        RemoteGateway(settings, core, tallies, launch.row, launch.first_key),
        memory,
        RemoteRegions(settings, memory, core, launch.questions),
        SharedAdmission(settings, tallies, launch.row),
    )
    connections, told_to_exit = Connections(frontend), asyncio.Event()
    core.methods |= {
        "begin_drain": connections.begin_drain,
        "wait_for_clients": _Door(launch, frontend, connections, tallies).wait_for_clients,
        "refuse_requests": connections.refuse_requests,
        "set_log_format": partial(setattr, settings, "log_format"),  # for the access log
        "exit": told_to_exit.set,
    }
    core.tell("ready")
    spawn(collect_rarely())
    spawn(_beat(tallies, launch.row))
    await told_to_exit.wait()
    await connections.close()
    memory.closed = True


async def _beat(tallies: Tallies, row: int) -> None:
    while True:
        tallies.beats[row] += 1
        await asyncio.sleep(0.5)


def _main() -> None:
    libc.prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    # A service manager signals every process, but it is for the core to say when to stop.
    for number in signal.SIGTERM, signal.SIGINT:
        signal.signal(number, signal.SIG_IGN)
    faulthandler.enable()
    launch: Launch = pickle.load(sys.stdin.buffer)
    gc.set_threshold(*launch.gc_thresholds)
    if os.getppid() == launch.core_pid:  # or the core died before the kernel was asked to tell
        uvloop.run(_serve(launch))


if __name__ == "__main__":
    _main()
