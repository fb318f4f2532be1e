"""The repository of the private servers of `stubd replay` and `stubd tune`."""

from __future__ import annotations

import asyncio
from collections.abc import Callable
from contextlib import suppress

from stubd.base.errors import ServingError
from stubd.base.tasks import spawn
from stubd.config.overrides import Override
from stubd.inference.model import Model
from stubd.repository.catalog import StillLoading
from stubd.repository.repository import Repository
from stubd.stubs.supervisor import Supervisor


class OnDemandRepository(Repository):
    """Loads a model when another first calls it."""

    def __init__(self, supervisor: Supervisor, add_layers: Callable[[Model], None]) -> None:
        super().__init__(supervisor, add_layers)
        self._attempts: dict[str, asyncio.Task[None]] = {}
        self._failures: dict[str, str] = {}

    def find(self, name: str, version: str = "", namespace: str = "") -> Model:
        try:
            return super().find(name, version, namespace)
        except ServingError as error:
            if name not in self._attempts:
                self._attempts[name] = spawn(self._attempt(name))
            if not self._attempts[name].done():
                raise StillLoading(self._attempts[name]) from None
            reason = self._failures.get(name, error.message)
            raise ServingError(f"It could not be loaded: {reason}", error.code) from None

    async def is_model_ready(self, name: str, version: str = "", namespace: str = "") -> bool:
        with suppress(ServingError):
            await self.find_when_loaded(name, version)
        return await super().is_model_ready(name, version)

    async def _attempt(self, name: str) -> None:
        try:
            await self.load(name, Override())
        except ServingError as error:
            self._failures[name] = error.message
