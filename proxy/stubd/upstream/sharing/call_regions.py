"""The regions that one call has, and the copies into and out of them."""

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
from stubd.upstream.sharing.forecast import LARGE_BYTES
from stubd.upstream.sharing.host import REGION_BYTES
from stubd.upstream.sharing.regions import Data, Region, Regions
from stubd_shm.datatypes import BY_NAME

if TYPE_CHECKING:
    from stubd.upstream.model import UpstreamModel

_LENGTH = struct.Struct("<I")


class Loan:
    __slots__ = ("_gpu", "_held", "_model", "_places", "_request", "outputs")

    def __init__(self, model: UpstreamModel, request: Request) -> None:
        self.outputs: dict[str, Region] = {}  # by name
        self._model = model
        self._request = request
        self._places = model.upstream.places
        self._gpu = model.upstream.gpu
        self._held: list[tuple[Regions[Any], Region]] = []

    def place_inputs(self) -> dict[str, Extras]:
        placed = {}
        for name, _, _, data in self._request.inputs:
            if len(data) < LARGE_BYTES:
                continue
            for regions in self._choices(_device_of(data)):
                if region := regions.for_input(len(data)):
                    self._held.append((regions, region))
                    region.fill(data)
                    placed[name] = in_region(region.name, len(data))
                    break
        return placed

    def place_outputs(self, wanted: dict[str, Extras], input_size: int) -> dict[str, Extras]:
        forecast = self._model.forecast
        outputs = dict(wanted or dict.fromkeys(self._model.signature.outputs, ()))
        for name, extras in outputs.items():
            if extras or not (room := forecast.room(name, input_size, self._request.rows)):
                continue
            expected, least = room
            # A GPU's memory is not sparse, so it cannot be offered for an output of any size.
            for regions in self._choices(self._device_for(name) if least < REGION_BYTES else None):
                if region := regions.for_output(expected, least):
                    self._held.append((regions, region))
                    self.outputs[name] = region
                    outputs[name] = in_region(region.name, region.offered)
                    break
        return outputs if self.outputs else wanted

    def copy_out(self, name: str, datatype: str, shape: tuple[int, ...]) -> Tensor:
        """Exactly what Triton wrote: beyond it lie the bytes of earlier requests."""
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

    def end(self, *, reusable: bool) -> None:
        while self._held:
            regions, region = self._held.pop()
            regions.release(region, reusable=reusable)

    def _choices(self, device: int | None) -> list[Regions[Any]]:
        if device in self._gpu.pools and self._model.takes_device_inputs:
            return [self._places.on_device(device), self._places.host]
        return [self._places.host]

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
        # A step of an ensemble. Whether it finds a region is chance, which a model's call must not
        # see: `as_numpy()` would work on some of its results and not on others.
        if request.from_model or not self._model.may_use_gpu:
            return None
        devices = (_device_of(tensor[3]) for tensor in request.inputs)
        return next((device for device in devices if device is not None), None)


def _device_of(data: Data) -> int | None:
    return data.device if isinstance(data, DeviceData) else None
