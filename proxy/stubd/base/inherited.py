"""Resets the state that a process inherits from its parent, where that would break a server."""

from __future__ import annotations

import ctypes
import os
import signal
import stat
import sys
from contextlib import suppress

from stubd_shm.linux import libc

_STREAMS = "stdin", "stdout", "stderr"


def reset_for_server() -> None:
    """Resets the least that a server needs, even inside another program. Works on any thread."""
    # The number of a closed stream would go to the next file opened, and prints with it.
    while (null := os.open(os.devnull, os.O_RDWR)) < len(_STREAMS):
        os.set_inheritable(null, True)
    os.close(null)
    # While SIGCHLD is ignored, the kernel throws away the exit status of every child.
    if signal.getsignal(signal.SIGCHLD) is signal.SIG_IGN:
        libc.signal(signal.SIGCHLD, ctypes.c_void_p(signal.SIG_DFL))


def reset_for_command() -> None:
    """Resets all state, as the `stubd` command owns its process. Call it before threads start."""
    reset_for_server()
    signal.pthread_sigmask(signal.SIG_SETMASK, ())
    os.umask(os.umask(0o077) & 0o077)  # stubd must be able to use the files that it makes
    for descriptor, name in enumerate(_STREAMS):
        if getattr(sys, name) is None:
            setattr(sys, name, open(descriptor, "w" if descriptor else "r"))  # noqa: SIM115
        elif not os.get_blocking(descriptor):
            _make_blocking(descriptor)


def _make_blocking(descriptor: int) -> None:
    """Reopens a pipe or terminal first, since the parent shares O_NONBLOCK and may rely on it."""
    if stat.S_ISFIFO(os.fstat(descriptor).st_mode) or os.isatty(descriptor):
        flags = (os.O_WRONLY if descriptor else os.O_RDONLY) | os.O_NONBLOCK | os.O_NOCTTY
        with suppress(OSError):
            reopened = os.open(f"/proc/self/fd/{descriptor}", flags)
            os.dup2(reopened, descriptor)
            os.close(reopened)
    os.set_blocking(descriptor, True)
