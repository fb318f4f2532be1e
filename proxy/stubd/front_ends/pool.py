"""A server's front ends: it keeps them running, and spreads new connections over them.

The core accepts every connection and hands it on. The kernel's own way to share a port,
SO_REUSEPORT, goes by a hash, which often puts a few long connections in one process.
"""

from __future__ import annotations

import asyncio
import errno
import itertools
import os
import resource
import socket
from collections import deque
from collections.abc import Callable
from time import monotonic_ns
from typing import Any

from stubd.base.cgroups import usable_cores
from stubd.base.errors import ServingError
from stubd.base.log import log
from stubd.base.settings import Settings
from stubd.base.tasks import Progress
from stubd.front_ends.messages import KEYS_OF_A_FRONT_END, Handover
from stubd.front_ends.process import FrontEndProcess, Shared
from stubd.instances.restart_policy import RestartPolicy
from stubd.stubs.crashes import natural_cause

# A front end takes about three times the core's time for a small request, and more for JSON. Below
# six cores, the models and the clients leave too few for that to pay.
_FEWEST_CORES, _MOST_BY_DEFAULT = 6, 8
_ACCEPTS_A_TURN = 64
_RETRY_SECONDS = 0.01
_SECONDS_TO_EXIT = 5.0  # for its last answers and its access log
_SPANS_OF_KEYS = (1 << 63) // KEYS_OF_A_FRONT_END
_LATE_BEATS, _HUNG_BEATS = 3, 60  # seconds of silence until it is passed over, and until killed


