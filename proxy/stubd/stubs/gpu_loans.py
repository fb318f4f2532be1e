"""Lends GPU blocks to one process. See "the life of a GPU block" in memory/gpu_pool.py."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from stubd.base.errors import ServingError
from stubd.base.log import log
from stubd.memory.gpu_memory import GpuMemory
from stubd.memory.gpu_pool import Arena
from stubd_shm import messages

if TYPE_CHECKING:
    from stubd.stubs.link import Link


class Borrower:
    def __init__(self, memory: GpuMemory, link: Link) -> None:
        self._memory = memory
        self._link = link
        self._open: dict[int, Arena] = {}  # by number

    async def start(self, device: int) -> bool:
        """Returns whether the GPU has a pool. If not, its tensors go through the host."""
        try:
            await self._memory.start(device)
        except ServingError as error:
            self.on_no_pool(device, error.message)
            return False
        return True

    def on_no_pool(self, device: int, reason: str) -> None:
        log.warning(f"tensors on GPU {device} go through the host: {reason}")

    async def allocate(self, device: int, size: int) -> Any:
        block = (await self._memory.start(device)).allocate(size)
        if self._link.closed:
            raise ServingError("the process that asked has died")
        return self._link.lend_device(block)

    def on_opened(self, device: int, number: int) -> None:
        """Notes that the process opened an arena. It still has a block, so the arena exists."""
        arena = self._open[number] = self._memory.pools[device].arenas[number]
        arena.importers.add(self._tell_to_close)

    def _tell_to_close(self, arena: Arena) -> None:
        self._link.send((messages.CLOSE_ARENA, arena.number))

    def on_closed(self, number: int) -> None:
        arena = self._open.pop(number)
        self._memory.pools[arena.device].forget_importer(arena, self._tell_to_close)

    def on_death(self) -> None:
        for number in list(self._open):
            self.on_closed(number)
