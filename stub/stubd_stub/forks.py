"""What must happen when a model forks, as pools from multiprocess and multiprocessing do."""

from __future__ import annotations

import os
import signal
import socket
import sys
import threading
from typing import Any

from stubd_shm import messages
from stubd_shm.channel import Channel, Descriptors
from stubd_stub import process
from stubd_stub.api.errors import TritonModelException
from stubd_stub.connection import ProxyConnection
from stubd_stub.context import context
from stubd_stub.worker_waits import WorkerWaits

_STOP_SIGNALS: dict[int, Any] = {
    signal.SIGTERM: signal.SIG_DFL,
    signal.SIGINT: signal.default_int_handler,
}


class Forks:
    def __init__(self, connection: ProxyConnection, side_socket: int) -> None:
        self._connection: ProxyConnection | None = connection
        self._heap = connection.transfer.heap
        self._side_socket = side_socket
        self._connecting = threading.Lock()
        self._forking = threading.local()
        self._waits: WorkerWaits | None = None
        self._forks_stubs = False
        os.register_at_fork(
            before=self._before, after_in_parent=self._in_parent, after_in_child=self._in_child
        )

    def connection(self) -> ProxyConnection:
        """Returns this process's connection. A child opens its own when it first needs one."""
        if self._connection is None:
            with self._connecting:
                self._connection = self._connection or self._open_channel()
        return self._connection

    def prepare_for_stubs(self) -> None:
        """From here on this process forks stubs and no workers. Each makes a `Forks` of its own."""
        self.connection().transfer.leave_heap()
        self._forks_stubs, context.holds_up_execute = True, None

    def _before(self) -> None:
        if self._forks_stubs:
            return
        forking = self._forking
        # A pool may terminate its child before that has stopped ignoring SIGTERM.
        forking.mask = signal.pthread_sigmask(signal.SIG_BLOCK, _STOP_SIGNALS)
        # subprocess comes here only to run a `preexec_fn`, and waits for the `exec` that follows.
        caller = sys._getframe().f_back
        forking.will_exec = caller is not None and caller.f_globals.get("__name__") == "subprocess"
        forking.transfer = transfer = self._connection and self._connection.transfer
        if transfer:
            transfer.tracking.acquire()
            if not forking.will_exec:
                transfer.leave_heap()
                if self._waits is None and not context.forked:
                    self._waits = WorkerWaits()
                    context.holds_up_execute = self._waits.holds_up_execute

    def _in_parent(self) -> None:
        if self._forks_stubs:
            return
        forking = self._forking
        if forking.transfer:
            forking.transfer.tracking.release()
        if self._waits is not None and not context.forked:
            self._waits.start_answering()
        signal.pthread_sigmask(signal.SIG_SETMASK, forking.mask)

    def _in_child(self) -> None:
        if self._connection:
            self._connection.link.detached = True
        if self._forks_stubs:
            return
        forking = self._forking
        context.forked = True
        self._connection = None
        self._connecting = threading.Lock()
        if forking.transfer:
            forking.transfer.tracking.release()
            if forking.will_exec:
                self._heap.make_private(forking.transfer.live_blocks(), copy=False)
        process.forget_last_words()
        for number, usual in _STOP_SIGNALS.items():
            if signal.getsignal(number) is process.ignore_signal:
                signal.signal(number, usual)
        signal.pthread_sigmask(signal.SIG_SETMASK, forking.mask)

    def _open_channel(self) -> ProxyConnection:
        # The proxy takes the end of `ours` for the end of this process, so it is never closed.
        ours, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        with theirs, socket.socket(fileno=os.dup(self._side_socket)) as side:
            socket.send_fds(side, [messages.OPEN_CHANNEL], [theirs.fileno()])
        ours.setblocking(True)  # whatever default timeout the model has set
        zone, descriptors, _, _ = socket.recv_fds(ours, 32, len(Descriptors._fields))
        ours.detach()
        if not descriptors:
            raise TritonModelException("the server gave this worker no channel; see its log")
        for descriptor in descriptors:
            os.set_inheritable(descriptor, False)
        channel = Channel(Descriptors(*descriptors), proxy_side=False)
        return ProxyConnection(channel, self._heap, int(zone))
