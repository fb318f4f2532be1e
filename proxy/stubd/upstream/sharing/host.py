"""Regions of system shared memory: sparse segments of 2 GiB.

A write to a page that /dev/shm has no room for is a SIGBUS, here or in Triton. So a tensor's pages
are allocated before the region is lent. For an output of unknown size, room for the whole region is
set aside instead.
"""

from __future__ import annotations

import mmap
import os
from contextlib import suppress
from typing import Any, cast

from stubd.memory.device_data import copy_to_host
from stubd.memory.segments import SEGMENT_FOLDER
from stubd.upstream.sharing.regions import Data, RegionPool, UpstreamRegion

_REGION_BYTES = 1 << 31  # more could not have gone over the wire either


class HostRegion(UpstreamRegion):
    memory: memoryview

    def _open(self) -> None:
        mapping = mmap.mmap(self.descriptor, self.size)
        mapping.madvise(mmap.MADV_DONTDUMP)
        self.memory = memoryview(mapping)
        self.is_promised = False  # whether Triton may write to all of it
        self.backed = 0  # bytes at the start of the region that have pages

    def registration_fields(self) -> dict[str, Any]:
        return {"key": f"/{self.name}"}

    def fill(self, data: Data) -> None:
        copy_to_host(self.memory[: len(data)], data)

    def retire(self) -> None:
        super().retire()
        self.free()

    def free(self) -> None:
        """Safe at any time: the kernel keeps the pages for as long as Triton has them mapped."""
        self.memory = memoryview(b"")

    def give_back_pages(self) -> None:
        with suppress(OSError):  # gVisor cannot, and the pages are then reused
            cast(mmap.mmap, self.memory.obj).madvise(mmap.MADV_REMOVE)
        self.backed = 0


class HostRegionPool(RegionPool[HostRegion]):
    extension = "SystemSharedMemory"
    detour = "large tensors go to the upstream Triton over the wire"
    needs = "this /dev/shm"

    def take(self, size: int) -> HostRegion | None:
        if size > _REGION_BYTES:
            return None
        if not self._idle:
            self._add(lambda: HostRegion(self._segments, _REGION_BYTES))
            return None
        region = self._idle[-1]
        try:
            if size > region.backed:
                if not self._has_room(missing := size - region.backed):
                    raise OSError(f"one needs {2 * missing / (1 << 20):.1f} MiB free")
                os.posix_fallocate(region.descriptor, 0, size)
                region.backed = size
        except OSError as error:
            self._warn_once(f"{SEGMENT_FOLDER} has too little room for some of them: {error}")
            return None
        return self._idle.pop()

    def take_whole(self) -> HostRegion | None:
        """Returns a region that Triton may fill to its end, if there is room for that."""
        if region := self.take(0) if self._has_room(_REGION_BYTES) else None:
            region.is_promised = True
        return region

    def release(self, region: HostRegion, *, reusable: bool) -> None:
        if reusable:  # otherwise Triton may still write to it, for a request that was cancelled
            region.is_promised = False
        super().release(region, reusable=reusable)

    def _has_room(self, size: int) -> bool:
        """As much again is left to others, such as Triton's own Python backend."""
        promised = sum([each.is_promised for each in (*self._registered, *self._retired)])
        free = os.statvfs(SEGMENT_FOLDER)
        return free.f_bavail * free.f_frsize - promised * _REGION_BYTES >= 2 * size

    def _on_long_idle(self, region: HostRegion) -> None:
        region.give_back_pages()
