"""A timer as fine as a batch's delay. The event loop's own timers count whole milliseconds."""

from __future__ import annotations

import asyncio
import os
from collections.abc import Callable
from time import monotonic_ns

from stubd_shm import linux


class Alarm:
    def __init__(self, ring: Callable[[], None]) -> None:
        self.ring = ring
        self._timer: _Timer | None = None
        self._is_closed = False

    def open(self) -> None:
        if self._timer is None and not self._is_closed:
            loop = asyncio.get_running_loop()
            self._timer = _timers[loop] = _timers.get(loop) or _Timer()
            self._timer.users += 1

    def set_by(self, due_ns: int) -> None:
        """Rings no later than `due_ns`. An earlier time that is already set stands."""
        if self._timer is None:
            self.open()
        if self._timer is not None:
            self._timer.set_by(self, due_ns)

    def close(self) -> None:
        """Stops the alarm for good. Later calls of `set_by` do nothing."""
        self._is_closed = True
        if self._timer is not None:
            self._timer.release(self)
            self._timer = None


class _Timer:
    """One timerfd, set to the earliest of a server's alarms."""

    def __init__(self) -> None:
        self.due_ns: dict[Alarm, int] = {}
        self.users = 0
        self._next_ns: int | None = None
        self._loop = asyncio.get_running_loop()
        self._descriptor = linux.timerfd_create()
        self._loop.add_reader(self._descriptor, self._expired)

    def set_by(self, alarm: Alarm, due_ns: int) -> None:
        if due_ns <= self.due_ns.get(alarm, due_ns):
            self.due_ns[alarm] = due_ns
            if self._next_ns is None or due_ns < self._next_ns:
                self._set(due_ns)

    def release(self, alarm: Alarm) -> None:
        """Forgets a closed alarm. The timer closes with its last one."""
        self.due_ns.pop(alarm, None)
        self.users -= 1
        if not self.users:
            del _timers[self._loop]
            self._loop.remove_reader(self._descriptor)
            os.close(self._descriptor)

    def _set(self, due_ns: int) -> None:
        self._next_ns = due_ns
        linux.timerfd_set(self._descriptor, due_ns)

    def _expired(self) -> None:
        try:
            os.read(self._descriptor, 8)
        except BlockingIOError:
            return  # set anew since it rang
        self._next_ns, now_ns = None, monotonic_ns()
        try:
            for alarm in [alarm for alarm, due_ns in self.due_ns.items() if due_ns <= now_ns]:
                if self.due_ns.pop(alarm, None) is not None:  # unless it was just closed
                    alarm.ring()
        finally:
            if self.due_ns and (earliest := min(self.due_ns.values())) != self._next_ns:
                self._set(earliest)


_timers: dict[asyncio.AbstractEventLoop, _Timer] = {}  # each server has a loop of its own
