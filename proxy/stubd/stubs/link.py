"""The proxy's end of the channel to a stub. Sending never blocks: the excess waits here."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Sequence
from typing import Any

from stubd.base.errors import ServingError
from stubd.base.faults import as_serving_error
from stubd.base.log import log
from stubd.inference.request import Tensor
from stubd.memory.device_data import DeviceData
from stubd.memory.gpu_pool import Arena
from stubd.memory.tensor_memory import TensorMemory
from stubd.stubs.gpu_loans import Borrower
from stubd_shm import linux, messages
from stubd_shm.channel import Channel, Descriptors, close_all
from stubd_shm.codes import Code
from stubd_shm.heap import address_of
from stubd_shm.messages import ARENA_SPAN, DEVICE_BASE, INLINE_BYTES

Message = tuple[Any, ...]
# The blocks that one message has named so far, by address, or why one could not be mapped.
Adopted = dict[int, memoryview | str]


class Link:
    def __init__(self, memory: TensorMemory, segment: int, on_garbage: Callable[[], None]) -> None:
        """`on_garbage` must end the other process: nothing more that it says can be trusted."""
        self._loop = memory.loop
        self._allocator = memory.allocator
        self._gpu = memory.gpu
        self._on_garbage = on_garbage
        descriptors = Descriptors.around(segment)
        try:
            self.channel = Channel(descriptors, proxy_side=True)
        except OSError:
            close_all(descriptors)
            raise
        self.zone = memory.open_zone(lambda address: self.send((messages.FREE, address)))
        # Host and GPU blocks by address, until released or moved back.
        self.lent: dict[int, Any] = {}
        self.borrower = Borrower(memory.gpu, self)
        self.handlers: dict[int, Callable[[Message], object]] = {
            messages.RELEASE: lambda message: self.lent.pop(message[1])
        }
        self.outbox: list[bytes] = []  # packed messages; whoever appends here must see to a flush
        self.messages_received = 0
        self._unsent: deque[bytes | memoryview] = deque()
        self._awaiting_room = self.closed = self._deaf = False
        self._loop.add_reader(self.channel.reader.filled, self.receive)

    def send(self, message: Message) -> None:
        """Sends a message at the end of this turn of the loop, with any others, in one wake-up."""
        if not self.closed:
            if not self.outbox:
                self._loop.call_soon(self.flush)
            self.outbox.append(self.channel.pack(message))

    def flush(self) -> None:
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
        handlers = self.handlers
        try:
            for message in self.channel.receive():
                self.messages_received += 1
                try:
                    handlers[message[0]](message)
                except (MemoryError, OSError):  # the proxy's own trouble, which no message causes
                    log.exception("internal error while handling a stub's message")
        except Exception:
            log.exception("a stub sent a message that cannot be handled")
            self._stop_listening()
            self._on_garbage()

    def lend(self, tensors: Sequence[Tensor], *, copies: bool = False) -> Sequence[Any]:
        """Puts tensors in the form of a message. All of them are lent or, if this raises, none.

        The other process may write to what it is lent. With `copies` it gets blocks of its own;
        otherwise the caller must not let anybody else see the tensors' blocks.
        """
        records = []
        try:
            for name, datatype, shape, data in tensors:
                records.append((name, datatype, shape, self._lend_data(data, copies)))
        except Exception:
            self.take_back(records)
            raise
        return records

    def lend_device(self, data: DeviceData) -> tuple[int, int, int, bytes]:
        arena = data.allocation
        assert isinstance(arena, Arena)
        address = DEVICE_BASE + arena.number * ARENA_SPAN + data.offset
        self.lent[address] = data
        return address, len(data), arena.device, arena.handle

    def lent_bytes(self, *, on_device: bool) -> int:
        return sum(len(data) for at, data in self.lent.items() if (at >= DEVICE_BASE) == on_device)

    def take_back(self, records: Sequence[Any]) -> None:
        """Ends the loans of tensors that the stub never looked at."""
        for _, _, _, data in records:
            if type(data) is tuple:
                del self.lent[data[0]]

    def adopt(self, records: Sequence[Any], adopted: Adopted) -> Sequence[Tensor]:
        """The reverse of `lend`. What a stub wrote is input, so each place is checked.

        If the stub could not send a tensor, or the proxy cannot map it, this takes the others and
        then raises ServingError.
        """
        tensors = [
            (name, datatype, shape, self._adopt_data(data, adopted))
            for name, datatype, shape, data in records
        ]
        for name, _, _, data in tensors:
            if type(data) is str:
                raise ServingError(f"cannot send tensor '{name}': {data}", Code.UNAVAILABLE)
        return tensors

    def close(self) -> None:
        """Frees the channel and the other process's memory. That process must be dead."""
        self.closed = True
        self._stop_listening()
        if self._awaiting_room:
            self._loop.remove_reader(self.channel.writer.freed)
        self._unsent.clear()
        self.lent.clear()
        self.borrower.on_death()
        self.handlers = {}
        self.zone.retire()
        self.channel.close()
        del self.channel  # its mapping should not wait for the collector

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

    def _lend_data(self, data: bytes | memoryview | DeviceData, copies: bool) -> object:
        if isinstance(data, DeviceData):
            return self.lend_device(self._gpu.copy(data, data.device) if copies else data)
        if len(data) <= INLINE_BYTES:
            return data
        if copies or type(data) is not memoryview or (address := address_of(data)) is None:
            block = self._allocator.copy(data)
            address, data = block.address, block.data
        self.lent[address] = data
        return address, len(data)

    def _adopt_data(self, data: Any, adopted: Adopted) -> Any:
        """The tensor's bytes, or as text the reason why there are none."""
        if type(data) is bytes or type(data) is str:
            return data
        address, size, offset, length = data
        if address in self.lent and address not in adopted:
            adopted[address] = self.lent.pop(address)
        elif address not in adopted:
            try:
                adopted[address] = self.zone.adopt(address, size)
            except (MemoryError, OSError) as error:
                adopted[address] = as_serving_error(error).message
                self.send((messages.FREE, address))
        block = adopted[address]
        if isinstance(block, str):
            return block
        if not 0 <= offset <= offset + length <= len(block):
            raise ValueError(f"{length} bytes at offset {offset} of a block of {len(block)}")
        return block[offset : offset + length]


def anonymous_segment() -> int:
    """A segment with no name, for a forked worker. Nobody looks up its health record."""
    return linux.memfd_create("stubd-worker")
