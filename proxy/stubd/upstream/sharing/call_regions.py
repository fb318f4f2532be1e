"""The regions that one call to Triton has borrowed, and the copies into and out of them."""

from __future__ import annotations

import math
import struct
from contextlib import suppress
from typing import TYPE_CHECKING, Any

from stubd.base.errors import ServingError
from stubd.inference.request import Request, Tensor
from stubd.memory.device_data import DeviceData
from stubd.protocols.client_request import ClientRequest
from stubd.protocols.regions.cuda import CudaRegion
from stubd.stubs.calls import BlsCall
from stubd.upstream.codec import Extras, in_region
from stubd.upstream.sharing.large_outputs import LARGE_BYTES
from stubd.upstream.sharing.regions import Data, RegionPool, UpstreamRegion
from stubd_shm.datatypes import BY_NAME

if TYPE_CHECKING:
    from stubd.upstream.model import UpstreamModel

_LENGTH = struct.Struct("<I")


class CallRegions:
    __slots__ = ("_gpu", "_held", "_model", "_pools", "_request", "outputs")

    def __init__(self, model: UpstreamModel, request: Request) -> None:
        self.outputs: dict[str, UpstreamRegion] = {}  # by name
        self._model = model
        self._request = request
        self._pools = model.upstream.region_pools
        self._gpu = model.upstream.gpu
        self._held: list[tuple[RegionPool[Any], UpstreamRegion]] = []

    def place_inputs(self) -> dict[str, Extras]:
        """Copies large inputs into regions, and returns the parameters that say where they are."""
        placed = {}
        for name, _, _, data in self._request.inputs:
            if region := self._borrow(len(data), _device_of(data)):
                region.fill(data)
                placed[name] = in_region(region.name, len(data))
        return placed

    def place_outputs(self, wanted: dict[str, Extras]) -> dict[str, Extras]:
        """Returns the outputs to ask for, with a region for each large one that can have one."""
        outputs = dict(wanted or dict.fromkeys(self._model.signature.outputs, ()))
        for name, row_bytes in self._model.large_outputs.row_bytes.items():
            if name not in outputs or outputs[name]:
                continue  # not wanted, or wanted as a classification
            size, device, host = row_bytes * self._request.rows, None, self._pools.host
            if size:  # a GPU's memory is not sparse, so it has no room for any size
                device = self._device_for(name)
            region: UpstreamRegion | None
            if device is None and (region := host.take_whole()):
                self._held.append((host, region))
                size = region.size
            elif not (region := self._borrow(size, device)):
                continue
            self.outputs[name] = region
            outputs[name] = in_region(region.name, size)
        return outputs if self.outputs else wanted

    def copy_out(self, name: str, datatype: str, shape: tuple[int, ...]) -> Tensor:
        """Copies only what Triton wrote. The rest of the region holds earlier requests' bytes."""
        memory, count = self.outputs[name].memory, math.prod(shape)
        size = count * BY_NAME[datatype].size
        for _ in range(count if datatype == "BYTES" else 0):  # against the model's config
            size += _LENGTH.size + _LENGTH.unpack(bytes(memory[size : size + _LENGTH.size]))[0]
        if isinstance(memory, DeviceData) and datatype != "BYTES":
            with suppress(ServingError):  # the pool is full
                return name, datatype, shape, self._gpu.copy(memory[:size], memory.device)
        return name, datatype, shape, self._gpu.host_copy(memory[:size])

    def is_named_in(self, message: str) -> bool:
        return any(f"'{region.name}'" in message for _, region in self._held)

    def release(self, *, reusable: bool) -> None:
        while self._held:
            pool, region = self._held.pop()
            pool.release(region, reusable=reusable)

    def _borrow(self, size: int, device: int | None) -> UpstreamRegion | None:
        """Returns a region on that GPU if one is free, or else a region on the host."""
        if size < LARGE_BYTES:
            return None
        pools: list[RegionPool[Any]] = [self._pools.host]
        if device in self._gpu.pools and self._model.takes_device_inputs:
            pools.insert(0, self._pools.on_device(device))
        for pool in pools:
            region: UpstreamRegion | None = pool.take(size)
            if region:
                self._held.append((pool, region))
                return region
        return None

    def _device_for(self, output: str) -> int | None:
        """The GPU on which an output is wanted, if any."""
        request = self._request
        if request.device_outputs is not True and output not in request.device_outputs:
            return None
        if isinstance(request, BlsCall):
            return request.preferred_gpu
        if isinstance(request, ClientRequest) and request.places:
            region = request.places[output].region
            return region.device if isinstance(region, CudaRegion) else None
        # The request is a step of an ensemble. A region may or may not be free, which a BLS call
        # must not see: `as_numpy()` would work on some of its results and not on others.
        if request.from_model or not self._model.may_use_gpu:
            return None
        devices = (_device_of(tensor[3]) for tensor in request.inputs)
        return next((device for device in devices if device is not None), None)


def _device_of(data: Data) -> int | None:
    return data.device if isinstance(data, DeviceData) else None
