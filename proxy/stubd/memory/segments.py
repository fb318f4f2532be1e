"""The named POSIX shared-memory segments of a server, and the removal of a dead server's.

A server holds an `flock` on each of its segments. The kernel drops it however the server ends, so
a segment that can be locked is stale, whatever has become of its pid and in any pid namespace.
"""

from __future__ import annotations

import fcntl
import os
import secrets
import time
from collections.abc import Iterator
from pathlib import Path

import posix_ipc

PREFIX = "stubd-segment-"
SEGMENT_FOLDER = Path("/dev/shm")
_SECONDS_TO_LOCK = 60  # a segment is sized only after it is locked


class Segments:
    def __init__(self) -> None:
        self.stem = f"{PREFIX}{os.getpid()}-{secrets.token_hex(4)}"
        self._made = 0
        for path, descriptor in own_segments("*"):
            if is_abandoned(descriptor):
                path.unlink(missing_ok=True)

    def create(self, suffix: str = "") -> tuple[str, int]:
        """Creates an empty, owner-only segment. Returns its name and a descriptor that locks it."""
        self._made += 1
        name = f"{self.stem}.{suffix or self._made}"
        try:
            descriptor: int = posix_ipc.SharedMemory(f"/{name}", posix_ipc.O_CREX, mode=0o600).fd
        except posix_ipc.Error as error:  # which is no OSError
            raise OSError(f"cannot create {SEGMENT_FOLDER / name}: {error}") from None
        fcntl.flock(descriptor, fcntl.LOCK_EX)
        return name, descriptor

    @staticmethod
    def remove(name: str) -> None:
        (SEGMENT_FOLDER / name).unlink(missing_ok=True)


def is_abandoned(descriptor: int) -> bool:
    status = os.fstat(descriptor)
    if not status.st_size and time.time() - status.st_ctime < _SECONDS_TO_LOCK:
        return False
    try:
        fcntl.flock(descriptor, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


def own_segments(pattern: str) -> Iterator[tuple[Path, int]]:
    """Yields this user's segments that match, each with a descriptor that is open meanwhile."""
    for path in SEGMENT_FOLDER.glob(PREFIX + pattern):
        try:
            descriptor = os.open(path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK)
        except OSError:
            continue  # another user's, or just removed
        try:
            if os.fstat(descriptor).st_uid == os.geteuid():
                yield path, descriptor
        finally:
            os.close(descriptor)
