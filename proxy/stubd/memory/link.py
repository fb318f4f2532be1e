"""One end of a channel, on an event loop. Sending never blocks: the excess waits here."""

from __future__ import annotations

import asyncio
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from stubd.base.log import log
from stubd.inference.request import Tensor
from stubd.memory.tensor_memory import TensorMemory
from stubd_shm import messages
from stubd_shm.channel import Channel, Descriptors, close_all
from stubd_shm.heap import address_of
from stubd_shm.messages import INLINE_BYTES

Message = tuple[Any, ...]
_LATER_SECONDS = 0.005


class BaseLink:
    """Carries messages to and from one other process, and lends it blocks of the heap."""

    _own_troubles: tuple[type[Exception], ...] = (MemoryError, OSError)  # no message causes these

    def __init__(
        self, memory: TensorMemory, channel: Channel, on_garbage: Callable[[], None]
    ) -> None:
        """`on_garbage` must end the other process: nothing more that it says can be trusted."""
        self.channel = channel
        self.lent: dict[int, Any] = {}  # blocks by address, until released or moved back
        self.handlers: dict[int, Callable[[Message], object]] = {
            messages.RELEASE: lambda message: self.lent.pop(message[1])
        }
        self.outbox: list[bytes] = []  # packed messages; whoever appends here must see to a flush
        self.messages_received = 0  # those that arrive together count once
        self.after_reading: Callable[[], None] = _nothing
        self.closed = False
        self._loop = memory.loop
        self._allocator = memory.allocator
        self._on_garbage = on_garbage
        self._unsent: deque[bytes | memoryview] = deque()
        self._will_flush = self._awaiting_room = self._deaf = False
        self._late_flush: asyncio.TimerHandle | None = None
        self._loop.add_reader(channel.reader.filled, self.receive)

    def send(self, message: Message) -> None:
        """Sends a message at the end of this turn of the loop, with any others, in one wake-up."""
        if not self.closed:
            self.outbox.append(self.channel.pack(message))
            if not self._will_flush:
                self.flush_soon()

    def flush_soon(self) -> None:
        if not self._will_flush:
            self._will_flush = True
            self._loop.call_soon(self.flush)

    def send_later(self, message: Message) -> None:
        """Sends a message that is not worth a wake-up: with the next one, or within 5 ms."""
        if not self.closed:
            self.outbox.append(self.channel.pack(message))
            if self._late_flush is None:
                self._late_flush = self._loop.call_later(_LATER_SECONDS, self._flush_late)

    def flush(self) -> None:
        self._will_flush = False
        outbox = self.outbox
        if outbox and not self.closed:
            try:
                self._unsent.append(b"".join(outbox))
            except MemoryError:
                self._unsent += outbox
            if not self._awaiting_room:
                self._write()
        outbox.clear()

    def receive(self) -> None:
        if self._deaf:
            return
        handlers, message = self.handlers, None
        try:
            for message in self.channel.receive():
                try:
                    handlers[message[0]](message)
                except self._own_troubles:
                    log.exception("internal error while handling another process's message")
        except Exception:
            log.exception("another process of the server sent a message that cannot be handled")
            self._stop_listening()
            self._on_garbage()
        self.messages_received += message is not None
        self.after_reading()

    def catch_up(self) -> None:
        """As `receive`, but also takes what the other process has sent without waking this one."""
        if not self._deaf:
            self.channel.reader.expect_quiet()
            self.receive()

    def lend(self, tensors: Sequence[Tensor], *, copies: bool = False) -> Sequence[Any]:
        """Puts tensors in the form of a message. All of them are lent or, if this raises, none.

        The other process may write to what it is lent. With `copies` it gets blocks of its own;
        otherwise the caller must not let anybody else see the tensors' blocks.
        """
        records = []
        try:
            for name, datatype, shape, data in tensors:
                records.append((name, datatype, shape, self.lend_data(data, copies)))
        except Exception:
            self.take_back(places_in(records))
            raise
        return records

    def lend_data(self, data: Any, copies: bool = False) -> object:
        """Returns small data as it is, and large data as its address and length in the heap."""
        if len(data) <= INLINE_BYTES:
            return data
        address = None if copies or type(data) is not memoryview else address_of(data)
        if address is None or address in self.lent:
            block = self._allocator.copy(data)
            address, data = block.address, block.data
        self.lent[address] = data
        return address, len(data)

    def take_back(self, places: Iterable[tuple[int, ...]]) -> None:
        """Ends the loans of tensors that the other process never looked at."""
        for place in places:
            del self.lent[place[0]]

    def close(self) -> None:
        """Frees the channel and what was lent. The other process must be dead."""
        self.closed = True
        self._stop_listening()
        if self._awaiting_room:
            self._loop.remove_reader(self.channel.writer.freed)
        self._unsent.clear()
        self.lent.clear()
        self.handlers, self.after_reading = {}, _nothing
        self.channel.close()
        del self.channel  # its mapping should not wait for the collector

    def _flush_late(self) -> None:
        self._late_flush = None
        self.flush()

    def _stop_listening(self) -> None:
        if not self._deaf:
            self._deaf = True
            self._loop.remove_reader(self.channel.reader.filled)

    def _write(self) -> None:
        unsent, writer = self._unsent, self.channel.writer
        while unsent:
            written = writer.write(unsent[0])
            if written < len(unsent[0]):
                unsent[0] = memoryview(unsent[0])[written:]
                break
            unsent.popleft()
        if bool(unsent) != self._awaiting_room:
            self._awaiting_room = bool(unsent)
            if unsent:
                self._loop.add_reader(writer.freed, self._write)
            else:
                self._loop.remove_reader(writer.freed)


def _nothing() -> None:
    pass


def places_in(records: Sequence[Any]) -> list[tuple[int, ...]]:
    """The place of each lent tensor, among what `lend` returned. A place starts with an address."""
    return [record[3] for record in records if type(record[3]) is tuple]


def new_channel(segment: int) -> Channel:
    """Makes the first process's end of a channel in an empty segment, which it takes over."""
    descriptors = Descriptors.around(segment)
    try:
        return Channel(descriptors, proxy_side=True)
    except OSError:
        close_all(descriptors)
        raise
