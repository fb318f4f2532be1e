"""All the regions of one upstream: the host's, and each GPU's."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from stubd.upstream.channel import Channel
from stubd.upstream.sharing.device import DeviceRegions
from stubd.upstream.sharing.host import HostRegions
from stubd.upstream.sharing.regions import Regions

if TYPE_CHECKING:
    from stubd.server.services import Services


class Places:
    def __init__(self, services: Services) -> None:
        self.host = HostRegions(services.segments)
        self._services = services
        self._devices: dict[int, DeviceRegions] = {}
        self._channel: Channel | None = None

    def on_device(self, device: int) -> DeviceRegions:
        """Its pool must have been started."""
        if device not in self._devices:
            pool = self._services.memory.gpu.pools[device]
            self._devices[device] = DeviceRegions(self._services.segments, pool)
            self._devices[device].attach(self._channel)
        return self._devices[device]

    def attach(self, channel: Channel | None) -> None:
        self._channel = channel if self._services.settings.upstream_shm else None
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
