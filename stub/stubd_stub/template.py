"""The template: a process that has imported NumPy and the stub, and forks stubs on request.

A stub then starts in milliseconds and shares those 10 MB with its siblings, as well as all that
--preload names. Each is forked twice: its first parent exits at once, and the proxy, a subreaper
for that moment, adopts it. So the template can go when it has been idle for a while.
"""

from __future__ import annotations

import ctypes
import importlib
import json
import os
import select
import socket
import sys
from collections.abc import Sequence
from contextlib import suppress
from functools import cache
from pathlib import Path

from stubd_shm import linux, messages
from stubd_shm.channel import close_all
from stubd_shm.launch import STUB_TITLE, Launch
from stubd_stub.fork_safety import avoid_hazards, fork_hazard
from stubd_stub.native_pools import loaded_pools
from stubd_stub.process import forget_last_words, reset_signals
from stubd_stub.sharing import keep_pages_shared
from stubd_stub.tracebacks import headline

_SET_NAME = 15  # PR_SET_NAME
_prctl = linux.libc.prctl  # looked up once, and not in each stub
_ARGUMENTS_FIELD = 45  # of /proc/self/stat after the command: where argv starts, then where it ends


def preload(modules: Sequence[str]) -> list[str]:
    """Imports modules for all stubs, and returns a warning for each that this Python lacks."""
    warnings = []
    for name in modules:
        avoid_hazards()
        try:
            importlib.import_module(name)
        except Exception as error:  # models in other environments may have no use for it
            warnings.append(
                f"--preload: {sys.executable} cannot import {name}: {headline(error):.300}"
            )
        if hazard := fork_hazard():
            sys.exit(f"remove {name} from --preload. After its import a fork is unsafe: {hazard}")
    return warnings


def fork_stubs(warnings: list[str]) -> Launch | None:
    """Returns in each new stub. In the template it returns None, when the proxy is done with it."""
    reset_signals()
    # Both keep their results. Work that each stub did anew would cost it private pages.
    _place_of_arguments()
    list(loaded_pools())
    keep_pages_shared()
    with socket.socket(fileno=os.dup(0)) as proxy:
        proxy.send(json.dumps(warnings).encode())
        while (descriptor := next_fork_request(proxy)) is not None:
            if launch := fork_stub(descriptor):
                return launch
    return None


def next_fork_request(proxy: socket.socket) -> int | None:
    proxy.setblocking(True)  # whatever default timeout a module has set
    descriptors = socket.recv_fds(proxy, len(messages.FORK_ON), 1)[1]
    return descriptors[0] if descriptors else None


def fork_stub(descriptor: int) -> Launch | None:
    """Forks a stub that answers on this socket: see stubd/stubs/blank.py. Returns None here."""
    with socket.socket(fileno=descriptor) as proxy:
        proxy.setblocking(True)
        try:
            first_parent = os.fork()
        except OSError as error:
            _tell(proxy, str(error.strerror))
            return None
        if first_parent:
            with suppress(ChildProcessError):  # a model may have set SIGCHLD to be ignored
                os.waitpid(first_parent, 0)
            return None
        forget_last_words()
        try:
            if launch := _become_orphan(proxy):
                _take_identity(launch)
                return launch
        except OSError as error:
            _tell(proxy, str(error.strerror))
        os._exit(0)


def _become_orphan(proxy: socket.socket) -> Launch | None:
    first_parent = linux.pidfd_open(os.getpid())
    if pid := os.fork():
        _tell(proxy, str(pid))
        return None
    os.setsid()  # out of Ctrl-C's way, and one group with its children
    poller = select.poll()
    poller.register(first_parent, select.POLLIN)
    poller.poll()
    os.close(first_parent)
    _tell(proxy, "adopted")
    return Launch.receive(proxy)


def _tell(proxy: socket.socket, text: str) -> None:
    with suppress(OSError):  # it has given up
        proxy.send(text.encode())


@cache
def _place_of_arguments() -> list[int]:
    fields = Path("/proc/self/stat").read_bytes().rpartition(b")")[2].split()
    return [*map(int, fields[_ARGUMENTS_FIELD : _ARGUMENTS_FIELD + 2])]


def _take_identity(launch: Launch) -> None:
    for source, standard in (launch.stdin, 0), (launch.output, 1), (launch.output, 2):
        os.dup2(source, standard)
    close_all([launch.stdin, launch.output])
    # Or all instances would draw the same numbers. Python's `random` sees to this by itself.
    if random := sys.modules.get("numpy.random"):
        random.seed()
    if generator := getattr(sys.modules.get("torch"), "default_generator", None):
        generator.seed()
    start, end = _place_of_arguments()
    title = f"{STUB_TITLE}\0{launch.name}".encode()[: end - start - 1]
    ctypes.memmove(start, title.ljust(end - start, b"\0"), end - start)
    _prctl(_SET_NAME, launch.name.encode(), 0, 0, 0)
