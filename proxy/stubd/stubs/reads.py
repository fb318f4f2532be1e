"""The files that one stub says it has read. The other end is stubd_stub/reads.py."""

from __future__ import annotations

import os
import time
from collections.abc import Callable

Read = tuple[str, int, int]  # absolute path; a hash of its state, or WRITTEN; its ctime in ns
_CLOCK_REALTIME_COARSE = 5  # `time` has no name for it


def file_time_ns() -> int:
    """The time by the clock that stamps files, which is up to one tick of the kernel's behind."""
    return time.clock_gettime_ns(_CLOCK_REALTIME_COARSE)


class Reads:
    def __init__(self) -> None:
        self.began_ns = file_time_ns()  # a file that changed later may be the stub's own work
        self.on_added: Callable[[], None] | None = None
        self._records = b""

    def add(self, records: bytes) -> None:
        self._records += records
        if self.on_added is not None:
            self.on_added()

    def take(self) -> list[Read]:
        """Returns those that were added since the last call."""
        fields, self._records = os.fsdecode(self._records).split("\0")[:-1], b""
        return list(zip(fields[::3], map(int, fields[1::3]), map(int, fields[2::3]), strict=True))
