"""What the kernel says of a process, which holds true when no proxy is there to notice."""

from __future__ import annotations

import os
import signal
from pathlib import Path
from typing import Literal

_STATE, _FLAGS, _PENDING = 0, 6, 28  # among the fields of /proc/PID/stat after the name
_PF_EXITING = 0x4
_SIGKILL_BIT = 1 << signal.SIGKILL - 1


def pid_namespace() -> int:
    """Containers of one pod share /dev/shm, while a pid means something else in each."""
    return os.stat("/proc/self/ns/pid").st_ino


def condition(pid: int) -> Literal["running", "stopped", "dead"]:
    try:
        fields = Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()
    except (FileNotFoundError, ProcessLookupError):
        return "dead"
    # A big process takes seconds from the signal to becoming a zombie.
    if int(fields[_FLAGS]) & _PF_EXITING or int(fields[_PENDING]) & _SIGKILL_BIT:
        return "dead"
    return "stopped" if fields[_STATE] == b"T" else "running"
