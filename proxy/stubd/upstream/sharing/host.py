"""Regions of system shared memory: sparse segments of 2 GiB.

A write to a page that /dev/shm has no room for is a SIGBUS, here or in Triton. So the pages of an
input, and those that an output is expected to take, are allocated first. An output may turn out
larger: it is offered no more than is free, and no other tensor is given that room meanwhile.
"""

from __future__ import annotations

import mmap
import os
from contextlib import suppress
from typing import Any, cast

from stubd.memory.device_data import copy_to_host
from stubd.memory.segments import SEGMENT_FOLDER
from stubd.upstream.sharing.regions import Data, Region, Regions

REGION_BYTES = 1 << 31  # more could not have gone over the wire either


class HostRegion(Region):
    memory: memoryview

    def _open(self) -> None:
        mapping = mmap.mmap(self.descriptor, self.size)
        mapping.madvise(mmap.MADV_DONTDUMP)
        self.memory = memoryview(mapping)
        self.backed = 0  # bytes from its start that are known to have pages

    def whereabouts(self) -> dict[str, Any]:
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


class HostRegions(Regions[HostRegion]):
    extension = "SystemSharedMemory"
    detour = "large tensors go to the upstream Triton over the wire"
    needs = "this /dev/shm"

    def for_input(self, size: int) -> HostRegion | None:
        return self._take(size, 0) if size <= REGION_BYTES else None

    def for_output(self, expected: int, least: int) -> HostRegion | None:
        return self._take(min(expected, REGION_BYTES), min(least, REGION_BYTES))

    def _on_long_idle(self, region: HostRegion) -> None:
        region.give_back_pages()

    def _take(self, backed: int, least: int) -> HostRegion | None:
        if not self._idle:
            self._add(lambda: HostRegion(self._segments, REGION_BYTES))
            return None
        region = self._idle[-1]
        if least or backed > region.backed:
            # Triton may still write to a retired region, for a request that was cancelled.
            offers = [each for each in (*self._registered, *self._retired) if each.offered]
            promised = sum([max(each.offered - each.backed, 0) for each in offers])
            free = os.fstatvfs(region.descriptor)
            spare = max(free.f_bavail * free.f_frsize - promised, 0)
            # As much again is left to others, such as Triton's own Python backend.
            needed = 2 * (max(backed, least) - region.backed)
            if spare < needed or not self._back(region, backed):
                self._complain(
                    f"{SEGMENT_FOLDER} has too little room for some of them: one needs "
                    f"{needed / (1 << 20):.1f} MiB free. See 'Shared memory' in docs/sidecar.md"
                )
                return None
            if least:
                # Were each offered half, a handful of outputs would leave no room for the next.
                share = spare // (2 + 2 * len(offers))
                region.offered = min(max(least, region.backed + share), REGION_BYTES)
        return self._idle.pop()

    def _back(self, region: HostRegion, size: int) -> bool:
        if size > region.backed:
            try:
                os.posix_fallocate(region.descriptor, 0, size)
            except OSError:
                return False
            region.backed = size
        return True
