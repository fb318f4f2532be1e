"""Reads a process's state from the kernel, which works even when its proxy is hung."""

from __future__ import annotations

import os
import signal
from pathlib import Path
from typing import Literal

_STATE, _FLAGS, _PENDING = 0, 6, 28  # among the fields of /proc/PID/stat after the name
_PF_EXITING = 0x4
_SIGKILL_BIT = 1 << signal.SIGKILL - 1


def pid_namespace() -> int:
    """Identifies this pid namespace. A pod's containers share /dev/shm, but not their pids."""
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
