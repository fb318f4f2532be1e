"""Checks at the start that the kernel, or a sandbox in its place, gives what stubd needs."""

from __future__ import annotations

import errno
import os
import resource
from collections.abc import Callable

from stubd.base.errors import ServingError
from stubd_shm import linux
from stubd_shm.channel import SEGMENT_BYTES

_CALLS: dict[str, Callable[[], int]] = {
    "eventfd2": lambda: os.eventfd(0),
    "memfd_create": lambda: linux.memfd_create("stubd-probe"),
    "pidfd_open": lambda: linux.pidfd_open(os.getpid()),
    "timerfd_create": linux.timerfd_create,
}
_SHORTAGES = errno.EMFILE, errno.ENFILE, errno.ENOMEM


def require_kernel_support() -> None:
    for name, call in _CALLS.items():
        try:
            os.close(call())
        except OSError as error:
            reason = os.strerror(error.errno or 0)
            if error.errno in _SHORTAGES:
                raise ServingError(f"cannot start: {name}: {reason}") from None
            raise ServingError(
                f"the system call {name} is not available here ({reason}). stubd needs Linux 5.3 "
                "or later. In a sandbox such as gVisor, upgrade it; under seccomp, allow the call."
            ) from None
    limit, _ = resource.getrlimit(resource.RLIMIT_FSIZE)
    if 0 <= limit < SEGMENT_BYTES:
        raise ServingError(
            f"`ulimit -f` limits files to {limit} bytes, and a stub's shared memory is a file of "
            f"{SEGMENT_BYTES}. Raise the limit."
        )
