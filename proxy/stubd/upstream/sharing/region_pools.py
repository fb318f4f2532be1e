"""All the regions of one upstream: the host's, and each GPU's."""

from __future__ import annotations

from typing import Any

from stubd.memory.gpu_memory import GpuMemory
from stubd.memory.segments import Segments
from stubd.upstream.channel import Channel
from stubd.upstream.sharing.device import DeviceRegions
from stubd.upstream.sharing.host import HostRegions
from stubd.upstream.sharing.regions import Regions


class Places:
    def __init__(self, segments: Segments, gpu: GpuMemory, *, is_on: bool) -> None:
        self.host = HostRegions(segments)
        self._segments, self._gpu, self._is_on = segments, gpu, is_on
        self._devices: dict[int, DeviceRegions] = {}
        self._channel: Channel | None = None

    def on_device(self, device: int) -> DeviceRegions:
        """Its pool must have been started."""
        if device not in self._devices:
            pool = self._gpu.pools[device]
            self._devices[device] = DeviceRegions(self._segments, pool)
            self._devices[device].attach(self._channel)
        return self._devices[device]

    def attach(self, channel: Channel | None) -> None:
        self._channel = channel if self._is_on else None
        for regions in self._all():
            regions.attach(self._channel)

    async def tidy(self) -> None:
        for regions in self._all():
            await regions.tidy()

    async def unregister_all(self) -> None:
        for regions in self._all():
            await regions.unregister_all()

    def _all(self) -> list[Regions[Any]]:
        return [self.host, *self._devices.values()]
