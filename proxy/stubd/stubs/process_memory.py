"""How much of a stub's memory is its own, and how much it shares with other processes.

The kernel's quick count takes every page that came with a fork for the child's own. To tell which
are still shared it must walk the page tables, which takes milliseconds a gigabyte. So that is done
on a thread, now and then, and only for a stub that has inherited or passed on much.
"""

from __future__ import annotations

import asyncio
import re
import time
from contextlib import suppress
from pathlib import Path

import psutil

from stubd.base.tasks import spawn

_PAUSE_IN_WALKS = 200  # so that one stub's walks take a two-hundredth of a core
_FIELD = re.compile(rb"^(Anonymous|Private_Dirty): +(\d+) kB", re.MULTILINE)


class ProcessMemory:
    def __init__(self, process: psutil.Process) -> None:
        self.inherited_bytes = 0  # anonymous memory that it shared with others, when last known
        self.shared_bytes = 0  # that and mapped files, as of the last `private_bytes`
        self._process = process
        self._at_birth = 0
        self._is_followed = False
        self._next_walk = 0.0
        self._activity: object = None

    def note_birth(self) -> None:
        """Call it for a new process that was forked from a large one."""
        self.note_fork()
        self._at_birth = self.inherited_bytes

    def note_fork(self) -> None:
        """The process has just forked or been forked, so for now it shares all that it has."""
        self._is_followed, self._activity = True, None
        self.inherited_bytes = self._anonymous_bytes()

    def private_bytes(self) -> int:
        """Resident memory, less all that is shared or mapped from files. 0 once it is dying."""
        usage = self._process.memory_info()
        anonymous = int(usage.rss - usage.shared)
        private = max(anonymous - self.inherited_bytes, min(anonymous, 1))
        self.shared_bytes = int(usage.rss) - private
        return private

    def added_bytes(self, *, is_parent: bool) -> int:
        """What the stub adds to the server's memory. A parent counts for what its forks share."""
        return max(
            self._anonymous_bytes() - (self._at_birth if is_parent else self.inherited_bytes), 0
        )

    def follow(self, activity: object) -> None:
        """Looks again at what is shared, if `activity` has changed since the last look."""
        if self._is_followed and activity != self._activity and time.monotonic() > self._next_walk:
            self._activity, self._next_walk = activity, float("inf")
            spawn(self._walk())

    async def _walk(self) -> None:
        seconds = 0.0
        with suppress(OSError, KeyError, RuntimeError, MemoryError):  # a death, or a shortage
            self.inherited_bytes, seconds = await asyncio.to_thread(_inherited, self._process.pid)
        self._next_walk = time.monotonic() + _PAUSE_IN_WALKS * seconds

    def _anonymous_bytes(self) -> int:
        with suppress(OSError, psutil.Error):
            usage = self._process.memory_info()
            return int(usage.rss - usage.shared)
        return 0


def _inherited(pid: int) -> tuple[int, float]:
    """The anonymous bytes that another process also has, and the CPU seconds that it took."""
    began = time.thread_time()
    sizes = dict(_FIELD.findall(Path(f"/proc/{pid}/smaps_rollup").read_bytes()))
    kibibytes = max(int(sizes[b"Anonymous"]) - int(sizes[b"Private_Dirty"]), 0)
    return kibibytes << 10, time.thread_time() - began
