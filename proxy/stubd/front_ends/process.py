"""One front end, as the core sees it: its process, its sockets and what it may ask."""

from __future__ import annotations

import dataclasses
import gc
import os
import pickle
import socket
import subprocess
import sys
from collections.abc import Callable
from contextlib import ExitStack, suppress
from pathlib import Path
from time import monotonic_ns
from typing import Any, NamedTuple

import msgpack

from stubd.base.log import about, log
from stubd.base.settings import Settings
from stubd.front_ends.forwarded import Forwarding
from stubd.front_ends.lent_ensembles import LentEnsembles
from stubd.front_ends.messages import QUESTION_BYTES, Handover, Launch
from stubd.front_ends.peer import Peer
from stubd.front_ends.tallies import Tallies
from stubd.inference.gateway import CoreGateway, ModelInfo
from stubd.memory.link import new_channel
from stubd.memory.tensor_memory import TensorMemory
from stubd.protocols.regions.registry import Regions, SystemRegion
from stubd_shm import linux

_MODULE = "stubd.front_ends.main"
_CANCELLATIONS_A_TURN = 1000


class Shared(NamedTuple):
    """The parts of the core that every front end works with."""

    settings: Settings
    gateway: CoreGateway
    memory: TensorMemory
    regions: Regions
    tallies: Tallies


def _with_absolute_paths(settings: Settings) -> Settings:
    """A front end has another working directory."""
    paths = {name: each for name, each in vars(settings).items() if isinstance(each, Path)}
    changes: dict[str, Any] = {name: path.absolute() for name, path in paths.items()}
    return dataclasses.replace(settings, **changes)


