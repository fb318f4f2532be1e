"""A pool of shared-memory regions that are registered with Triton, on the host or on a GPU.

    registering --> idle <--> lent to one tensor
         |           |          |
         +-----------+----------+--> retired --> freed, once Triton no longer lists it

A region that Triton may still touch is never lent again. Nor is it freed before Triton has let go,
which CUDA leaves undefined. An accepted unregistration does not show that: some releases put it
off until their requests have ended.
"""

from __future__ import annotations

import os
from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import suppress
from time import monotonic
from typing import Any, ClassVar, Generic, TypeVar

from stubd.base.errors import ServingError
from stubd.base.log import log
from stubd.base.tasks import spawn
from stubd.memory.device_data import DeviceData
from stubd.memory.segments import PREFIX, SEGMENT_FOLDER, Segments
from stubd.upstream.channel import Channel

Data = bytes | memoryview | DeviceData

_MOST_REGIONS = 128
_IDLE_SECONDS = 10.0


class UpstreamRegion(ABC):
    """A region is named after a segment. If the segment is gone, the region is stale."""

    memory: memoryview | DeviceData

    def __init__(self, segments: Segments, size: int) -> None:
        self.name, self.descriptor = segments.create()
        self.size = size
        self.idle_since = 0.0
        try:
            os.ftruncate(self.descriptor, size)  # sparse, so it takes no room
            self._open()
        except BaseException:
            self.retire()
            raise

    @abstractmethod
    def _open(self) -> None: ...

    @abstractmethod
    def registration_fields(self) -> dict[str, Any]:
        """The fields of a registration that tell Triton how to open the region."""

    @abstractmethod
    def fill(self, data: Data) -> None: ...

    @abstractmethod
    def free(self) -> None:
        """Frees the memory of a retired region, which Triton must not have open."""

    def retire(self) -> None:
        Segments.remove(self.name)
        os.close(self.descriptor)


R = TypeVar("R", bound=UpstreamRegion)


class RegionPool(ABC, Generic[R]):
    """Lends each region to one tensor at a time."""

    extension: ClassVar[str]  # as the names of Triton's methods begin
    detour: str  # what the log says of tensors that get no region
    needs: ClassVar[str]  # what Triton must have to open a region

    def __init__(self, segments: Segments) -> None:
        self._segments = segments
        self._channel: Channel | None = None
        self._registering: set[R] = set()
        self._registered: set[R] = set()
        self._idle: list[R] = []
        self._retired: set[R] = set()
        self._has_accepted = self._has_refused = False  # a registration, on this channel
        self._must_sweep = self._has_warned = False

    @abstractmethod
    def take(self, size: int) -> R | None:
        """Returns a region with room for `size` bytes, or None if there is none to lend."""

    @abstractmethod
    def _on_long_idle(self, region: R) -> None: ...

    def attach(self, channel: Channel | None) -> None:
        """Starts afresh on a new channel: Triton may have restarted, and know no region."""
        for region in *self._idle, *self._registering:
            self._retire(region)
        self._channel = channel
        self._idle.clear()
        self._registering.clear()
        self._registered.clear()
        self._has_accepted = self._has_refused = False

    def release(self, region: R, *, reusable: bool) -> None:
        if reusable and region in self._registered:
            region.idle_since = monotonic()
            self._idle.append(region)
        else:
            self._retire(region)

    async def tidy(self, *, retire_idle: bool) -> None:
        while retire_idle and self._idle:
            self._retire(self._idle.pop())
        for region in list(self._idle):
            if region.idle_since and monotonic() - region.idle_since > _IDLE_SECONDS:
                region.idle_since = 0.0
                self._on_long_idle(region)
        if self._channel and (self._must_sweep or self._retired):
            with suppress(ServingError):  # until the next time
                await self._sweep(self._channel)

    def _add(self, make: Callable[[], R]) -> None:
        """Starts to register one more region, for later requests. No request waits for that."""
        count = len(self._registered) + len(self._registering)
        if self._channel is None or self._has_refused or count >= _MOST_REGIONS:
            return
        try:
            region = make()
        except (OSError, ServingError) as error:
            self._warn_once(f"cannot make a region: {error}")
        else:
            self._registering.add(region)
            spawn(self._register(self._channel, region))

    async def _register(self, channel: Channel, region: R) -> None:
        fields = {"name": region.name, "byte_size": region.size, **region.registration_fields()}
        refusal = None
        try:
            await channel.ask(f"{self.extension}Register", **fields)
        except ServingError as error:
            refusal = error.message
        if region not in self._registering:
            return  # the channel was replaced meanwhile
        self._registering.remove(region)
        if refusal is None:
            self._must_sweep |= not self._has_accepted
            self._has_accepted = True
            self._registered.add(region)
            self.release(region, reusable=True)
        elif channel.is_usable:
            region.retire()
            region.free()
            self._has_refused = True
            self._warn_once(
                f"it refused a shared-memory region: {refusal}. It needs {self.needs}, this user, "
                "and --allow-client-shm=true if it has that flag"
            )
        else:
            self._retire(region)

    def _retire(self, region: R) -> None:
        self._registered.discard(region)
        self._retired.add(region)
        region.retire()

    async def _sweep(self, channel: Channel) -> None:
        """Unregisters the retired regions, and those of servers that have died."""
        retired = {region.name: region for region in self._retired}
        stale = await self._stale_names(channel, retired)
        for name in stale:
            with suppress(ServingError):  # Triton refuses while a request uses it
                await channel.ask(f"{self.extension}Unregister", name=name)
        stale = stale and await self._stale_names(channel, retired)
        self._must_sweep = bool(stale)
        for name, region in retired.items():
            if name not in stale and region in self._retired:
                self._retired.remove(region)
                region.free()

    async def _stale_names(self, channel: Channel, retired: dict[str, R]) -> list[str]:
        # Only once Triton has opened a region is it known to share our /dev/shm.
        return [
            name
            for name in (await channel.ask(f"{self.extension}Status")).regions
            if name in retired
            or (
                self._has_accepted
                and name.startswith(PREFIX)
                and not os.path.exists(SEGMENT_FOLDER / name)
            )
        ]

    def _warn_once(self, reason: str) -> None:
        if not self._has_warned:
            self._has_warned = True
            log.warning(f"{self.detour}: {reason}")
