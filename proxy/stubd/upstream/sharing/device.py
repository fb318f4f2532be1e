"""Regions of CUDA shared memory: allocations of their own, beside the GPU's pool.

Registering the pool's arenas would save a copy on the device. But any client of Triton's may read
and write a region, and it would then reach the tensors of all other requests.
"""

from __future__ import annotations

from functools import partial
from typing import Any

from stubd.base.log import log
from stubd.memory import gpu_allocation
from stubd.memory.device_data import DeviceData, cuda_errors
from stubd.memory.gpu_pool import Pool
from stubd.memory.segments import Segments
from stubd.upstream.sharing.regions import Data, RegionPool, UpstreamRegion
from stubd_shm import cuda


class DeviceRegion(UpstreamRegion):
    def __init__(self, segments: Segments, size: int, device: int) -> None:
        self.device = device
        super().__init__(segments, size)

    def _open(self) -> None:
        with cuda_errors():
            self.pointer, self._handle = gpu_allocation.allocate_shared(self.device, self.size)
        self.memory: DeviceData = DeviceData(self, 0, self.size)

    def registration_fields(self) -> dict[str, Any]:
        return {"raw_handle": self._handle, "device_id": self.device}

    def fill(self, data: Data) -> None:
        self.memory.fill_from(data)

    def free(self) -> None:
        try:
            gpu_allocation.free_shared(self.device, self.pointer)
        except cuda.CudaError as error:
            log.error(f"cannot free a region of {self.size} bytes: {error}")


class DeviceRegionPool(RegionPool[DeviceRegion]):
    """The regions of one GPU. Together they may take as much as the GPU's tensor pool."""

    extension = "CudaSharedMemory"
    needs = "this GPU under the same number, this IPC namespace"

    def __init__(self, segments: Segments, pool: Pool) -> None:
        super().__init__(segments)
        self._device, self._limit = pool.device, pool.limit
        self.detour = f"tensors on GPU {pool.device} go to the upstream Triton through the host"

    def take(self, size: int) -> DeviceRegion | None:
        fitting = [region for region in self._idle if region.size >= size]
        if not fitting:
            self._grow(size)
            return None
        region = min(fitting, key=lambda each: each.size)
        self._idle.remove(region)
        return region

    def _on_long_idle(self, region: DeviceRegion) -> None:
        self._idle.remove(region)
        self._retire(region)

    def _grow(self, wanted: int) -> None:
        # A power of two, so that tensors whose sizes vary find the same few regions.
        size = max(1 << (wanted - 1).bit_length(), cuda.GRANULE_BYTES)
        taken = sum(each.size for each in (*self._registering, *self._registered, *self._retired))
        if taken + size <= self._limit:
            self._add(partial(DeviceRegion, self._segments, size, self._device))
        else:
            self._warn_once(
                f"their regions may take {self._limit} bytes, which is too little for some. Raise "
                f"that with --cuda-memory-pool-byte-size={self._device}:BYTES"
            )
