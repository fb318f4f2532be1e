"""Keeps a connection to the upstream Triton, and refreshes the list of its models."""

from __future__ import annotations

import asyncio
from contextlib import suppress
from typing import Any

from google.protobuf.message import DecodeError

from stubd.base.errors import ServingError
from stubd.base.log import log
from stubd.base.schemas import Message, ModelConfig
from stubd.base.tasks import spawn
from stubd.repository.factory import ModelFactory
from stubd.upstream.channel import Channel
from stubd.upstream.endpoint import Endpoint
from stubd.upstream.latest import LatestVersion
from stubd.upstream.model import UpstreamModel
from stubd.upstream.sharing.region_pools import RegionPools
from stubd_shm.codes import Code

_REFRESH_SECONDS = 1.0
_SECONDS_A_MODEL = 0.02  # a refresh fetches every config, so many models make it rarer
_FRESH_SECONDS = 0.25
_READINGS = 3  # of the index in one refresh, while versions keep going
_CONNECT_SECONDS = 3.0
_SILENT_SECONDS = 10.0


class Upstream:
    def __init__(self, factory: ModelFactory) -> None:
        supervisor = factory.supervisor
        self.settings, self.budget = supervisor.settings, supervisor.gateway.budget
        self.gpu, self.polling = supervisor.memory.gpu, supervisor.polling
        self.add_layers = factory.add_layers
        self.loop = asyncio.get_running_loop()
        self.endpoint = Endpoint(self.settings)
        self.unary_headers = self.endpoint.headers("ModelInfer")
        self.stream_headers = self.endpoint.headers("ModelStreamInfer")
        self.region_pools = RegionPools(
            supervisor.segments, self.gpu, is_on=self.settings.upstream_shm
        )
        self.problem: ServingError | None = self.endpoint.unavailable("it has not been asked yet")
        self.models: dict[str, dict[int, UpstreamModel]] = {}  # the ready ones, by name and version
        self.latest: dict[str, LatestVersion] = {}  # by name
        self.rows: list[dict[str, Any]] = []  # of Triton's index, as last read
        self._on_change = factory.on_revised
        self._channel: Channel | None = None
        self._retired: list[Channel] = []  # finishing their calls
        self._refreshed_at = -_FRESH_SECONDS
        self._next_refresh: asyncio.Future[None] = self.loop.create_future()
        self._refresh_wanted = asyncio.Event()
        self._watcher: asyncio.Task[None] | None = None

    @property
    def has_refreshed(self) -> bool:
        return self._refreshed_at >= 0

    @property
    def is_fresh(self) -> bool:
        return self.loop.time() - self._refreshed_at < _FRESH_SECONDS

    def refresh_now(self) -> asyncio.Future[None]:
        """Returns a future that is done once `models` is up to date."""
        self._refresh_wanted.set()
        return self._next_refresh

    def channel(self) -> Channel:
        if self._channel is None:
            assert self.problem is not None
            raise ServingError(self.problem.message, self.problem.code)
        return self._channel

    async def ask(self, method: str, **fields: Any) -> Message:
        return await self.channel().ask(method, **fields)

    async def is_ready(self, name: str, version: str) -> bool:
        try:
            return bool((await self.ask("ModelReady", name=name, version=version)).ready)
        except ServingError:
            return False

    def version_of(self, latest: LatestVersion, version: int) -> UpstreamModel:
        """Returns a version that has answered. A new one borrows a config until a refresh."""
        versions = self.models.get(latest.name, {})
        if version not in versions:
            versions[version] = UpstreamModel(self, latest, version, latest.config)
        if version != latest.version:
            self.refresh_now()
        return versions[version]

    def start(self) -> None:
        self._watcher = spawn(self._watch())

    async def stop(self) -> None:
        # Before Python 3.12, `wait_for` drops a cancellation that comes just as its wait ends.
        while self._watcher is not None and self._watcher.cancel():
            await asyncio.wait([self._watcher], timeout=0.01)
        with suppress(asyncio.TimeoutError):
            await asyncio.wait_for(self.region_pools.tidy(retire_idle=True), _CONNECT_SECONDS)
        for channel in *self._retired, *filter(None, [self._channel]):
            channel.close("this server is shutting down")
        self.region_pools.attach(None)

    async def _watch(self) -> None:
        loop = self.loop
        while True:
            try:
                await self._refresh()
            except ServingError as error:
                self._mark_unavailable(error)
            except (OSError, UnicodeError, DecodeError, asyncio.TimeoutError) as error:
                self._mark_unavailable(
                    self.endpoint.unavailable(str(error) or "it does not answer")
                )
            self._refreshed_at = loop.time()
            self._refresh_wanted.clear()
            refreshed, self._next_refresh = self._next_refresh, loop.create_future()
            refreshed.set_result(None)
            with suppress(asyncio.TimeoutError):
                seconds = max(_REFRESH_SECONDS, _SECONDS_A_MODEL * len(self.models))
                await asyncio.wait_for(self._refresh_wanted.wait(), seconds)

    async def _refresh(self) -> None:
        self._retired = [channel for channel in self._retired if not channel.lost.done()]
        for channel in self._retired:
            if channel.is_idle:
                channel.close("its connection was replaced")
        if self._channel is None or not self._channel.is_usable:
            self._retired += filter(None, [self._channel])
            self._channel = await asyncio.wait_for(Channel.open(self.endpoint), _CONNECT_SECONDS)
            self._channel.lost.add_done_callback(lambda _: self._refresh_wanted.set())
            self.region_pools.attach(self._channel)
        channel, reading = self._channel, asyncio.ensure_future(self._read_models())
        try:
            # A busy connection can make an answer late. Only silence means that Triton is gone.
            while not reading.done():
                reads = channel.reads
                await asyncio.wait([reading], timeout=_SILENT_SECONDS)
                if not reading.done() and channel.reads == reads:
                    channel.close(f"it has been silent for {_SILENT_SECONDS:g} s")
            reading.result()
        finally:
            reading.cancel()

    async def _read_configs(self) -> tuple[Any, dict[tuple[str, int], ModelConfig]]:
        """The index, and the config of each version that is ready, lowest version first."""
        for _ in range(_READINGS):
            index = (await self.ask("RepositoryIndex")).models
            ready = [row for row in index if row.state == "READY" and row.version.isdecimal()]
            configs = {}
            for row in sorted(ready, key=lambda row: int(row.version)):
                try:
                    reply = await self.ask("ModelConfig", name=row.name, version=row.version)
                    configs[row.name, int(row.version)] = reply.config
                except ServingError as error:
                    if error.code != Code.NOT_FOUND and "unknown model" not in error.message:
                        raise
            # If a version has just been unloaded, this index may lack the one that replaced it.
            if len(configs) == len(ready):
                break
        return index, configs

    async def _read_models(self) -> None:
        index, configs = await self._read_configs()
        models: dict[str, dict[int, UpstreamModel]] = {}
        latest: dict[str, LatestVersion] = {}
        has_changed = False
        for (name, version), config in configs.items():
            if name not in latest:
                latest[name] = self.latest.get(name) or LatestVersion(self, name)
            model = self.models.get(name, {}).get(version)
            if model is None:
                model = UpstreamModel(self, latest[name], version, config)
            elif model.config != config:
                model.configure(config)
                has_changed = True
            models.setdefault(name, {})[version] = model
        for name, versions in models.items():
            has_changed |= latest[name].follow(versions[max(versions)])
        self.rows = [{field.name: value for field, value in row.ListFields()} for row in index]
        if self.problem is not None:
            log.info(f"connected to the upstream Triton at {self.endpoint.address}")
        has_changed |= models != self.models
        self.problem, self.models, self.latest = None, models, latest
        if has_changed:
            self._on_change()
        await self.region_pools.tidy()

    def _mark_unavailable(self, error: ServingError) -> None:
        if self.endpoint.address not in error.message:
            error = self.endpoint.unavailable(error.message)
        if self.problem is None or not self.has_refreshed:
            log.warning(f"{error.message}. Its models will be served when it answers.")
        self.problem = error
        # A Triton that is stopping gives no index, but it does finish the calls that it has.
        self._retired += filter(None, [self._channel])
        self._channel = None
        self.region_pools.attach(None)
        if self.models:
            self.models, self.latest = {}, {}
            self._on_change()
