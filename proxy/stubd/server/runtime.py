"""A whole server: its models, and the sockets in front of them."""

from __future__ import annotations

import resource

from stubd.base.errors import shutting_down
from stubd.base.settings import Settings
from stubd.front_ends.pool import FrontEnds, front_end_count
from stubd.front_ends.process import Shared
from stubd.front_ends.tallies import SharedBudget, Tallies
from stubd.protocols.connections import Connections
from stubd.protocols.frontend import Frontend
from stubd.protocols.listeners import Listeners
from stubd.server.core import Core
from stubd.status.service import StatusService


class Runtime:
    """One server. Make it inside a running event loop, and always `stop` it."""

    def __init__(self, settings: Settings) -> None:
        _allow_all_descriptors()
        self._settings = settings
        count = front_end_count(settings)
        tallies = Tallies(count) if count else None
        budget = SharedBudget(settings.max_bytes_in_flight, tallies, row=0) if tallies else None
        self._core = core = Core(settings, budget=budget)
        self.repository, self.supervisor = core.repository, core.supervisor
        self.frontend = Frontend(settings, core.gateway, core.memory, core.regions)
        self._front_ends: FrontEnds | None = None
        if tallies is not None:
            shared = Shared(settings, core.gateway, core.memory, core.regions, tallies)
            self._front_ends = FrontEnds(shared)
        self.listeners = Listeners(settings, self._front_ends or Connections(self.frontend))
        self._status = StatusService(core.repository, core.supervisor, self.listeners.urls)
        if front_ends := self._front_ends:
            self._status.front_ends = front_ends.status
            core.repository.on_published = front_ends.on_models_changed
            core.gateway.controls.on_log_settings = front_ends.on_log_settings

    async def start(self) -> bool:
        """Loads the models, and says if all loaded.

        It listens first, so that probes are answered meanwhile. A port that is shared comes last,
        since until then the other servers on it can serve its clients better.
        """
        await self._status.open()
        await self.listeners.open()
        if self._front_ends is not None:
            self._front_ends.start()
        all_loaded = await self.repository.start()
        if self._front_ends is not None:
            await self._front_ends.wait_until_ready()
        if all_loaded or not self._settings.exit_on_error:
            await self.listeners.join_shared_ports()
        return all_loaded

    async def stop(self) -> None:
        """Turns new clients away, finishes the requests under way, and runs every `finalize`."""
        try:
            await self._status.stop_restarting()
            self.repository.stopping = True
            self._core.gateway.controls.told_to_stop.set()
            if not await self.listeners.drain():
                for model in self.repository.all_models():
                    model.abort(shutting_down())
            await self.repository.stop()
            await self.listeners.close()
        finally:
            self._status.close()
            self._core.close()

    def kill(self) -> None:
        """Cuts a `stop` short: nothing drains and no `finalize` runs."""
        self._settings.exit_timeout_secs = 0
        for model in self.repository.all_models():
            model.abort(shutting_down())
        for stub in self.supervisor.stubs:
            stub.discard()


def _allow_all_descriptors() -> None:
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
