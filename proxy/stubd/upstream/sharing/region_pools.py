"""The region pools of one upstream: one for the host, and one for each GPU."""

from __future__ import annotations

from typing import Any

from stubd.memory.gpu_memory import GpuMemory
from stubd.memory.segments import Segments
from stubd.upstream.channel import Channel
from stubd.upstream.sharing.device import DeviceRegionPool
from stubd.upstream.sharing.host import HostRegionPool
from stubd.upstream.sharing.regions import RegionPool


class RegionPools:
    def __init__(self, segments: Segments, gpu: GpuMemory, *, is_on: bool) -> None:
        self.host = HostRegionPool(segments)
        self._segments, self._gpu, self._is_on = segments, gpu, is_on
        self._devices: dict[int, DeviceRegionPool] = {}
        self._channel: Channel | None = None

    def on_device(self, device: int) -> DeviceRegionPool:
        """The GPU's tensor pool must have been started."""
        if device not in self._devices:
            pool = self._gpu.pools[device]
            self._devices[device] = DeviceRegionPool(self._segments, pool)
            self._devices[device].attach(self._channel)
        return self._devices[device]

    def attach(self, channel: Channel | None) -> None:
        self._channel = channel if self._is_on else None
        for pool in self._all():
            pool.attach(self._channel)

    async def tidy(self, *, retire_idle: bool = False) -> None:
        for pool in self._all():
            await pool.tidy(retire_idle=retire_idle)

    def _all(self) -> list[RegionPool[Any]]:
        return [self.host, *self._devices.values()]
