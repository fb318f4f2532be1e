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
"""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Iterator
from functools import partial

from stubd.base.errors import ServingError
from stubd.base.log import log
from stubd.base.tasks import Progress
from stubd.memory.device_data import DeviceData, cuda_errors
from stubd_shm import cuda
from stubd_shm.allocator import Extents
from stubd_shm.codes import Code

_LEAST_ARENA_BYTES = 64 << 20


class Arena:
    def __init__(self, number: int, device: int, size: int) -> None:
        self.number, self.device, self.size = number, device, size
        with cuda_errors():
            self.pointer, self.handle = cuda.allocate_shared(device, size)
        self.extents = Extents()
        self.extents.add(0, size)
        self.used = 0
        self.used_lately = True
        self.is_closing = False
        # One function for each process that has the arena open. It tells that process to close it.
        self.importers: set[Callable[[Arena], None]] = set()


class Pool:
    def __init__(
        self, device: int, limit: int, numbers: Iterator[int], shrinking: Progress
    ) -> None:
        self.device = device
        self.limit = limit - limit % cuda.GRANULE_BYTES
        self.arenas: dict[int, Arena] = {}  # by number
        self.shrinking = shrinking  # notified when an arena is freed
        self._numbers = numbers
        # Blocks die in finalizers, on any thread, so freeing only takes a note.
        self._freed: deque[tuple[Arena, int, int]] = deque()

    @property
    def size(self) -> int:
        return sum(arena.size for arena in self.arenas.values())

    @property
    def used(self) -> int:
        self._collect()
        return sum(arena.used for arena in self.arenas.values())

    @property
    def is_shrinking(self) -> bool:
        return any(arena.is_closing for arena in self.arenas.values())

    def allocate(self, size: int) -> DeviceData:
        """Returns a block, which still holds whatever its last user left there."""
        rounded = _round_up(size or 1, cuda.ALIGNMENT)
        self._collect()
        for arena in self.arenas.values():
            if not arena.is_closing and (offset := arena.extents.take(rounded)) is not None:
                arena.used += rounded
                arena.used_lately = True
                release = partial(self._freed.append, (arena, offset, rounded))
                return DeviceData(arena, offset, size, release)
        self._grow(rounded)
        return self.allocate(size)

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

    def _grow(self, wanted: int) -> None:
        if wanted <= self.limit:
            for arena in list(self.arenas.values()):
                if not arena.used and self.size + wanted > self.limit:
                    self._retire(arena)  # too small, and in the way
        room = self.limit - self.size
        if wanted > room:
            raise ServingError(
                f"the pool of GPU {self.device} has no room for {wanted} bytes: {self.used} of "
                f"its {self.limit} are in use. Raise the limit with "
                f"--cuda-memory-pool-byte-size={self.device}:BYTES.",
                Code.UNAVAILABLE,
            )
        size = min(max(_round_up(wanted, cuda.GRANULE_BYTES), _LEAST_ARENA_BYTES), room)
        arena = Arena(next(self._numbers), self.device, size)
        self.arenas[arena.number] = arena

    def _retire(self, arena: Arena) -> None:
        if not arena.is_closing:
            arena.is_closing = True
            for tell_to_close in arena.importers:
                tell_to_close(arena)
            self._free_if_closed(arena)

    def _free_if_closed(self, arena: Arena) -> None:
        if arena.is_closing and not arena.importers:
            del self.arenas[arena.number]
            self.shrinking.notify()
            try:
                cuda.free(self.device, arena.pointer)
            except cuda.CudaError as error:
                log.error(f"cannot free {arena.size} bytes of the pool: {error}")

    def _collect(self) -> None:
        while self._freed:
            arena, offset, size = self._freed.popleft()
            arena.extents.add(offset, offset + size)
            arena.used -= size


def _round_up(size: int, step: int) -> int:
    return size + -size % step
