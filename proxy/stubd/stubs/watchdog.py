"""Checks a stub at intervals: its health flag, its time limits and its memory."""

from __future__ import annotations

import asyncio
from contextlib import suppress
from itertools import islice
from typing import TYPE_CHECKING

import psutil

from stubd.stubs.crashes import Cause
from stubd.stubs.oom import OomKills
from stubd.stubs.stalls import StallWatch

if TYPE_CHECKING:
    from stubd.stubs.stub import Stub

_PERIOD_SECONDS = 1.0
_SHORTEST_PERIOD_SECONDS = 0.01
_SILENT_SECONDS = 1.5  # an idle stub answers twice a second
# A thread of the model's may hold the GIL in one native call while no request is open. From outside
# that looks like a deadlock, so the stub counts as busy at first, and for longer if it computes.
_BUSY_SECONDS = 10.0
_COMPUTING_SHARE = 0.05  # of a core; threads that only wait for the GIL use less
_COMPUTING_PATIENCE = 10


class Watchdog:
    """Kills or retires a faulty stub. It counts ticks, so a frozen server's time is not counted."""

    def __init__(self, stub: Stub) -> None:
        self._stub = stub
        self._limits = limits = stub.model.limits
        periods = (
            limits.execute_seconds / 10,
            limits.initialize_seconds / 10,
            limits.grace_seconds / 4,
        )
        shortest = min(*filter(None, periods), 0.2 if limits.memory_bytes else 1.0, _PERIOD_SECONDS)
        self._period = max(shortest, _SHORTEST_PERIOD_SECONDS)
        self._age = self._silent = self._stopped = self._streams_silent = 0.0  # seconds
        self._starting = self._cpu_seconds = 0.0  # seconds
        self._cpu_seconds_before_silence = 0.0
        self._batch_ages: dict[int, float] = {}
        self._messages_seen = 0
        self.oom_kills = OomKills()
        self.stall = StallWatch(stub)
        self.memory_bytes = 0
        self._timer = asyncio.get_running_loop().call_later(self._period, self._tick)
        stub.model.supervisor.memory_guard.stubs.add(stub)

    def stop(self) -> None:
        self._timer.cancel()
        self._stub.model.supervisor.memory_guard.stubs.discard(self._stub)

    def _tick(self) -> None:
        stub, period = self._stub, self._period
        self._timer = asyncio.get_running_loop().call_later(period, self._tick)
        if int(self._age + period) > int(self._age):
            self.oom_kills.sample()
        self._age += period
        self.stall.tick(period)
        with suppress(OSError, psutil.Error):  # out of descriptors; time limits must still hold
            self._sample_process()
        if cause := self._reason_to_kill():
            stub.kill(cause)
        elif 0 < self._limits.memory_bytes < self.memory_bytes and stub.requests_taken:
            stub.wear_out("max_memory", f"it holds {self.memory_bytes >> 20} MB (MAX_MEMORY_MB)")

    def _sample_process(self) -> None:
        stub = self._stub
        self._stopped = self._stopped + self._period if stub.process.is_stopped() else 0
        self._cpu_seconds = stub.process.cpu_seconds()
        stub.process.memory.follow((round(self._cpu_seconds, 1), len(stub.model.stubs)))
        if private_bytes := stub.process.memory.private_bytes():  # none once it is dying
            # Inputs that the model keeps are its memory too, though they lie in the shared heap.
            self.memory_bytes = private_bytes + stub.link.lent_bytes(on_device=False)

    def _reason_to_kill(self) -> Cause | None:
        limits = self._limits
        if self._stopped > limits.grace_seconds > 0:
            return Cause("unresponsive", f"was stopped by a signal for {limits.grace_seconds:g} s")
        if self._stub.is_starting:
            self._starting += 0 if self._stub.awaits_turn else self._period
            if 0 < limits.initialize_seconds <= self._starting:
                limit = f"{limits.initialize_seconds:g} s (INITIALIZE_TIMEOUT_SECONDS)"
                return Cause("time_limit", f"passed its time limit of {limit} while it started")
            return None
        if 0 < limits.execute_seconds <= self._longest_work_seconds():
            limit = f"{limits.execute_seconds:g} s (EXECUTE_TIMEOUT_SECONDS)"
            return Cause("time_limit", f"passed its time limit of {limit}")
        if (
            self._unanswered_seconds() > max(limits.grace_seconds, _SILENT_SECONDS)
            and limits.grace_seconds
        ):
            return Cause("unresponsive", f"did not answer its health flag for {self._silent:.0f} s")
        return None

    def _longest_work_seconds(self) -> float:
        """How long a batch has run, or the stub's open streams have all been silent."""
        stub, period = self._stub, self._period
        running = islice(stub.batches, stub.concurrency)
        self._batch_ages = {key: self._batch_ages.get(key, -period) + period for key in running}
        spoke = stub.link.messages_received != self._messages_seen
        self._messages_seen = stub.link.messages_received
        silent = stub.open and not stub.batches and not spoke and not stub.back_pressure.held
        self._streams_silent = self._streams_silent + period if silent else 0
        return max([self._streams_silent, *self._batch_ages.values()])

    def _unanswered_seconds(self) -> float:
        """Returns how long an idle stub has ignored its flag. A busy stub may hold the GIL."""
        stub = self._stub
        answered = stub.link.channel.health.take_answer()
        if self._stopped or not answered:
            stub.recall()  # a batch that it has not even picked up is no excuse
        is_excused = answered or stub.is_busy or stub.is_stopping
        self._silent = 0 if is_excused else self._silent + self._period
        if is_excused:
            self._cpu_seconds_before_silence = self._cpu_seconds
        used = self._cpu_seconds - self._cpu_seconds_before_silence
        is_computing = used > _COMPUTING_SHARE * self._silent
        counted = self._silent / (_COMPUTING_PATIENCE if is_computing else 1)
        stub.set_held_up(self._silent >= _SILENT_SECONDS and not self._stopped)
        stub.set_responsive(counted < _BUSY_SECONDS and not self._stopped)
        return counted
