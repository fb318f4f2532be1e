"""The exceptions that reach clients."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

from stubd_shm.codes import Code

if TYPE_CHECKING:
    import asyncio


class ServingError(Exception):
    """A refusal or failure whose message is fit for a client to read."""

    others: Sequence[str] = ()  # further faults that were found with this one

    def __init__(self, message: str, code: Code = Code.INVALID_ARG) -> None:
        super().__init__(message)
        self.message = message
        self.code = code


class ModelError(ServingError):
    """The model's own code failed the request, or died while it had it."""


class Rejection(ServingError):
    """A scheduler turned a valid request away: its queue was full, or its time ran out."""


class StillLoading(ServingError):
    """The server is still loading this model at its start. The request should wait for it."""

    def __init__(self, name: str, loaded: asyncio.Future[None]) -> None:
        super().__init__(f"model '{name}' is still loading", Code.UNAVAILABLE)
        self._loaded = loaded

    def then(self, retry: Callable[[], object]) -> None:
        self._loaded.add_done_callback(lambda _: retry())

    async def wait(self) -> None:
        import asyncio  # not at the top: `stubd --help` would take twice as long

        await asyncio.shield(self._loaded)
