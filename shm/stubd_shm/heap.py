"""The memory in which large tensors live: one sparse memfd that every process of a server holds.

    zone 0: the proxy's          zone 1: a stub's             ...
    +----------------------------+----------------------------+
    0                            16 TiB

    within a zone:  | unused | arena of 64 MiB | arena of 128 MiB | arena of 256 MiB | ...
                    0        64 MiB            128 MiB            256 MiB

An address is an offset in the file, so it means the same everywhere and names its own arena, which
a process maps when it first meets it. Each zone has one allocator, in its owner's private memory:
nothing is locked or half-updated when a stub dies. Only touched pages cost memory; they do not
count against /dev/shm, and they vanish with the last process.
"""

from __future__ import annotations

import mmap
import os
from collections.abc import Callable
from typing import Any

import numpy as np

from stubd_shm import linux

ZONE_BYTES = 1 << 44
FIRST_ARENA_BYTES = 1 << 26
_HEAP_BYTES = 1 << 62


class Block(np.ndarray[Any, np.dtype[np.uint8]]):
    """The one owner of a range of the heap in this process.

    Every memoryview, array, slice and DLPack capsule made from a block keeps it alive, so it is
    released exactly when nobody here can see it. That includes a transport that is still writing.
    """

    address: int
    # Runs wherever the last reference dies: on any thread, and inside the garbage collector.
    release: Callable[[int], object] | None = None

    def __del__(self) -> None:
        if self.release is not None:
            self.release(self.address)


def pointer_to(memory: memoryview | np.ndarray[Any, Any]) -> int:
    array = memory if isinstance(memory, np.ndarray) else np.frombuffer(memory, np.uint8)
    pointer: int = array.__array_interface__["data"][0]
    return pointer


def address_of(view: memoryview) -> int | None:
    """Where in the heap a view of a block lies; None for any other memory."""
    block: object = view.obj
    if not isinstance(block, Block):
        return None
    if view.nbytes == block.size:
        return block.address
    return block.address + pointer_to(view) - pointer_to(block)


def round_to_pages(size: int) -> int:
    return -(-size // mmap.PAGESIZE) * mmap.PAGESIZE


class Heap:
    def __init__(self, descriptor: int) -> None:
        self.descriptor = descriptor
        self._arenas: dict[int, mmap.mmap] = {}  # by address

    @classmethod
    def create(cls) -> Heap:
        descriptor = linux.memfd_create("stubd-tensors")
        os.ftruncate(descriptor, _HEAP_BYTES)
        return cls(descriptor)

    def close(self) -> None:
        self._arenas.clear()  # a mapping goes with its last block
        os.close(self.descriptor)

    @property
    def resident_bytes(self) -> int:
        return os.fstat(self.descriptor).st_blocks * 512

    def block(self, address: int, size: int, release: Callable[[int], object]) -> Block:
        arena_size = 1 << (address % ZONE_BYTES).bit_length() >> 1
        offset = address % ZONE_BYTES - arena_size
        if arena_size < FIRST_ARENA_BYTES or not 0 < size <= arena_size - offset:
            raise ValueError(f"{size} bytes at {address:#x} lie in no arena")
        arena = self._arenas.get(address - offset)
        if arena is None:
            arena = mmap.mmap(self.descriptor, arena_size, offset=address - offset)
            arena.madvise(mmap.MADV_DONTDUMP)  # a core dump would fill every hole
            self._arenas[address - offset] = arena
        block = Block((size,), np.uint8, arena, offset)
        block.address = address
        block.release = release
        return block

    def give_back(self, start: int, end: int) -> None:
        """Returns pages to the kernel. They read as zeros from then on, in every process."""
        if start < end:
            linux.punch_hole(self.descriptor, start, end - start)

    def make_private(self, block: Block) -> None:
        """Turns a block copy-on-write where it lies, as a forked child expects of its memory."""
        slack = block.address % mmap.PAGESIZE
        place = pointer_to(block) - slack, block.size + slack
        linux.remap_private(*place, self.descriptor, block.address - slack)
