"""Sets a stub process up and runs it."""

from __future__ import annotations

import io
import os
import sys

import c_python_backend_utils  # noqa: F401  # before a stale copy beside model.py can be found
from stubd_shm.channel import Channel, Descriptors, close_all
from stubd_shm.heap import Heap
from stubd_shm.launch import Launch
from stubd_shm.malloc import keep_freed_memory
from stubd_stub import process
from stubd_stub.api.logger import log_to_stdout_pipe
from stubd_stub.connection import ProxyConnection
from stubd_stub.context import context
from stubd_stub.debugger import handle_breakpoints
from stubd_stub.forks import Forks
from stubd_stub.runner import Runner


def main(launch: Launch) -> None:
    process.leave_stopping_to_proxy()
    for stream in sys.stdout, sys.stderr:
        assert isinstance(stream, io.TextIOWrapper)
        stream.reconfigure(encoding="utf-8", errors="backslashreplace")
    sys.argv = [""]
    keep_freed_memory()
    try:
        runner = _connect(launch)
        if fork := runner.run():  # this process is now an instance, forked from a parent stub
            close_all(_kept_descriptors(launch))
            _connect(fork).run(parent=runner)
    except SystemExit as error:
        process.exit_now(error)
    process.end_children_after_threads()


def _kept_descriptors(launch: Launch) -> list[int]:
    return [launch.heap, launch.lifeline, launch.last_words, launch.side_socket, *launch.channel]


def _connect(launch: Launch) -> Runner:
    process.die_with_proxy(launch.lifeline)
    process.record_last_words(launch.last_words)
    for descriptor in _kept_descriptors(launch):
        os.set_inheritable(descriptor, False)  # model.py may start other programs
    log_to_stdout_pipe()
    handle_breakpoints(launch.name)
    channel = Channel(Descriptors(*launch.channel), proxy_side=False)
    connection = ProxyConnection(channel, Heap(launch.heap), launch.zone)
    forks = Forks(connection, launch.side_socket)
    context.connect = forks.connection
    return Runner(connection, launch.side_socket, forks)