class FrontEndProcess:
    def __init__(
        self,
        shared: Shared,
        row: int,
        first_key: int,
        on_returned: Callable[[socket.socket, Handover], None],
        on_change: Callable[[FrontEndProcess], None],
    ) -> None:
        """Starts the process. `on_change` is called when it is ready, and when it has died."""
        self.row = row
        self.started_ns = monotonic_ns()
        self.is_ready = False
        self.exit_status: int | None = None  # the exit code, or minus the signal
        self.sockets_handed = 0
        self._shared = shared
        self._loop = shared.memory.loop
        self._on_returned, self._on_change = on_returned, on_change
        self._granted: list[int] = []  # descriptors to go with the answer that is being made
        with ExitStack() as on_failure:
            self._zone = shared.memory.open_zone(lambda address: self.peer.release(address))
            on_failure.callback(self._zone.retire)
            channel = new_channel(linux.memfd_create("stubd-front-end"))
            self.peer: Peer = Peer(shared.memory, channel, self.kill, self._zone.adopt)
            on_failure.callback(self.peer.close)
            self._process = self._launch(first_key, on_failure)
            on_failure.pop_all()
        self.pid = self._process.pid
        self.forwarding = Forwarding(self.peer, self._zone, shared.gateway, shared.regions)
        LentEnsembles(self.peer, row, shared.gateway)
        self.peer.methods |= {
            "control": shared.gateway.control,
            "describe": self._describe,
            "log": self._log,
            "nothing": lambda: None,
            "problem": shared.gateway.problem,
            "ready": self._on_ready,
            "region": self._region,
        }
        self._loop.add_reader(self._questions, self._on_question)
        self._loop.add_reader(self._clients, self._take_returned)

    def hand_over(self, client: socket.socket, handover: Handover) -> bool:
        """Gives the front end a copy of a client's socket. False means that it cannot take one."""
        try:
            socket.send_fds(self._clients, [msgpack.packb(handover)], [client.fileno()])
        except OSError:
            return False
        self.sockets_handed += 1
        return True

    def kill(self) -> None:
        self._process.kill()

    def _launch(self, first_key: int, on_failure: ExitStack) -> subprocess.Popen[bytes]:
        shared, channel = self._shared, self.peer.channel
        with ExitStack() as theirs:

            def connect() -> tuple[socket.socket, int]:
                near, far = socket.socketpair(type=socket.SOCK_SEQPACKET)
                on_failure.enter_context(near).setblocking(False)
                return near, theirs.enter_context(far).fileno()

            (self._clients, clients), (self._questions, questions) = connect(), connect()
            heap, tallies = shared.memory.heap.descriptor, shared.tallies.descriptor
            launch = Launch(
                settings=_with_absolute_paths(shared.settings),
                core_pid=os.getpid(),
                gc_thresholds=gc.get_threshold(),
                front_ends=shared.tallies.front_ends,
                row=self.row,
                zone=self._zone.number,
                first_key=first_key,
                heap=heap,
                tallies=tallies,
                channel=tuple(channel.descriptors),
                clients=clients,
                questions=questions,
            )
            # A file, because settings hold keys, which a command line would show to other users.
            stdin = theirs.enter_context(open(linux.memfd_create("stubd-launch"), "w+b"))
            pickle.dump(launch, stdin)
            stdin.seek(0)
            process = subprocess.Popen(
                [sys.executable, "-m", _MODULE],
                stdin=stdin,
                cwd="/",  # `-m` would import from the server's working directory
                env=os.environ | {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))},
                pass_fds=(heap, tallies, clients, questions, *channel.descriptors),
                start_new_session=True,  # Ctrl-C is for the core, which then drains the front ends
            )
        channel.close_segment()
        return process

    def _take_returned(self) -> None:
        with suppress(BlockingIOError, ConnectionError):
            message, descriptors, _, _ = socket.recv_fds(
                self._clients, QUESTION_BYTES, 1, socket.MSG_CMSG_CLOEXEC
            )
            if not message:
                self._loop.remove_reader(self._clients)
            for descriptor in descriptors:
                handover = Handover(*msgpack.unpackb(message, use_list=False))
                self._on_returned(socket.socket(fileno=descriptor), handover)

    # What the front end asks.

    def _on_question(self) -> None:
        try:
            question = self._questions.recv(QUESTION_BYTES)
        except BlockingIOError:
            return None
        except ConnectionError:
            question = b""
        if not question:
            return self._on_death()
        self._granted = []
        try:
            outcome = self.peer.outcome_of(msgpack.unpackb(question, use_list=False))
            answer = msgpack.packb(self.peer.pickled_outcome(*outcome))
            socket.send_fds(self._questions, [answer], self._granted)
        except (MemoryError, OSError):
            self.kill()  # it would wait for ever
        return None

    def _describe(self, name: str, version: str, known: int) -> tuple[bool, ModelInfo | None]:
        """Whether the model still has the `known` revision, and if not, its description."""
        model = self._shared.gateway.describe(name, version)
        return (True, None) if model is not None and model.revision == known else (False, model)

    def _region(self, name: str) -> tuple[str, dict[str, Any]]:
        region = self._shared.regions.find(name)
        if isinstance(region, SystemRegion) and region.descriptor is not None:
            self._granted = [region.descriptor]
        return region.kind, region.status()

    def _log(self, level: int, text: str) -> None:
        log.log(level, text, extra=about(f"front end {self.row}"))

    def _on_ready(self) -> None:
        self.is_ready = True
        self._on_change(self)

    # Its death.

    def _on_death(self) -> None:
        """The socket has closed, so the front end and any process that copied for it are gone."""
        for each in self._questions, self._clients:
            self._loop.remove_reader(each)
            each.close()
        self.kill()
        status = self._process.wait()
        self.peer.receive()  # what it logged last; a "ready" here must not report the death too
        self.exit_status = status
        self.peer.close()
        self._shared.tallies.clear(self.row)
        self.forwarding.unpack_parcels()  # first, or the inputs that stubs are reading would go
        self._zone.retire()
        self._cancel(list(self.forwarding.open.values()))
        self._on_change(self)

    def _cancel(self, requests: list[Any]) -> None:
        for _ in range(min(len(requests), _CANCELLATIONS_A_TURN)):
            requests.pop().cancel()
        if requests:
            self._loop.call_soon(self._cancel, requests)
