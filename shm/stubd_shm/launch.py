"""What a new stub is given: its name, its zone and its descriptors, as one datagram."""

from __future__ import annotations

import signal
import socket
from typing import NamedTuple

# Makes a stub write the stack of every thread and die. Models have uses for SIGUSR1 and SIGUSR2.
DUMP_SIGNAL = signal.SIGRTMAX - 3

STUB_TITLE = "stubd-stub"  # what `ps` shows, before the instance's name
_DATAGRAM_BYTES, _MOST_DESCRIPTORS = 4096, 16


class Launch(NamedTuple):
    name: str
    zone: int
    stdin: int
    output: int
    heap: int
    lifeline: int
    last_words: int
    side_socket: int
    channel: tuple[int, ...]

    def descriptors(self) -> list[int]:
        return [*self[2:-1], *self.channel]

    def send(self, channel: socket.socket) -> None:
        text = f"{self.zone} {self.name}".encode(errors="replace")
        socket.send_fds(channel, [text[:_DATAGRAM_BYTES]], self.descriptors())

    @classmethod
    def receive(cls, channel: socket.socket) -> Launch | None:
        """Waits for the next launch. Returns None once the proxy has closed its end."""
        text, descriptors, _, _ = socket.recv_fds(channel, _DATAGRAM_BYTES, _MOST_DESCRIPTORS)
        if not text:
            return None
        zone, _, name = text.decode(errors="replace").partition(" ")
        stdin, output, heap, lifeline, last_words, side_socket, *rest = descriptors
        inherited = stdin, output, heap, lifeline, last_words, side_socket
        return cls(name, int(zone), *inherited, tuple(rest))
