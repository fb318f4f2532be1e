"""The proxy's end of the channel to a stub, which may move blocks back and use a GPU."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from stubd.base.errors import ServingError
from stubd.base.faults import as_serving_error
from stubd.inference.request import Tensor
from stubd.memory.device_data import DeviceData
from stubd.memory.gpu_pool import Arena
from stubd.memory.link import BaseLink, new_channel
from stubd.memory.link import Message as Message
from stubd.memory.tensor_memory import TensorMemory
from stubd.stubs.gpu_loans import Borrower
from stubd_shm import linux, messages
from stubd_shm.codes import Code
from stubd_shm.messages import ARENA_SPAN, DEVICE_BASE

# The blocks that one message has named so far, by address, or why one could not be mapped.
Adopted = dict[int, memoryview | str]


class Link(BaseLink):
    def __init__(self, memory: TensorMemory, segment: int, on_garbage: Callable[[], None]) -> None:
        super().__init__(memory, new_channel(segment), on_garbage)
        self._gpu = memory.gpu
        self.zone = memory.open_zone(lambda address: self.send_later((messages.FREE, address)))
        self.borrower = Borrower(memory.gpu, self)

    def lend_data(self, data: Any, copies: bool = False) -> object:
        if isinstance(data, DeviceData):
            return self.lend_device(self._gpu.copy(data, data.device) if copies else data)
        return BaseLink.lend_data(self, data, copies)

    def lend_in_place(self, blocks: Mapping[tuple[int, int], memoryview]) -> list[tuple[int, int]]:
        """Lends the blocks that a front end has named in a packed request. Returns their places."""
        for (address, _), block in blocks.items():
            self.lent[address] = block
        return list(blocks)

    def lend_device(self, data: DeviceData) -> tuple[int, int, int, str, bytes]:
        arena = data.allocation
        assert isinstance(arena, Arena)
        address = DEVICE_BASE + arena.number * ARENA_SPAN + data.offset
        self.lent[address] = data
        return address, len(data), arena.device, arena.bus_id, arena.handle

    def lent_bytes(self, *, on_device: bool) -> int:
        return sum(len(data) for at, data in self.lent.items() if (at >= DEVICE_BASE) == on_device)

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
        super().close()
        self.borrower.on_death()
        self.zone.retire()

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
