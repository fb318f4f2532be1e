"""Messages both ways between the proxy and one stub, through the stub's segment.

    0               4 KiB                   132 KiB                 260 KiB
    +---------------+-----------------------+-----------------------+
    | health record | request ring          | response ring         |
    +---------------+-----------------------+-----------------------+
                      proxy writes            stub writes

Each ring carries a stream of msgpack values, so a message may be longer than the ring. Two hundred
segments fit a container's 64 MB /dev/shm.
"""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import msgpack

from stubd_shm import linux
from stubd_shm.health import HealthRecord
from stubd_shm.ring import RingReader, RingWriter

_HEALTH_BYTES = 4 << 10
RING_BYTES = 128 << 10
SEGMENT_BYTES = _HEALTH_BYTES + 2 * RING_BYTES


class Descriptors(NamedTuple):
    """A channel as file descriptors, which is how a stub gets it."""

    segment: int
    requests_filled: int
    requests_freed: int
    responses_filled: int
    responses_freed: int
    responses_filled_quietly: int
    # One count for each batch sent. The stub takes one before it starts a batch, and the proxy
    # takes what is left to recall batches or to learn which a dead stub never started. The kernel
    # gives each count to one side only.
    tickets: int

    @classmethod
    def around(cls, segment: int) -> Descriptors:
        """Sizes a new segment and adds the eventfds. On failure the segment is closed too."""
        opened = [segment]
        try:
            # Claiming the pages now makes a full /dev/shm an error here, not a SIGBUS later.
            os.posix_fallocate(segment, 0, SEGMENT_BYTES)
            for flags in (0, 0, 0, 0, 0, os.EFD_SEMAPHORE):
                opened.append(os.eventfd(0, flags | os.EFD_NONBLOCK | os.EFD_CLOEXEC))
        except OSError:
            close_all(opened)
            raise
        return cls(*opened)


def close_all(descriptors: Iterable[int]) -> None:
    for descriptor in descriptors:
        os.close(descriptor)


class Channel:
    __slots__ = ("_unpacker", "descriptors", "health", "pack", "reader", "writer")

    def __init__(self, descriptors: Descriptors, *, proxy_side: bool) -> None:
        self.descriptors = descriptors
        segment = memoryview(linux.map_shared(descriptors.segment, SEGMENT_BYTES))
        middle = _HEALTH_BYTES + RING_BYTES
        requests = segment[_HEALTH_BYTES:middle], *descriptors[1:3]
        responses = segment[middle:], *descriptors[3:6]
        self.health = HealthRecord(segment)
        self.writer = RingWriter(*(requests if proxy_side else responses))
        self.reader = RingReader(*(responses if proxy_side else requests))
        # A lone surrogate in a model's error text must not cost the whole message.
        self.pack: Callable[[Any], bytes] = msgpack.Packer(unicode_errors="backslashreplace").pack
        self._unpacker = msgpack.Unpacker(use_list=False, read_size=16 << 10, max_buffer_size=0)

    def close_segment(self) -> None:
        """Closes the descriptor once the other side has it. The mapping keeps the file locked."""
        segment, self.descriptors = self.descriptors.segment, self.descriptors._replace(segment=-1)
        os.close(segment)

    def close(self) -> None:
        close_all(descriptor for descriptor in self.descriptors if descriptor >= 0)

    def receive(self) -> Iterable[Any]:
        """Returns the messages that have arrived whole."""
        unpacker: Iterable[Any] = self._unpacker
        self._unpacker.feed(self.reader.read())
        return unpacker
