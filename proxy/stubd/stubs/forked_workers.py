"""The processes that a model forks, as a pool from multiprocessing does."""

from __future__ import annotations

import socket
from typing import TYPE_CHECKING

from stubd.base.log import about, log
from stubd.stubs.link import Link, anonymous_segment
from stubd.stubs.model_requests import ModelRequests

if TYPE_CHECKING:
    from stubd.stubs.stub import Stub


class ForkedWorkers:
    """Gives each forked worker of a stub a channel of its own, when it asks for one."""

    def __init__(self, stub: Stub) -> None:
        self._stub = stub
        self._memory = stub.model.supervisor.memory
        self._loop = self._memory.loop
        self._side_socket = stub.process.side_socket
        self.handlers: list[ModelRequests] = []
        self._loop.add_reader(self._side_socket.fileno(), self._admit)

    def close(self) -> None:
        """Admits no more workers. Each worker's channel is closed when that worker has exited."""
        self._loop.remove_reader(self._side_socket.fileno())

    def _admit(self) -> None:
        try:
            word, descriptors, _, _ = socket.recv_fds(self._side_socket, 32, 1)
        except (BlockingIOError, ConnectionError):
            return
        if not word:
            self.close()
        for descriptor in descriptors:
            presence = socket.socket(fileno=descriptor)
            presence.set_inheritable(False)
            try:
                link = Link(self._memory, anonymous_segment(), self._stub.kill_for_garbage)
            except OSError as error:
                log.error(f"no channel for a worker: {error}", extra=about(self._stub.name))
                presence.close()
                return
            handler = ModelRequests(self._stub, link)
            self.handlers.append(handler)
            self._loop.add_reader(descriptor, self._on_exit, presence, link, handler)
            try:
                socket.send_fds(presence, [b"%d" % link.zone.number], link.channel.descriptors)
            except OSError:
                pass  # it has died since it asked

    def _on_exit(self, presence: socket.socket, link: Link, handler: ModelRequests) -> None:
        self._loop.remove_reader(presence.fileno())
        presence.close()
        link.receive()  # its last metric updates
        handler.calls.close()
        link.close()
        self.handlers.remove(handler)
