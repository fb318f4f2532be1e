"""A timer as fine as a batch's delay. The event loop's own timers count whole milliseconds."""

from __future__ import annotations

import asyncio
import os
from collections.abc import Callable
from time import monotonic_ns

from stubd_shm import linux


class Alarms:
    """All the alarms of a server, on one timerfd that is set to the earliest of them."""

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self._loop = loop
        self._due_ns: dict[Callable[[], None], int] = {}
        self._next_ns: int | None = None
        self._is_closed = False
        self._descriptor = linux.timerfd_create()
        loop.add_reader(self._descriptor, self._expired)

    def set_by(self, ring: Callable[[], None], due_ns: int) -> None:
        """Calls `ring` no later than `due_ns`. An earlier time that is set for it stands."""
        if due_ns <= self._due_ns.get(ring, due_ns) and not self._is_closed:
            self._due_ns[ring] = due_ns
            if self._next_ns is None or due_ns < self._next_ns:
                self._set(due_ns)

    def cancel(self, ring: Callable[[], None]) -> None:
        self._due_ns.pop(ring, None)

    def close(self) -> None:
        self._is_closed = True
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
        due = [ring for ring, due_ns in self._due_ns.items() if due_ns <= now_ns]
        for ring in due:
            del self._due_ns[ring]
        if self._due_ns:
            self._set(min(self._due_ns.values()))
        for ring in due:
            ring()
