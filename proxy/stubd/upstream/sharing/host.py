"""Regions of system shared memory: sparse segments of 2 GiB.

A write to a page that /dev/shm has no room for is a SIGBUS, here or in Triton. So a tensor's pages
are allocated before the region is lent.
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

    def allocate(self, size: int) -> None:
        """Gives the first `size` bytes their pages. Raises OSError if /dev/shm is too full."""
        if size <= self.backed:
            return
        free = os.fstatvfs(self.descriptor)
        # As much again is left to others, such as Triton's own Python backend.
        needed = 2 * (size - self.backed)
        if free.f_bavail * free.f_frsize < needed:
            raise OSError(f"one needs {needed / (1 << 20):.1f} MiB free")
        os.posix_fallocate(self.descriptor, 0, size)
        self.backed = size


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
        try:
            self._idle[-1].allocate(size)
        except OSError as error:
            self._warn_once(f"{SEGMENT_FOLDER} has too little room for some of them: {error}")
            return None
        return self._idle.pop()

    def _on_long_idle(self, region: HostRegion) -> None:
        region.give_back_pages()
