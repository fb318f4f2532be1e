"""Tensors into and out of messages, by the rule of "move or copy" in moves.py."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from stubd_shm import linux, messages
from stubd_shm.allocator import Allocator
from stubd_shm.copying import copy_into
from stubd_shm.datatypes import BY_NAME, BYTES
from stubd_shm.heap import Block, Heap, pointer_to
from stubd_shm.messages import DEVICE_BASE, INLINE_BYTES, DeviceOutputs
from stubd_stub.api.tensor import Array, DeviceTensor, Tensor, tensor_over
from stubd_stub.device_transfer import DeviceTransfer
from stubd_stub.link import Link
from stubd_stub.moves import Movable, Mover, Record

_ALIGNMENT = 16  # what malloc gives, and so what native code may assume of any array


class Transfer(Mover[Block]):
    def __init__(self, link: Link, heap: Heap, zone: int, ask: Callable[..., Any]) -> None:
        super().__init__()
        self.heap = heap
        self.allocator = Allocator(heap, zone)
        self.device = DeviceTransfer(link, ask, self.allocator)
        # An express batch's inputs. Releasing one only removes it from here: see express.py.
        self.watched: set[int] = set()
        self._link = link

    def receive(self, records: tuple[Any, ...]) -> list[Tensor]:
        tensors: list[Tensor] = []
        for name, datatype_name, shape, data in records:
            datatype = BY_NAME[datatype_name]
            buffer: bytearray | Array
            if type(data) is bytes:
                buffer = bytearray(data)
            elif data[0] < DEVICE_BASE:
                buffer = self._borrow(*data)
            else:
                tensors.append(DeviceTensor(name, datatype, shape, self.device.borrow(data)))
                continue
            memory: Array
            if datatype is BYTES:
                memory = np.ndarray(len(buffer), np.uint8, buffer)
            else:
                memory = np.ndarray(shape, datatype.storage, buffer)
            tensors.append(tensor_over(name, datatype, shape, memory))
        return tensors

    def allocate(self, size: int) -> Array:
        with self.tracking:
            try:
                block = self.allocator.allocate(size)
            except MemoryError:  # see `_send_copy`
                return np.empty(size, np.uint8)
            return self._track(block, pointer_to(block))

    def describe(
        self, tensors: list[Tensor], to_device: DeviceOutputs, movable: Movable | None = None
    ) -> list[Record]:
        """Turns tensors into a message's records. `settle` completes those left in `movable`."""
        if self.device.dropped or self.device.used_a_block:
            self.device.release_dropped(is_sending=True)
        records = []
        for tensor in tensors:
            memory: Any = tensor._memory
            record: Record = [tensor._name, tensor._datatype.name, tensor._shape, None]
            if tensor._is_on_device:
                stays = to_device is True or tensor._name in to_device
                self.device.describe(memory, record, movable, stays)
            elif memory.nbytes <= INLINE_BYTES:
                record[3] = memory.tobytes()
            elif movable is None or not self._note_movable(memory, record, movable):
                record[3] = self._send_copy(memory)
            records.append(record)
        return records

    def send_part(self, block: Block, start: int, end: int) -> object:
        return self._send_copy(block.data[start:end])

    def stop_watching(self, address: int) -> bool:
        """Whether the block was being watched. Of several threads, only one hears that it was."""
        try:
            self.watched.remove(address)
        except KeyError:
            return False
        return True

    def live_blocks(self) -> list[Block]:
        with self.tracking:
            return list(self._blocks.values())

    def leave_heap(self) -> None:
        """Turns every live block into ordinary memory at the same place, and ends its lease.

        A fork then treats it as it does any other array. It is copied if it is sent.
        """
        with self.tracking:
            taken = [(block, block.take_release()) for block in self.live_blocks()]
            taken = [(block, release) for block, release in taken if release or not block.is_dying]
            self._blocks.clear()
            self.heap.make_private([block for block, _ in taken], copy=True)
            for block, release in taken:
                if release:  # else another thread's batch is about to send it
                    block.release = partial(_drop_copy, pointer_to(block), block.size)
                    release(block.address)

    def _borrow(self, address: int, length: int) -> Array:
        with self.tracking:
            block = self.heap.block(address, length, self._release)
            if not address % _ALIGNMENT:
                return self._track(block, pointer_to(block))
            aligned = self.allocate(length)
            copy_into(aligned.data, block.data)
            return aligned

    def _release(self, address: int) -> None:
        if not self.stop_watching(address):
            self._link.post((messages.RELEASE, address))

    def _send_copy(self, memory: Array | memoryview) -> tuple[int, int, int, int] | bytes:
        try:
            block = self.allocator.copy(memory)
        except MemoryError:  # the zone is small under `ulimit -f`, but a message has no limit
            return memory.tobytes()
        block.release = None  # the proxy says when it is free
        return block.address, block.size, 0, block.size

    def _note_movable(self, memory: Array, record: Record, movable: Movable) -> bool:
        with self.tracking:
            found = self._find(pointer_to(memory), memory.nbytes)
            return found is not None and self._note(*found, memory.nbytes, record, movable)


def _drop_copy(pointer: int, size: int, _address: int) -> None:
    """Frees a dead block that had left the heap. Its mapping may live on for another block."""
    linux.drop_pages(pointer, size)
