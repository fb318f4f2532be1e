"""Hands out the blocks of one zone of the heap, to the one process that owns the zone."""

from __future__ import annotations

import threading
from bisect import bisect_left, insort
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from stubd_shm.copying import copy_into
from stubd_shm.heap import FIRST_ARENA_BYTES, ZONE_BYTES, Block, Heap, round_to_pages

_TRIM_STEP_BYTES = 16 << 20


class Extents:
    """Free ranges, merged with their neighbours and taken by best fit."""

    def __init__(self) -> None:
        self.by_start: dict[int, int] = {}  # start -> end
        self._by_end: dict[int, int] = {}
        self._by_size: list[tuple[int, int]] = []  # (size, start), sorted

    def add(self, start: int, end: int) -> None:
        if start in self._by_end:
            start = self._by_end[start]
            self._remove(start)
        if end in self.by_start:
            end = self._remove(end)
        self.by_start[start] = end
        self._by_end[end] = start
        insort(self._by_size, (end - start, start))

    def take(self, size: int) -> int | None:
        index = bisect_left(self._by_size, (size, 0))
        if index == len(self._by_size):
            return None
        start = self._by_size[index][1]
        end = self._remove(start)
        if start + size < end:
            self.add(start + size, end)
        return start

    def _remove(self, start: int) -> int:
        end = self.by_start.pop(start)
        del self._by_end[end]
        del self._by_size[bisect_left(self._by_size, (end - start, start))]
        return end


class Allocator:
    """Allocates one zone's blocks. `_sizes` records those in use; `_extents` indexes the rest.

    A KeyboardInterrupt or a MemoryError can cut an update of the index short at any line. The next
    call then finds `_is_updating` still set, and rebuilds the index from the record.
    """

    def __init__(self, heap: Heap, zone: int) -> None:
        self._heap = heap
        self._base = zone * ZONE_BYTES
        self._arenas: list[tuple[int, int]] = []  # (start, end)
        self._is_updating = False
        self._extents = Extents()
        self._sizes: dict[int, int] = {}  # of the blocks in use, by address
        self._lock = threading.Lock()
        self._busy_until: dict[int, int] = {}  # in each free extent's arena, since the last trim
        self._has_idle_pages = False
        # Freeing runs in finalizers, which may interrupt this very class, so it only takes a note.
        self._freed: deque[int] = deque()
        self.free: Callable[[int], None] = self._freed.append

    @property
    def free_bytes(self) -> int:
        with self._lock:
            self._collect()
            return ZONE_BYTES - sum(self._sizes.values())

    def allocate(self, size: int) -> Block:
        """Returns a page-aligned block, which still holds whatever its last user left there."""
        rounded = round_to_pages(size)
        with self._lock:
            self._collect()
            self._is_updating = True
            while (address := self._extents.take(rounded)) is None:
                self._add_arena(size)
            try:
                block = self._heap.block(address, size, None)
            except OSError as error:
                raise MemoryError(f"cannot map {size} bytes of tensor memory: {error}") from None
            arena = self._arena_of(address)
            self._busy_until[arena] = max(self._busy_until.get(arena, 0), address + rounded)
            try:
                self._sizes[address] = rounded
                block.release = self.free
            except BaseException:
                block.release = None
                self._sizes.pop(address, None)
                raise
            self._is_updating = False
        return block

    def copy(self, memory: bytes | bytearray | memoryview | np.ndarray[Any, Any]) -> Block:
        source = (
            memory.reshape(-1).view(np.uint8).data if isinstance(memory, np.ndarray) else memory
        )
        block = self.allocate(len(source))
        copy_into(block.data, source)
        return block

    def trim(self) -> None:
        """Gives back the free pages that no allocation has reached since the last call."""
        for _ in self.trim_in_steps():
            pass

    def trim_in_steps(self) -> Iterator[bool]:
        """Trims piece by piece, as a gigabyte takes 0.3 s. Allocating between steps is safe."""
        with self._lock:
            self._collect()
            idle = [
                (max(start, self._busy_until.get(self._arena_of(start), 0)), end)
                for start, end in (self._extents.by_start.items() if self._has_idle_pages else ())
            ]
            self._has_idle_pages = bool(self._busy_until)
            self._busy_until.clear()
        for start, end in idle:
            for cut in range(start, end, _TRIM_STEP_BYTES):
                with self._lock:
                    busy_until = self._busy_until.get(self._arena_of(start), 0)
                    self._heap.give_back(max(cut, busy_until), min(cut + _TRIM_STEP_BYTES, end))
                yield True

    def _collect(self) -> None:
        if self._is_updating:
            self._rebuild_extents()
        freed = self._freed
        self._is_updating = True
        while freed:
            self._has_idle_pages = True
            address = freed[0]  # it leaves the queue last, so that no interruption loses it
            if size := self._sizes.pop(address, 0):
                self._extents.add(address, address + size)
            freed.popleft()
        self._is_updating = False

    def _rebuild_extents(self) -> None:
        self._extents = Extents()
        used = deque(sorted(self._sizes.items()))
        for start, end in self._arenas:
            while used and used[0][0] < end:
                address, size = used.popleft()
                if start < address:
                    self._extents.add(start, address)
                start = address + size
            if start < end:
                self._extents.add(start, end)

    def _add_arena(self, wanted: int) -> None:
        offset = FIRST_ARENA_BYTES << len(self._arenas)
        start = self._base + offset
        if offset == ZONE_BYTES or not (size := self._heap.arena_bytes(start)):
            advice = ", which `ulimit -f` caps. Raise that limit" if self._heap.is_capped else ""
            raise MemoryError(f"no room for {wanted} bytes of tensor memory{advice}")
        # Arenas are mapped one by one. Leaving out a page keeps their extents from merging.
        end = start + size - round_to_pages(1)
        self._arenas.append((start, end))
        self._extents.add(start, end)

    def _arena_of(self, address: int) -> int:
        return (address - self._base).bit_length()
