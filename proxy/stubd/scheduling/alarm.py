"""A timer as fine as a batch's delay. The event loop's own timers count whole milliseconds."""

from __future__ import annotations

import asyncio
import os
from collections.abc import Callable

from stubd_shm import linux


class Alarm:
    def __init__(self, ring: Callable[[], None]) -> None:
        self._ring = ring
        self._loop = asyncio.get_running_loop()
        self._descriptor = -1
        self._is_closed = False
        self._due_ns: int | None = None

    def open(self) -> None:
        if self._descriptor < 0 and not self._is_closed:
            self._descriptor = linux.timerfd_create()
            self._loop.add_reader(self._descriptor, self._expired)

    def set_by(self, due_ns: int) -> None:
        """Rings no later than `due_ns`. An earlier time that is already set stands."""
        if self._is_closed or (self._due_ns is not None and self._due_ns <= due_ns):
            return
        self.open()
        self._due_ns = due_ns
        linux.timerfd_set(self._descriptor, due_ns)

    def close(self) -> None:
        """For good, though stubs may still die and spares step in."""
        self._is_closed = True
        if self._descriptor >= 0:
            self._loop.remove_reader(self._descriptor)
            os.close(self._descriptor)
            self._descriptor = -1

    def _expired(self) -> None:
        try:
            os.read(self._descriptor, 8)
        except BlockingIOError:
            return  # set anew since it rang
        self._due_ns = None
        self._ring()