def front_end_count(settings: Settings) -> int:
    """How many front ends a server has: none if it has no port, or by default on few cores."""
    if not (settings.allow_http or settings.allow_grpc):
        return 0
    if settings.front_ends is not None:
        return settings.front_ends
    # Under `ulimit -f`, only the first process has room for large tensors. See heap.py.
    is_capped = resource.getrlimit(resource.RLIMIT_FSIZE)[0] != resource.RLIM_INFINITY
    cores = usable_cores()
    return 0 if is_capped or cores < _FEWEST_CORES else min(cores // 2, _MOST_BY_DEFAULT)


class _Seat:
    """The place of one front end, which outlasts its processes."""

    def __init__(self, row: int) -> None:
        self.row = row
        self.process: FrontEndProcess | None = None
        self.policy = RestartPolicy()
        self.restarts = 0
        self.last_beat = self.missed_beats = 0
        self.last_chosen = 0


class FrontEnds:
    """Does for the ports what `Connections` does in a server that has no front ends."""

    def __init__(self, shared: Shared) -> None:
        self._shared = shared
        self._tallies = shared.tallies
        self._loop = shared.memory.loop
        self._seats = [_Seat(row) for row in range(1, shared.tallies.front_ends + 1)]
        self._key_spans = itertools.cycle(range(1, _SPANS_OF_KEYS))
        self._choices = itertools.count(1)
        self._changed = Progress(self._loop)
        self._listeners: dict[socket.socket, str] = {}  # the name of each one's port
        self._unplaced: deque[tuple[socket.socket, Handover]] = deque()
        self._retry: asyncio.TimerHandle | None = None  # while accepting is paused
        self._patience: float | None = None  # once the server is stopping
        self._takes_inference = True
        self._is_closed = False
        self._clock = self._loop.call_later(1, self._tick)
        shared.regions.tell_others = self._forget_regions

    @property
    def _processes(self) -> list[FrontEndProcess]:
        return [seat.process for seat in self._seats if seat.process is not None]

    def start(self) -> None:
        for seat in self._seats:
            self._launch(seat)

    async def wait_until_ready(self) -> None:
        """Raises if a front end cannot start."""

        def is_settled(seat: _Seat) -> bool:
            return seat.policy.is_broken or bool(seat.process and seat.process.is_ready)

        await self._changed.until(lambda: all(map(is_settled, self._seats)))
        if any(seat.policy.is_broken for seat in self._seats):
            raise ServingError(
                "cannot start the front ends; the log above says why. "
                "With --front-ends=0 the server needs none."
            )

    def on_models_changed(self) -> None:
        self._tallies.model_changes[0] += 1

    async def on_log_settings(self) -> None:
        await self._ask_all("set_log_format", self._shared.settings.log_format)

    def status(self) -> list[dict[str, Any]]:
        """A row for each front end, for `stubd health`."""
        tallies = self._tallies
        return [
            {
                "number": seat.row,
                "state": _state_of(seat),
                "pid": seat.process and seat.process.pid,
                "since_ns": seat.process and seat.process.started_ns,
                "connections": tallies.http_connections[seat.row]
                + tallies.grpc_connections[seat.row],
                "in_flight": seat.process.forwarding.in_flight if seat.process else 0,
                "restarts": seat.restarts,
            }
            for seat in self._seats
        ]

    # As an `Acceptor`.

    async def accept_from(self, listener: socket.socket, port: str) -> Callable[[], None]:
        listener.setblocking(False)
        self._listeners[listener] = port
        if self._retry is None:
            self._loop.add_reader(listener.fileno(), self._accept, listener)

        def stop() -> None:
            if self._listeners.pop(listener, None) is not None:
                self._loop.remove_reader(listener.fileno())

        return stop

    async def serve(self, client: socket.socket, port: str) -> None:
        self._place(client, Handover(port, self._takes_inference, (), False))

    def begin_drain(self, patience: float, takes_inference: bool) -> None:
        self._patience, self._takes_inference = patience, takes_inference
        for process in self._processes:
            process.peer.tell("begin_drain", patience, takes_inference)

    async def wait_for_clients(self) -> None:
        await self._changed.until(lambda: not self._unplaced)
        await self._ask_all("wait_for_clients")

    def refuse_requests(self) -> None:
        for process in self._processes:
            process.peer.tell("refuse_requests")

    async def close(self) -> None:
        self._is_closed = True
        self._clock.cancel()
        while self._unplaced:
            self._unplaced.pop()[0].close()
        for process in self._processes:
            if not process.is_ready and not process.sockets_handed:
                process.kill()
            process.peer.tell("exit")
        if not await self._changed.until(lambda: not self._processes, _SECONDS_TO_EXIT):
            for process in self._processes:
                process.kill()
            await self._changed.until(lambda: not self._processes, _SECONDS_TO_EXIT)

    # Connections.

    def _accept(self, listener: socket.socket) -> None:
        for _ in range(_ACCEPTS_A_TURN):
            if self._retry is not None:
                break
            try:
                client, _ = listener.accept()
            except BlockingIOError:
                break
            except OSError as error:
                if error.errno != errno.ECONNABORTED:
                    self._pause()  # clients wait in the kernel's queue until there are descriptors
            else:
                self._place(
                    client, Handover(self._listeners[listener], self._takes_inference, (), False)
                )

    def _place(self, client: socket.socket, handover: Handover) -> None:
        """Hands a client to the front end with the fewest of its kind, or keeps it for later."""
        tallies = self._tallies
        counts = tallies.grpc_connections if handover.port == "grpc" else tallies.http_connections

        def load(seat: _Seat) -> tuple[int, ...]:
            assert seat.process is not None
            on_the_way = seat.process.sockets_handed - tallies.sockets_taken[seat.row]
            return not seat.process.is_ready, counts[seat.row] + on_the_way, seat.last_chosen

        living = [seat for seat in self._seats if seat.process is not None]
        awake = [seat for seat in living if seat.missed_beats < _LATE_BEATS] or living
        untried = [seat for seat in awake if seat.row not in handover.tried]
        is_starting = not any(seat.restarts for seat in self._seats)  # then all are worth the wait
        for seat in sorted(untried or awake, key=lambda each: load(each)[is_starting:]):
            assert seat.process is not None
            tried, is_last = (*handover.tried, seat.row), len(untried) <= 1
            if seat.process.hand_over(client, handover._replace(tried=tried, is_last_try=is_last)):
                seat.last_chosen = next(self._choices)
                return client.close()
        if self._is_closed:
            return client.close()
        self._unplaced.append((client, handover))
        return self._pause()

    def _pause(self) -> None:
        if self._retry is None:
            self._retry = self._loop.call_later(_RETRY_SECONDS, self._resume)
            for listener in self._listeners:
                self._loop.remove_reader(listener.fileno())

    def _resume(self) -> None:
        self._retry = None
        for listener in self._listeners:
            self._loop.add_reader(listener.fileno(), self._accept, listener)
        for _ in range(len(self._unplaced)):
            self._place(*self._unplaced.popleft())
        self._changed.notify()

    # Processes.

    def _launch(self, seat: _Seat) -> None:
        if self._is_closed:
            return
        first_key = next(self._key_spans) * KEYS_OF_A_FRONT_END
        seat.last_beat = seat.missed_beats = 0
        try:
            seat.process = FrontEndProcess(
                self._shared, seat.row, first_key, self._place, self._on_change
            )
        except OSError as error:
            log.error(f"cannot start front end {seat.row}: {os.strerror(error.errno or 0)}")
            seat.policy.failed_to_start(raised=False)
            self._loop.call_later(seat.policy.delay_seconds, self._launch, seat)
            self._changed.notify()
            return
        if self._patience is not None:
            seat.process.peer.tell("begin_drain", self._patience, self._takes_inference)

    def _on_change(self, process: FrontEndProcess) -> None:
        self._changed.notify()
        if process.exit_status is None:
            return
        seat = self._seats[process.row - 1]
        seat.process = None
        if self._is_closed:
            return
        log.error(
            f"front end {seat.row} (pid {process.pid}) "
            f"{natural_cause(process.exit_status, False).text}. Its connections are lost, and "
            "another takes its place."
        )
        seat.restarts += 1
        age_seconds = (monotonic_ns() - process.started_ns) / 1e9
        seat.policy.died(worked=process.is_ready, ready_seconds=age_seconds * process.is_ready)
        self._loop.call_later(seat.policy.delay_seconds, self._launch, seat)

    def _tick(self) -> None:
        """Counts missed beats in our own ticks, so a pause of the whole server is no hang."""
        self._clock = self._loop.call_later(1, self._tick)
        for seat in self._seats:
            beat, before = self._tallies.beats[seat.row], seat.last_beat
            seat.last_beat, seat.missed_beats = beat, seat.missed_beats + 1 if beat == before else 0
            if seat.process is not None and seat.missed_beats == _HUNG_BEATS:
                log.error(f"front end {seat.row} has not run for {_HUNG_BEATS} s, so it is killed")
                seat.process.kill()

    async def _ask_all(self, method: str, *arguments: object) -> None:
        await asyncio.gather(*(each.peer.ask(method, *arguments) for each in self._processes))

    async def _forget_regions(self, name: str, kind: str) -> None:
        await self._ask_all("forget_regions", name, kind)


def _state_of(seat: _Seat) -> str:
    if seat.process is None or not seat.process.is_ready:
        return "failed" if seat.policy.is_broken else "restarting" if seat.restarts else "starting"
    return "ready" if seat.missed_beats < _LATE_BEATS else "unresponsive"
