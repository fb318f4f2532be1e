"""The heap as one process sees it: its own zone, and one for each process that it has started."""

from __future__ import annotations

import asyncio
import heapq
import itertools
import threading
from collections.abc import Callable, Iterator

from stubd.memory.gpu_memory import GpuMemory
from stubd_shm.allocator import Allocator
from stubd_shm.heap import FIRST_ARENA_BYTES, ZONE_BYTES, Heap

_TRIM_SECONDS = 2.0


class TensorMemory:
    def __init__(
        self,
        loop: asyncio.AbstractEventLoop,
        gpu_limits: dict[int, int],
        heap: Heap | None = None,
        zone: int = 0,
    ) -> None:
        """Makes a new heap, unless a front end passes the server's and its own zone in that."""
        self.loop = loop
        self._loop_thread = threading.get_ident()
        self.heap = heap or Heap.create()
        self.allocator = Allocator(self.heap, zone)
        self.gpu = GpuMemory(loop, self.allocator, gpu_limits)
        self.closed = False
        self._new_zones = itertools.count(1)
        self._free_zones: list[int] = []  # a min-heap
        self._trimming = loop.call_later(_TRIM_SECONDS, self._trim)

    def open_zone(self, tell_free: Callable[[int], None]) -> Zone:
        number = heapq.heappop(self._free_zones) if self._free_zones else next(self._new_zones)
        return Zone(self, number, tell_free)

    def reuse_zone(self, number: int) -> None:
        heapq.heappush(self._free_zones, number)

    def on_loop(self, action: Callable[[int], object], address: int) -> None:
        """Has the loop call `action` soon. It is for a block's finalizer, which any thread runs."""
        if self.closed:
            return
        if threading.get_ident() == self._loop_thread:
            self.loop.call_soon(action, address)  # which needs no system call
        else:
            self.loop.call_soon_threadsafe(action, address)

    def close(self) -> None:
        self.closed = True
        self._trimming.cancel()
        self.gpu.close()
        self.heap.close()

    def _trim(self, steps: Iterator[bool] | None = None) -> None:
        steps = steps or self.allocator.trim_in_steps()
        if next(steps, False):
            self._trimming = self.loop.call_later(0, self._trim, steps)
        else:
            self._trimming = self.loop.call_later(_TRIM_SECONDS, self._trim)
            for pool in self.gpu.pools.values():
                pool.trim()


class Zone:
    """The blocks that a stub or front end has handed over. They stay readable after its death."""

    def __init__(self, memory: TensorMemory, number: int, tell_free: Callable[[int], None]) -> None:
        self.number = number
        self._memory = memory
        self._tell_free: Callable[[int], None] | None = tell_free
        self._sizes: dict[int, int] = {}  # by address
        self._unmapped = number * ZONE_BYTES + FIRST_ARENA_BYTES  # see `map_up_to`

    def map_up_to(self, address: int) -> bool:
        """Sees to it that `adopt` needs no new mapping up to an address. False if that fails."""
        try:
            while self._unmapped <= address:
                self._memory.heap.block(self._unmapped, 1, None)
                self._unmapped += self._unmapped % ZONE_BYTES
        except (MemoryError, OSError):
            return False
        return True

    def adopt(self, address: int, size: int) -> memoryview:
        if address // ZONE_BYTES != self.number or address in self._sizes:
            raise ValueError(f"the block at {address:#x} is not its sender's to give")
        block = self._memory.heap.block(address, size, self._release)
        self._sizes[address] = size
        return block.data

    def retire(self) -> None:
        """Frees a dead process's pages, except those of the blocks that it had handed over."""
        self._tell_free = None
        start = self.number * ZONE_BYTES
        for address, size in sorted(self._sizes.items()):
            self._memory.heap.give_back(start, address)
            start = address + size
        self._memory.heap.give_back(start, (self.number + 1) * ZONE_BYTES)
        self._reuse_if_empty()

    def _release(self, address: int) -> None:
        self._memory.on_loop(self._forget, address)

    def _forget(self, address: int) -> None:
        size = self._sizes.pop(address)
        if self._tell_free is not None:
            self._tell_free(address)
        elif not self._memory.closed:
            self._memory.heap.give_back(address, address + size)  # a neighbour may share a page
            self._reuse_if_empty()

    def _reuse_if_empty(self) -> None:
        if not self._sizes:
            self._memory.heap.give_back(self.number * ZONE_BYTES, (self.number + 1) * ZONE_BYTES)
            self._memory.reuse_zone(self.number)
