"""GPU tensors into and out of messages, by the rule of "move or copy" in moves.py.

Every block is the proxy's and is only lent to this process, even one that it asked for. Kernels
outlive the arrays that they were given, so the device is synchronised before a loan ends.

Note: dropped blocks
--------------------
Synchronising ruins a CUDA graph that any thread is capturing, CUDA cannot be asked whether one is,
and the garbage collector may drop a block in the middle of a capture. So a dropped block is only
noted, with its thread. Say thread T drops it. It is released when T has ended or is back in stubd's
code: after `execute`, or sending a response or a call. T may never come back, so the block also
goes with any thread's response or call, if the model has used a block since its last one.
"""

from __future__ import annotations

import sys
import threading
from collections.abc import Callable
from functools import partial
from itertools import accumulate
from typing import Any

from stubd_shm import cuda, messages
from stubd_shm.allocator import Allocator
from stubd_stub.api.errors import TritonModelException
from stubd_stub.device_memory import DeviceBlock, DeviceMemory
from stubd_stub.link import Link, Message
from stubd_stub.moves import Movable, Mover, Record


class DeviceTransfer(Mover[DeviceBlock]):
    def __init__(self, link: Link, ask: Callable[..., Any], host: Allocator) -> None:
        super().__init__()
        self._link = link
        self._ask = ask
        self._host = host
        self._arenas: dict[int, tuple[int, int]] = {}  # device and pointer, by number
        self._has_pool = {messages.HOST: False}  # by device, once the proxy has been asked
        self._opening = threading.Lock()
        self.dropped: list[tuple[int, int, int]] = []  # address, device and thread; see the note
        self.used_a_block = False  # since the last response or call
        link.handlers[messages.CLOSE_ARENA] = self._close_arena

    def borrow(self, place: tuple[int, int, int, str, bytes]) -> DeviceMemory:
        block = DeviceBlock(place, self._locate, self._give_back)
        return DeviceMemory(block.device, block.size, block)

    def zeros(self, device: int, size: int) -> DeviceMemory:
        memory = self.borrow(self._ask("allocate_on_device", device, size))
        cuda.zero(device, memory.pointer, size)
        return memory

    def into_pool(self, pieces: list[DeviceMemory]) -> list[DeviceMemory]:
        """Copies the pieces of one tensor into one block, from which each can be sent as it is.

        Sending them one by one would ask the proxy for a block each time.
        """
        device, sizes = pieces[0].device, [each.nbytes for each in pieces]
        is_aligned = not any(each.pointer % cuda.ALIGNMENT for each in pieces)
        if is_aligned and self._find(pieces[0].pointer, sum(sizes)):
            return pieces
        *starts, total = accumulate((size + -size % cuda.ALIGNMENT for size in sizes), initial=0)
        if (block := self._allocate(device, total)) is None:
            return pieces
        whole = DeviceMemory(device, total, block)
        copies = [whole.part(start, size) for start, size in zip(starts, sizes, strict=True)]
        pairs = zip(copies, pieces, strict=True)
        cuda.synchronize(device)
        cuda.copy(device, *[(copy.pointer, piece.pointer, piece.nbytes) for copy, piece in pairs])
        return copies

    def has_pool(self, device: int) -> bool:
        """Whether the proxy can hold tensors on a GPU. The first call has it get ready to."""
        if device not in self._has_pool:
            self._has_pool[device] = self._ask("start_gpu", device)
        return self._has_pool[device]

    def release_dropped(self, *, is_sending: bool = False) -> None:
        """Releases the dropped blocks if that is safe: see "dropped blocks"."""
        droppers = {thread for _, _, thread in self.dropped.copy()}
        is_due = threading.get_ident() in droppers
        if is_sending and self.used_a_block:
            is_due, self.used_a_block = True, False
        if not droppers or self._link.detached:
            return
        if not is_due and droppers <= sys._current_frames().keys():
            return
        with self.tracking:  # finalizers only append, so they need no lock
            taken = self.dropped.copy()
            del self.dropped[: len(taken)]
        try:
            for device in {device for _, device, _ in taken}:
                cuda.synchronize(device)
        except cuda.CudaError:
            self.dropped += taken
            self._report_poison()
            return
        for address, _, _ in taken:
            self._link.post((messages.RELEASE, address))

    def describe(
        self, memory: DeviceMemory, record: Record, movable: Movable | None, to_device: bool
    ) -> None:
        if not to_device:
            record[3] = self._attempt(self._send_to_host, memory)
        elif movable is None or not self._note_movable(memory, record, movable):
            record[3] = self._attempt(self._send_copy, memory)

    def send_part(self, block: DeviceBlock, start: int, end: int) -> object:
        def send() -> object:
            part = DeviceMemory(block.device, end - start, None, block.pointer + start)
            return self._send_copy(part)

        return self._attempt(send)

    def stop_if_poisoned(self) -> None:
        """Has the stub killed, with its requests in hand, if a failure left CUDA unusable."""
        if self._report_poison():
            threading.Event().wait()  # for the proxy to kill this process

    def _report_poison(self) -> bool:
        if error := cuda.sticky_error():
            self._link.send((messages.TELL, "cuda_is_poisoned", (error,)))
        return bool(error)

    def _attempt(self, action: Callable[..., Any], *arguments: object) -> Any:
        """Runs `action`. A failure is sent in the tensor's place, so other blocks are not lost."""
        try:
            return action(*arguments)
        except (cuda.CudaError, TritonModelException) as error:
            self.stop_if_poisoned()
            return str(error)

    def _note_movable(self, memory: DeviceMemory, record: Record, movable: Movable) -> bool:
        owner, size = memory.owner, memory.nbytes
        found = (owner, 0) if isinstance(owner, DeviceBlock) else self._find(memory.pointer, size)
        if found is None or not size:
            return False
        block, start = found
        if start % cuda.ALIGNMENT or not self._note(block, start, size, record, movable):
            return False
        movable[block.address].fence = partial(self._fence, block.address, block.busy)
        return True

    def _fence(self, address: int, busy: list[int | None]) -> str | None:
        failure: str | None = None
        if busy[0] is not None and (failure := self._attempt(cuda.synchronize, busy[0])):
            self._give_back(address, busy[0])
        return failure

    def _allocate(self, device: int, size: int) -> DeviceBlock | None:
        """Returns None if the proxy has no pool on that GPU, or the GPU itself is full."""
        if not self.has_pool(device):
            return None
        try:
            place = self._ask("allocate_on_device", device, size)
        except TritonModelException:
            return None
        block = DeviceBlock(place, self._locate, self._give_back)
        if mismatch := _renumbering(block):
            self._link.send((messages.TELL, "cannot_use_pool", (device, mismatch)))
            self._has_pool[device] = False
            return None
        return block

    def _send_copy(self, memory: DeviceMemory) -> bytearray | tuple[int, int, int, int]:
        device, size, source = memory.device, memory.nbytes, memory.pointer
        if (block := self._allocate(device, size)) is None:
            return self._send_to_host(memory)
        cuda.synchronize(device)
        cuda.copy(device, (block.pointer, source, size))
        block.release = None  # the message ends the loan
        return block.address, size, 0, size

    def _send_to_host(self, memory: DeviceMemory) -> bytearray | tuple[int, int, int, int]:
        device, size = memory.device, memory.nbytes
        cuda.synchronize(device)
        if size <= messages.INLINE_BYTES:
            inline = bytearray(size)
            cuda.download(device, memoryview(inline), memory.pointer)
            return inline
        block = self._host.allocate(size)
        cuda.download(device, block.data, memory.pointer)
        block.release = None  # the proxy says when it is free
        return block.address, size, 0, size

    def _locate(self, block: DeviceBlock) -> int:
        number, offset = divmod(block.address - messages.DEVICE_BASE, messages.ARENA_SPAN)
        if self._link.detached:
            raise cuda.CudaError("CUDA cannot be used in a process forked from the model's")
        with self._opening:
            if number not in self._arenas:
                if mismatch := _renumbering(block):
                    raise cuda.CudaError(mismatch)
                self._arenas[number] = block.device, cuda.open_handle(block.device, block.handle)
                self._link.send((messages.TELL, "opened_arena", (block.device, number)))
        pointer = self._arenas[number][1] + offset
        self._track(block, pointer)
        self.used_a_block = True
        return pointer

    def _close_arena(self, message: Message) -> None:
        if not self._attempt(cuda.close_handle, *self._arenas.pop(message[1])):
            self._link.send((messages.TELL, "closed_arena", (message[1],)))

    def _give_back(self, address: int, busy_device: int | None) -> None:
        """Runs in a finalizer, so it makes no CUDA call and takes no lock."""
        if busy_device is None:
            self._link.post((messages.RELEASE, address))
        else:
            self.dropped.append((address, busy_device, threading.get_ident()))


def _renumbering(block: DeviceBlock) -> str | None:
    """Says so if the block's GPU has another number here. CUDA might open it as a peer's memory."""
    if (here := cuda.bus_id(block.device)) == block.bus_id:
        return None
    return (
        f"GPU {block.device} is {here} for this model, but {block.bus_id} for the server. Set "
        "CUDA_VISIBLE_DEVICES and CUDA_DEVICE_ORDER for the whole server, not for one model."
    )
