"""Ends stubs that get no new work, once they have finished what they have."""

from __future__ import annotations

import asyncio
from typing import TYPE_CHECKING
from weakref import WeakKeyDictionary

from stubd.base.log import about, log
from stubd.base.tasks import spawn
from stubd.scheduling.dispatcher import Dispatcher
from stubd.stubs.stub import Stub

if TYPE_CHECKING:
    from stubd.instances.stub_model import StubModel


class Retirements:
    def __init__(self, model: StubModel, dispatcher: Dispatcher) -> None:
        self._model = model
        self._dispatcher = dispatcher
        self._tasks: WeakKeyDictionary[Stub, asyncio.Task[list[int | str]]] = WeakKeyDictionary()

    def begin(self, stub: Stub, *, is_hurried: bool = False) -> None:
        """Retires a stub. If `is_hurried`, its sequences have only --exit-timeout-secs to end."""
        if stub.seat is not None:
            self._dispatcher.set_open(stub.seat, False)
        seconds = self._model.supervisor.settings.exit_timeout_secs if is_hurried else None
        self._tasks[stub] = spawn(self._retire(stub, seconds))

    async def wait_for(self, stub: Stub) -> list[int | str]:
        """Waits until a retiring stub has exited. Returns the ids of the sequences that it lost."""
        return await asyncio.shield(self._tasks[stub]) if stub in self._tasks else []

    async def _retire(self, stub: Stub, seconds: float | None) -> list[int | str]:
        progress, dispatcher, lost = self._model.progress, self._dispatcher, []
        if (seat := stub.seat) is not None:
            await progress.until(lambda: not dispatcher.sequences_in(seat), seconds)
            if lost := list(dispatcher.sequences_in(seat)):
                log.warning(
                    f"ending {len(lost)} sequence(s) that outlasted --exit-timeout-secs",
                    extra=about(stub.name),
                )
            dispatcher.remove_seat(seat, f"the stub of instance '{stub.name}' was replaced")
        await progress.until(lambda: not stub.is_busy)
        await self._model.finalize(stub)
        return lost
