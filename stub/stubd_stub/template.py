"""The template: a process that has imported NumPy and the stub, and forks stubs on request.

A stub then starts in milliseconds and shares those 10 MB with its siblings. Each is forked twice:
its first parent exits at once, and the proxy, a subreaper for that moment, adopts it. So the
template can go when it has been idle for a while.
"""

from __future__ import annotations

import ctypes
import gc
import os
import socket
import sys
from contextlib import suppress
from pathlib import Path

from stubd_shm.channel import close_all
from stubd_shm.launch import STUB_TITLE, Launch
from stubd_stub.process import reset_signals

_ARGUMENTS_FIELD = 45  # of /proc/self/stat after the command: where argv starts, then where it ends


def fork_stubs() -> Launch | None:
    """Returns in each new stub. In the template it returns None, when the proxy is done with it."""
    reset_signals()
    gc.freeze()  # a collection would write to every page that holds an object
    with socket.socket(fileno=os.dup(0)) as proxy:
        proxy.send(b"ready")
        while launch := Launch.receive(proxy):
            pid_reader, pid_writer = os.pipe()
            if not (parent := os.fork()):
                if os.fork():
                    os._exit(0)
                os.setsid()  # out of Ctrl-C's way, and one group with its children
                _take_identity(launch)
                os.write(pid_writer, b"%d" % os.getpid())
                close_all([pid_reader, pid_writer])
                return launch
            close_all([pid_writer, *launch.descriptors()])
            os.waitpid(parent, 0)
            proxy.send(os.read(pid_reader, 16) or b"0")
            os.close(pid_reader)
    return None


def _take_identity(launch: Launch) -> None:
    for source, standard in (launch.stdin, 0), (launch.output, 1), (launch.output, 2):
        os.dup2(source, standard)
    close_all([launch.stdin, launch.output])
    if random := sys.modules.get("numpy.random"):
        random.seed()  # or all instances would draw the same numbers
    fields = Path("/proc/self/stat").read_bytes().rpartition(b")")[2].split()
    start, end = map(int, fields[_ARGUMENTS_FIELD : _ARGUMENTS_FIELD + 2])
    title = f"{STUB_TITLE}\0{launch.name}".encode()[: end - start - 1]
    ctypes.memmove(start, title.ljust(end - start, b"\0"), end - start)
    with suppress(OSError):  # a sandbox may not allow it
        Path("/proc/self/comm").write_bytes(launch.name.encode())
