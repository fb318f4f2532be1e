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

`ulimit -f` caps a memfd too. Under it addresses stay the same, but the file holds only the start of
each zone's arenas: half of the file for the proxy, and the other half shared among 256 stubs.
"""

from __future__ import annotations

import mmap
import os
import resource
from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import Any

import numpy as np

from stubd_shm import linux

ZONE_BYTES = 1 << 44
FIRST_ARENA_BYTES = 1 << 26
_HEAP_BYTES = 1 << 62
_STUBS_IN_CAPPED_FILE = 256


class Block(np.ndarray[Any, np.dtype[np.uint8]]):
    """The one owner of a range of the heap in this process.

    Every memoryview, array, slice and DLPack capsule made from a block keeps it alive, so it is
    released exactly when nobody here can see it. That includes a transport that is still writing.
    """

    address: int
    # Runs wherever the last reference dies: on any thread, and inside the garbage collector.
    release: Callable[[int], object] | None = None
    # Python clears weak references only after `__del__`, so another thread can find a dying block.
    is_dying = False

    def __del__(self) -> None:
        if self.release is not None:
            self.is_dying = True
            if release := self.take_release():
                release(self.address)

    def take_release(self) -> Callable[[int], object] | None:
        """Takes over the duty to release the block. Of several threads, only one gets it."""
        release: Callable[[int], object] | None = vars(self).pop("release", None)
        return release


def pointer_to(memory: memoryview | np.ndarray[Any, Any]) -> int:
    array = memory if isinstance(memory, np.ndarray) else np.frombuffer(memory, np.uint8)
    pointer: int = array.__array_interface__["data"][0]
    return pointer


def address_of(view: memoryview) -> int | None:
    """Returns the heap address of a view of a block, or None for any other memory."""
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
        self._file_bytes = os.fstat(descriptor).st_size
        self.is_capped = self._file_bytes < _HEAP_BYTES
        self._arenas: dict[int, mmap.mmap] = {}  # by address

    @classmethod
    def create(cls) -> Heap:
        limit, _ = resource.getrlimit(resource.RLIMIT_FSIZE)
        descriptor = linux.memfd_create("stubd-tensors")
        os.ftruncate(descriptor, limit if 0 <= limit < _HEAP_BYTES else _HEAP_BYTES)
        return cls(descriptor)

    def close(self) -> None:
        self._arenas.clear()  # a mapping goes with its last block
        os.close(self.descriptor)

    @property
    def resident_bytes(self) -> int:
        return os.fstat(self.descriptor).st_blocks * 512

    def arena_bytes(self, address: int) -> int:
        """The size of the arena that starts at an address; 0 if the zone ends before it."""
        return min(address % ZONE_BYTES, self._locate(address)[1])

    def block(self, address: int, size: int, release: Callable[[int], object] | None) -> Block:
        within = address % ZONE_BYTES
        offset = within - (1 << within.bit_length() >> 1)
        arena = self._arenas.get(address - offset) or self._map_arena(address - offset)
        if not 0 < size <= len(arena) - offset:
            raise ValueError(f"{size} bytes at {address:#x} lie in no arena")
        block = Block((size,), np.uint8, arena, offset)
        block.address = address
        block.release = release
        return block

    def give_back(self, start: int, end: int) -> None:
        """Returns the pages of a range in one zone to the kernel, if it can take them.

        gVisor cannot punch holes. There the pages stay, and later blocks reuse them.
        """
        start = max(start, start - start % ZONE_BYTES + FIRST_ARENA_BYTES)
        position, room = self._locate(start)
        if (size := min(end - start, room)) > 0:
            with suppress(OSError):
                linux.punch_hole(self.descriptor, position, size)

    def make_private(self, blocks: Iterable[Block], *, copy: bool) -> None:
        """Remaps blocks where they lie, so that what this process writes to them is its own.

        With `copy`, they also stop following what other processes write. Pass every shared block
        that is in use at once: neighbours may share a page, and a page is remapped only once.
        """
        spans: list[tuple[int, int, int]] = []  # (pointer, end, address), from a page's start
        for block in sorted(blocks, key=pointer_to):
            pointer, slack = pointer_to(block), block.address % mmap.PAGESIZE
            start, end, address = pointer - slack, pointer + block.size, block.address - slack
            if spans and start < spans[-1][1]:
                start, _, address = spans.pop()
            spans.append((start, end, address))
        if spans:
            self._arenas.clear()  # they get private patches, so later blocks need new mappings
        for start, end, address in spans:
            linux.remap_private(start, end - start, self.descriptor, self._locate(address)[0])
            if copy:
                linux.copy_pages(start, end - start)

    def _map_arena(self, address: int) -> mmap.mmap | bytes:
        if address % ZONE_BYTES < FIRST_ARENA_BYTES or not (size := self.arena_bytes(address)):
            return b""
        arena = linux.map_shared(self.descriptor, size, self._locate(address)[0])
        arena.madvise(mmap.MADV_DONTDUMP)  # a core dump would fill every hole
        self._arenas[address] = arena
        return arena

    def _locate(self, address: int) -> tuple[int, int]:
        """An address's offset in the file, and how many bytes its zone has from there on."""
        zone, within = divmod(address, ZONE_BYTES)
        if not self.is_capped:
            return address, ZONE_BYTES - within
        half = self._file_bytes // 2 // mmap.PAGESIZE  # in pages, as are the next three
        share = half // _STUBS_IN_CAPPED_FILE if zone <= _STUBS_IN_CAPPED_FILE else 0
        start, size = (half + (zone - 1) * share, share) if zone else (0, half)
        within -= FIRST_ARENA_BYTES
        return start * mmap.PAGESIZE + within, max(size * mmap.PAGESIZE - within, 0)
