"""Clients' shared memory as a front end sees it. The core's registry says which regions exist.

A front end opens a system region when a request first names it, and reads and writes it there.
It only names a CUDA region to the core, since a CUDA context costs hundreds of megabytes.
"""

from __future__ import annotations

import errno
import os
from typing import Any

from stubd.base.settings import Settings
from stubd.front_ends.core_link import CoreLink
from stubd.inference.request import Request, Tensor
from stubd.memory.device_data import DeviceData
from stubd.memory.tensor_memory import TensorMemory
from stubd.protocols.client_request import ClientRequest
from stubd.protocols.regions.cuda import CudaRegion
from stubd.protocols.regions.registry import Regions, SystemRegion

Reference = tuple[str, int, int]  # a region's name, an offset in it, and a size


class _NamedCudaRegion(CudaRegion):
    """Stands for a CUDA region, which the core reads and writes."""

    def __init__(self, name: str, device_id: int, byte_size: int) -> None:
        self.name, self.device, self.byte_size = name, device_id, byte_size

    def write(self, offset: int, data: bytes | memoryview) -> None:
        pass  # the core has written the output, and left it no data

    def close(self) -> None:
        pass


class RemoteRegions(Regions):
    def __init__(
        self, settings: Settings, memory: TensorMemory, core: CoreLink, presence: int
    ) -> None:
        """The core frees this front end's memory only when nobody has `presence` open any more."""
        super().__init__(settings, memory, presence)
        self._core = core
        core.methods["forget_regions"] = self.forget

    def find(self, name: str) -> SystemRegion | CudaRegion:
        if name not in self._regions:
            (kind, status), descriptors = self._core.ask_now("region", name)
            if kind == CudaRegion.kind:
                self._regions[name] = _NamedCudaRegion(**status)
            elif descriptors:
                self._regions[name] = self._system_region(descriptors[0], **status)
            else:  # the kernel drops a descriptor for which there is no room
                raise OSError(errno.EMFILE, os.strerror(errno.EMFILE))
        return self._regions[name]


def as_reference(tensor: Tensor) -> Any:
    """Replaces the data of an input that lies in a CUDA region with a `Reference`."""
    data: object = tensor[3]
    if isinstance(data, DeviceData) and isinstance(region := data.allocation, CudaRegion):
        return *tensor[:3], (region.name, data.offset, len(data))
    return tensor


def cuda_outputs(request: Request) -> dict[str, Reference]:
    assert isinstance(request, ClientRequest) and request.places is not None
    return {
        name: (region.name, offset, size)
        for name, (region, offset, size) in request.places.items()
        if isinstance(region, CudaRegion)
    }
