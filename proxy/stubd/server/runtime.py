"""A whole server: its models, and the sockets in front of them."""

from __future__ import annotations

import resource

from stubd.base.settings import Settings
from stubd.instances.stub_model import StubModel
from stubd.protocols.frontend import Frontend, shutting_down
from stubd.protocols.listeners import Listeners
from stubd.repository.repository import Repository
from stubd.server.services import Services
from stubd.status.service import Diagnostics


class Runtime:
    """Make it inside a running event loop, and always `stop` it."""

    def __init__(self, settings: Settings) -> None:
        _allow_all_descriptors()
        self.services = Services(settings)
        self.repository = self.services.repository = _repository(self.services)
        self.listeners = Listeners(Frontend(self.services))
        self._diagnostics = Diagnostics(self.services, self.listeners.urls)

    async def start(self) -> bool:
        """Loads the models, and says if all loaded.

        It listens first, so that probes are answered meanwhile. A port that is shared comes last,
        since until then the other servers on it can serve its clients better.
        """
        await self._diagnostics.open()
        await self.listeners.open()
        all_loaded = await self.repository.start()
        if all_loaded or not self.services.settings.exit_on_error:
            await self.listeners.join_shared_ports()
        return all_loaded

    async def stop(self) -> None:
        """Turns new clients away, finishes the requests under way, and runs every `finalize`."""
        try:
            await self._diagnostics.stop_restarting()
            self.repository.stopping = True
            if not await self.listeners.drain():
                for model in self.repository.all_models():
                    model.abort(shutting_down())
            await self.repository.stop()
            await self.listeners.close()
        finally:
            self._diagnostics.close()
            self.services.close()

    def kill(self) -> None:
        """Cuts a `stop` short: nothing drains and no `finalize` runs."""
        self.services.settings.exit_timeout_secs = 0
        for model in self.repository.all_models():
            model.abort(shutting_down())
            for stub in model.stubs if isinstance(model, StubModel) else ():
                stub.discard()


def _repository(services: Services) -> Repository:
    if not services.settings.upstream:
        return Repository(services)
    from stubd.upstream.repository import JoinedRepository

    return JoinedRepository(services)


def _allow_all_descriptors() -> None:
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
