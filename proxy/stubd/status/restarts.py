"""The server's side of `stubd restart`."""

from __future__ import annotations

import asyncio
import time

from stubd.base.errors import ServingError, shutting_down
from stubd.base.log import log
from stubd.base.tasks import spawn
from stubd.inference.model import Model
from stubd.repository.repository import Repository
from stubd.stubs.crashes import Cause
from stubd.stubs.stub import Stub
from stubd.stubs.supervisor import Supervisor

_MOST_IDS = 20
_FORCED = Cause("unresponsive", "was killed by `stubd restart --force`")
_GRACE_SECONDS = 2.0  # that a forced restart gives a stub which has been replaced
_LOOK_SECONDS = 0.1


class Restarts:
    def __init__(self, repository: Repository, supervisor: Supervisor) -> None:
        self._repository = repository
        self._supervisor = supervisor
        self._tasks: dict[str, asyncio.Task[str | None]] = {}  # by model
        self._is_stopped = False

    async def run(self, name: str, *, is_forced: bool) -> str | None:
        """Restarts a model, even if the asker leaves. Returns what went wrong, if anything."""
        repository = self._repository
        while is_forced and (earlier := self._tasks.get(name)):
            earlier.cancel()
            await asyncio.wait([earlier])
        if repository.stopping:
            raise shutting_down()
        models = [model for model in repository.models() if model.name == name]
        if not any(model.status().instances for model in models):
            reason = "has no stubs of its own" if models else "is not loaded"
            if models and models[0].config.HasField("ensemble_scheduling"):
                reason += "; restart its steps"
            raise ServingError(f"model '{name}' {reason}")
        if name in self._tasks:
            raise ServingError(f"model '{name}' is being restarted already; --force takes over")
        task = self._tasks[name] = spawn((self._force if is_forced else self._roll)(name, models))
        task.add_done_callback(lambda _: self._tasks.pop(name))
        await asyncio.wait([task])
        if not task.cancelled():
            return task.result()
        return "the server is shutting down" if self._is_stopped else "a forced restart took over"

    async def stop(self) -> None:
        self._is_stopped = True
        for task in self._tasks.values():
            task.cancel()
        await asyncio.gather(*self._tasks.values(), return_exceptions=True)

    async def _force(self, name: str, models: list[Model]) -> str | None:
        """Restarts as usual, but kills each old stub that holds the restart up."""
        old = [stub for stub in self._supervisor.stubs if stub.model.name == name]
        # These go first, since they serve nobody and may hold what their successors need.
        if stalled := [stub for stub in old if stub.watchdog.stall.reason]:
            for stub in stalled:
                stub.kill(_FORCED)
            await asyncio.wait([stub.exited for stub in stalled])
        rolling = asyncio.ensure_future(self._roll(name, models))
        deadlines: dict[Stub, float] = {}
        try:
            while (leaving := self._leaving(name, old)) or not rolling.done():
                for stub in leaving:
                    now = time.monotonic()
                    if now >= deadlines.setdefault(stub, now + _GRACE_SECONDS):
                        stub.kill(_FORCED)
                waited = [stub.exited for stub in leaving] if rolling.done() else [rolling]
                await asyncio.wait(waited, timeout=_LOOK_SECONDS)
            return rolling.result()
        finally:
            rolling.cancel()
            await asyncio.wait([rolling])

    def _leaving(self, name: str, stubs: list[Stub]) -> list[Stub]:
        """The live ones that have been replaced, by a restart or by a reload of their model."""
        pids = {
            instance.pid
            for entry in self._repository.entries
            if entry.name == name
            for model in (*entry.models.values(), *entry.leaving)
            for instance in model.status().instances
            if instance.state == "stopping" or model in entry.leaving
        }
        return [stub for stub in stubs if stub.process.pid in pids and not stub.exited.done()]

    async def _roll(self, name: str, models: list[Model]) -> str | None:
        """Restarts each version in turn. Returns what went wrong, in words for the command."""
        log.info(f"restarting '{name}', as `stubd restart` asks")
        ended: list[int | str] = []
        faults = []
        for model in models:
            before = _pids_of(model)
            try:
                ended += await model.restart()
            except ServingError as error:
                kept = before & _pids_of(model)
                outcome = "keeps its old stubs, as" if kept else "is short of an instance, as"
                fault = f"'{name}' {outcome} a new one did not start: {error.message}"
                faults.append(fault if model in self._repository.models() else error.message)
                break
        if ended:
            ids = ", ".join(map(repr, ended[:_MOST_IDS])) + (
                ", ..." if len(ended) > _MOST_IDS else ""
            )
            faults.append(
                f"the restart of '{name}' ended {len(ended)} sequence(s) that were still open "
                f"after --exit-timeout-secs: {ids}"
            )
        for fault in faults:
            log.error(fault)
        return "; ".join(faults) or None


def _pids_of(model: Model) -> set[int | None]:
    return {instance.pid for instance in model.status().instances if instance.is_up}
