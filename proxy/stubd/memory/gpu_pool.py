"""One GPU's pool: arenas that the proxy owns, and the blocks in them.

Note: the life of a GPU block
-----------------------------
An exported allocation dies with its owner, so the proxy owns them all. Say stub A must send 1 MB
to stub B. A asks for a block, and the proxy lends it offset 0 of arena 7, with the arena's handle.
A opens that (once in its life) and says so, copies, waits for the device, and names the block in
its response, which ends the loan. The proxy lends it to B. When B's last view dies, B waits for
the device and releases it, and offset 0 is free. Had either been killed, its loans would have ended
when it was reaped, by which time the driver has stopped its kernels.

Freeing an arena that another process has open is undefined. So once arena 7 has lain empty for a
while, it takes no more blocks, A and B are told to close it, and it is freed when both have
answered or died.

A tensor for which the pool has no room gets an *overflow* arena of its own size. That is slower,
since the arena is allocated, opened, closed and freed for the one tensor.
"""

from __future__ import annotations

import asyncio
import itertools
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from functools import partial

from stubd.base.log import log
from stubd.memory import gpu_allocation
from stubd.memory.device_data import DeviceData, cuda_errors
from stubd_shm import cuda
from stubd_shm.allocator import Extents

_LEAST_ARENA_BYTES = 64 << 20


class Arena:
    def __init__(self, number: int, device: int, size: int, *, is_overflow: bool) -> None:
        self.number, self.device, self.size = number, device, size
        self.is_overflow = is_overflow
        with cuda_errors():
            self.bus_id = cuda.bus_id(device)
            self.pointer, self.handle = gpu_allocation.allocate_shared(device, size)
        self.extents = Extents()
        self.extents.add(0, size)
        self.used = 0
        self.used_lately = True
        self.is_closing = False
        # One function for each process that has the arena open. It tells that process to close it.
        self.importers: set[Callable[[Arena], None]] = set()


class Pool:
    def __init__(
        self, device: int, limit: int, numbers: set[int], loop: asyncio.AbstractEventLoop
    ) -> None:
        """`numbers` holds those of the arenas of all pools."""
        self.device = device
        self.limit = limit - limit % cuda.GRANULE_BYTES
        self.arenas: dict[int, Arena] = {}  # by number
        self._loop = loop
        self._has_overflowed = False
        self._numbers = numbers
        # Blocks die in finalizers, on any thread, so freeing only takes a note.
        self._freed: deque[tuple[Arena, int, int]] = deque()

    @property
    def size(self) -> int:
        return sum(arena.size for arena in self._arenas(overflow=False))

    @property
    def used(self) -> int:
        self._collect()
        return sum(arena.used for arena in self._arenas(overflow=False))

    @property
    def overflow(self) -> int:
        return sum(arena.size for arena in self._arenas(overflow=True))

    def allocate(self, size: int) -> DeviceData:
        """Returns a block, which still holds whatever its last user left there."""
        rounded = _round_up(size or 1, cuda.ALIGNMENT)
        self._collect()
        place = self._take(rounded, overflow=False)
        if place is None and self._grow(rounded):
            return self.allocate(size)
        place = place or self._take(rounded, overflow=True)
        if place is None:
            self._overflow(rounded)
            return self.allocate(size)
        arena, offset = place
        return DeviceData(arena, offset, size, partial(self._free, arena, offset, rounded))

    def trim(self) -> None:
        """Gives up the arenas that have been empty since the last call."""
        self._collect()
        for arena in list(self.arenas.values()):
            if not arena.used and not arena.used_lately:
                self._retire(arena)
            arena.used_lately = bool(arena.used)

    def forget_importer(self, arena: Arena, importer: Callable[[Arena], None]) -> None:
        arena.importers.discard(importer)
        self._free_if_closed(arena)

    def close(self) -> None:
        for arena in list(self.arenas.values()):
            self._retire(arena)

    def _arenas(self, *, overflow: bool) -> list[Arena]:
        return [arena for arena in self.arenas.values() if arena.is_overflow == overflow]

    def _take(self, size: int, *, overflow: bool) -> tuple[Arena, int] | None:
        for arena in self._arenas(overflow=overflow):
            if not arena.is_closing and (offset := arena.extents.take(size)) is not None:
                arena.used += size
                arena.used_lately = True
                return arena, offset
        return None

    def _grow(self, wanted: int) -> bool:
        if wanted <= self.limit:
            for arena in self._arenas(overflow=False):
                if not arena.used and self.size + wanted > self.limit:
                    self._retire(arena)  # too small, and in the way
        room = self.limit - self.size
        if wanted <= room:
            size = min(max(_round_up(wanted, cuda.GRANULE_BYTES), _LEAST_ARENA_BYTES), room)
            self._add_arena(size, is_overflow=False)
        return wanted <= room

    def _overflow(self, wanted: int) -> None:
        if not self._has_overflowed:
            self._has_overflowed = True
            log.warning(
                f"the pool of GPU {self.device} has no room for {wanted} bytes: {self.used} of "
                f"its {self.limit} are in use. Such tensors are allocated one by one, which is "
                f"slower. Raise the limit with --cuda-memory-pool-byte-size={self.device}:BYTES."
            )
        self._add_arena(_round_up(wanted, cuda.GRANULE_BYTES), is_overflow=True)

    def _add_arena(self, size: int, *, is_overflow: bool) -> None:
        # Numbers are reused, since an address has room for only a few million.
        number = next(each for each in itertools.count() if each not in self._numbers)
        self.arenas[number] = Arena(number, self.device, size, is_overflow=is_overflow)
        self._numbers.add(number)

    def _free(self, arena: Arena, offset: int, size: int) -> None:
        self._freed.append((arena, offset, size))
        if arena.is_overflow:
            with suppress(RuntimeError):  # the loop has closed, and the pool before it
                self._loop.call_soon_threadsafe(self._collect)

    def _retire(self, arena: Arena) -> None:
        if not arena.is_closing:
            arena.is_closing = True
            for tell_to_close in arena.importers:
                tell_to_close(arena)
            self._free_if_closed(arena)

    def _free_if_closed(self, arena: Arena) -> None:
        if arena.is_closing and not arena.importers:
            del self.arenas[arena.number]
            self._numbers.remove(arena.number)
            try:
                gpu_allocation.free_shared(self.device, arena.pointer)
            except cuda.CudaError as error:
                log.error(f"cannot free {arena.size} bytes of the pool: {error}")

    def _collect(self) -> None:
        while self._freed:
            arena, offset, size = self._freed.popleft()
            arena.extents.add(offset, offset + size)
            arena.used -= size
            if arena.is_overflow and not arena.used:
                self._retire(arena)


def _round_up(size: int, step: int) -> int:
    return size + -size % step
