"""The template: a process that has imported NumPy and the stub, and forks stubs on request.

A stub then starts in milliseconds and shares those 10 MB with its siblings. Each is forked twice:
its first parent exits at once, and the proxy, a subreaper for that moment, adopts it. So the
template can go when it has been idle for a while.
"""

from __future__ import annotations

import ctypes
import os
import socket
import sys
from functools import cache
from pathlib import Path

from stubd_shm import linux
from stubd_shm.channel import close_all
from stubd_shm.launch import STUB_TITLE, Launch
from stubd_stub.native_pools import loaded_pools
from stubd_stub.process import reset_signals
from stubd_stub.sharing import keep_pages_shared

_SET_NAME = 15  # PR_SET_NAME
_prctl = linux.libc.prctl  # looked up once, and not in each stub
_ARGUMENTS_FIELD = 45  # of /proc/self/stat after the command: where argv starts, then where it ends


def fork_stubs() -> Launch | None:
    """Returns in each new stub. In the template it returns None, when the proxy is done with it."""
    reset_signals()
    # Both keep their results. Work that each stub did anew would cost it private pages.
    _place_of_arguments()
    list(loaded_pools())
    keep_pages_shared()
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


@cache
def _place_of_arguments() -> list[int]:
    fields = Path("/proc/self/stat").read_bytes().rpartition(b")")[2].split()
    return [*map(int, fields[_ARGUMENTS_FIELD : _ARGUMENTS_FIELD + 2])]


def _take_identity(launch: Launch) -> None:
    for source, standard in (launch.stdin, 0), (launch.output, 1), (launch.output, 2):
        os.dup2(source, standard)
    close_all([launch.stdin, launch.output])
    if random := sys.modules.get("numpy.random"):
        random.seed()  # or all instances would draw the same numbers
    start, end = _place_of_arguments()
    title = f"{STUB_TITLE}\0{launch.name}".encode()[: end - start - 1]
    ctypes.memmove(start, title.ljust(end - start, b"\0"), end - start)
    _prctl(_SET_NAME, launch.name.encode(), 0, 0, 0)
