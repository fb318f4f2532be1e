"""The stub's end of its channel, for any number of threads and event loops.

No thread is set aside for reading. Whichever thread is waiting for something reads the ring and
hands every message to its handler, so a blocking call gets its answer with no switch of threads.
"""

from __future__ import annotations

import os
import select
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

from stubd_shm.channel import Channel
from stubd_shm.ring import take_count
from stubd_shm.spinning import Spinner

if TYPE_CHECKING:
    from asyncio import AbstractEventLoop

Message = tuple[Any, ...]
_DETACHED = "this belongs to the model's process, not to one forked from it"


class Link:
    def __init__(self, channel: Channel) -> None:
        self.channel = channel
        self.handlers: dict[int, Callable[[Message], object]] = {}
        # Set in a forked child, which must never become a second writer or reader.
        self.detached = False

        self._outbox: deque[Message] = deque()
        self._writing = threading.RLock()
        self._flushing = False
        self._posted = os.eventfd(0, os.EFD_NONBLOCK | os.EFD_CLOEXEC)
        self._room_poller = select.poll()
        self._room_poller.register(channel.writer.freed, select.POLLIN)

        self._reading = threading.Lock()
        self._turn = threading.Condition(threading.Lock())
        self._followers = 0
        self._watching_loops: dict[AbstractEventLoop, int] = {}
        self.spinner = Spinner()
        self._poller = select.poll()
        self._poller.register(channel.reader.filled, select.POLLIN)
        self._poller.register(self._posted, select.POLLIN)

    def send(self, message: Message, quietly: bool = False) -> None:
        """A message sent `quietly` does not wake the proxy, which reads it with the next one."""
        if self.detached:
            raise RuntimeError(_DETACHED)
        self._outbox.append(message)
        self._flush(message if quietly else None)

    def post(self, message: Message) -> None:
        """Sends soon, without blocking or taking a lock: for finalizers."""
        if not self.detached:
            self._outbox.append(message)
            os.eventfd_write(self._posted, 1)

    def _flush(self, quiet: Message | None = None) -> None:
        with self._writing:
            if self._flushing:
                return  # a finalizer of the model's interrupted the loop below, which will go on
            self._flushing = True
            try:
                outbox, pack, write = self._outbox, self.channel.pack, self.channel.writer.write
                while outbox:
                    quietly = outbox[0] is quiet
                    data: bytes | memoryview = pack(outbox.popleft())
                    if outbox:
                        quietly = False
                        data = b"".join(
                            [data, *(pack(outbox.popleft()) for _ in range(len(outbox)))]
                        )
                    while (written := write(data, quietly)) < len(data):
                        data = memoryview(data)[written:]
                        self._room_poller.poll()
            finally:
                self._flushing = False

    def wait(self, ready: Callable[[], object], seconds: float) -> bool:
        """Handles messages until `ready()` is true; False if time ran out first."""
        deadline = time.monotonic() + seconds
        while not ready():
            if self.detached:
                raise RuntimeError(_DETACHED)
            if seconds <= 0:
                return False
            if self._reading.acquire(False):
                try:
                    if not ready():  # the last reader may just have brought it
                        poll = self._poller.poll
                        self._handle(self.spinner.spin(poll) or poll(seconds * 1000))
                finally:
                    self._stop_reading()
            else:
                self._follow(ready, seconds)
            seconds = deadline - time.monotonic()
        return True

    def catch_up(self) -> None:
        """Handles what has arrived, unless another thread is at it."""
        if not self.detached and self._reading.acquire(False):
            try:
                self._handle(self._poller.poll(0))
            finally:
                self._stop_reading()

    @contextmanager
    def watched_by(self, loop: AbstractEventLoop) -> Iterator[None]:
        """Lets an event loop do the reading while one of its coroutines waits."""
        filled, loops = self.channel.reader.filled, self._watching_loops
        if loop not in loops:
            loop.add_reader(filled, self.catch_up)
        loops[loop] = loops.get(loop, 0) + 1
        try:
            yield
        finally:
            loops[loop] -= 1
            if not loops[loop]:
                del loops[loop]
                loop.remove_reader(filled)

    def _handle(self, events: list[tuple[int, int]]) -> None:
        for descriptor, _ in events:
            if descriptor == self._posted:
                take_count(descriptor)
                self._flush()
            else:
                handlers = self.handlers
                for message in self.channel.receive():
                    handlers[message[0]](message)

    def _stop_reading(self) -> None:
        self._reading.release()
        if self._followers:
            with self._turn:
                self._turn.notify_all()

    def _follow(self, ready: Callable[[], object], seconds: float) -> None:
        with self._turn:
            self._followers += 1
            try:
                if self._reading.locked() and not ready():
                    self._turn.wait(seconds)
            finally:
                self._followers -= 1
