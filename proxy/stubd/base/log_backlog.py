"""Queues log writes for a thread to make, so that a slow reader never blocks an event loop."""

from __future__ import annotations

import atexit
import os
import threading
from collections import Counter, deque
from collections.abc import Callable
from contextlib import suppress
from time import monotonic

_MOST_BYTES = 32 << 20  # beyond this, entries are dropped
_SHARE_BYTES = 1 << 20  # of one instance, beyond which its stub is made to wait
_BYTES_PER_WRITE = 400  # what keeping a write costs, beyond its text
_SECONDS_TO_STALL = 10.0
_FLUSH_SECONDS, _FLUSH_STALL_SECONDS = 10.0, 2.0

Write = Callable[[], object]


class Backlog:
    """A queue of writes, bounded in bytes. `report_loss` is told how many entries were dropped."""

    def __init__(self, report_loss: Callable[[int], object]) -> None:
        self._report_loss = report_loss
        self._reset()
        os.register_at_fork(after_in_child=self._reset)
        atexit.register(self.flush)

    def _reset(self) -> None:
        self._changed = threading.Condition()
        self._writes: deque[tuple[Write, int, str]] = deque()  # the first is being made
        self._bytes = self._lost = 0
        self._shares: Counter[str] = Counter()
        self._progress = 0.0  # when a write last began
        self._thread: threading.Thread | None = None
        self._ends_when_empty = False

    @property
    def is_empty(self) -> bool:
        return not self._writes

    @property
    def is_stalled(self) -> bool:
        """Whether the reader has taken nothing for so long that nobody should wait for it."""
        return bool(self._writes) and monotonic() - self._progress > _SECONDS_TO_STALL

    @property
    def is_own_thread(self) -> bool:
        return threading.current_thread() is self._thread

    def has_room_for(self, instance: str) -> bool:
        """Half of the room is kept for the server's own entries."""
        return self._shares[instance] < _SHARE_BYTES and self._bytes < _MOST_BYTES // 2

    def add(self, write: Write, size: int, instance: str = "", entries: int = 1) -> None:
        if self.is_own_thread:  # one write has led to another
            self._make(write)
            return
        with self._changed:
            if self._bytes < _MOST_BYTES:
                self._append(write, size + entries * _BYTES_PER_WRITE, instance)
            else:
                self.count_loss(entries)

    def count_loss(self, entries: int) -> None:
        with self._changed:
            if entries and not self._lost:
                self._append(self._tell_loss, 0, "")
            self._lost += entries

    def start(self) -> None:
        """Starts the writing thread. If no thread can be had, the next write tries again."""
        with self._changed, suppress(RuntimeError):
            self._ends_when_empty = False
            if self._thread is None:
                thread = threading.Thread(target=self._run, name="stubd log", daemon=True)
                thread.start()
                self._thread = thread

    def flush(self) -> None:
        """Waits for the writes so far, unless the reader has stopped, and lets the thread end."""
        done, deadline = threading.Event(), monotonic() + _FLUSH_SECONDS
        with self._changed:
            if self._thread is None and not self._writes:
                return
            self._append(done.set, 0, "")
            self._ends_when_empty, thread = True, self._thread
        if thread is None:  # the interpreter is exiting, and starts no more threads
            self._thread = threading.current_thread()
            self._run()
            return
        while not done.wait(0.05):
            if monotonic() > min(deadline, self._progress + _FLUSH_STALL_SECONDS):
                return
        thread.join(0.5)  # another server in this program may be keeping it busy

    def _append(self, write: Write, size: int, instance: str) -> None:
        if not self._writes:
            self._progress = monotonic()
        self._writes.append((write, size, instance))
        self._bytes += size
        self._shares[instance] += size
        self._changed.notify()
        self.start()

    def _run(self) -> None:
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._writes or self._ends_when_empty)
                if not self._writes:
                    self._thread = None
                    return
                write, size, instance = self._writes[0]
            self._make(write)
            with self._changed:
                self._writes.popleft()
                self._bytes -= size
                self._shares[instance] -= size
                if not self._shares[instance]:
                    del self._shares[instance]

    def _make(self, write: Write) -> None:
        self._progress = monotonic()
        with suppress(Exception):  # the log is where a failure would be told
            write()

    def _tell_loss(self) -> None:
        with self._changed:
            lost, self._lost = self._lost, 0
        self._report_loss(lost)
