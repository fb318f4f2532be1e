"""The server's side of the `stubd` command: status segment, control socket and crash recorder."""

from __future__ import annotations

import asyncio
import json
import os
import time

from stubd.base.errors import ServingError, shutting_down
from stubd.base.log import log
from stubd.base.tasks import spawn
from stubd.base.version import __version__
from stubd.crashes import saved_batches
from stubd.crashes.recorder import Recorder
from stubd.inference.model import Model
from stubd.repository.repository import Repository
from stubd.status import control, status_segment
from stubd.status.processes import pid_namespace
from stubd.status.snapshot import model_rows, server_stage
from stubd.stubs.crashes import Crash
from stubd.stubs.supervisor import Supervisor

_BEAT_SECONDS = 0.5
_MOST_IDS = 20
_SECONDS_AFTER_CRASH = 0.03  # a spare's first answer goes before the snapshot


class StatusService:
    def __init__(
        self, repository: Repository, supervisor: Supervisor, urls: dict[str, str]
    ) -> None:
        """`urls` fills as the server starts to listen."""
        self._repository = repository
        self._supervisor = supervisor
        self._recorder = Recorder()
        self._constants = {
            "pid": os.getpid(),
            "pid_namespace": pid_namespace(),
            "stubd": __version__,
            "started_ns": time.monotonic_ns(),
            "urls": urls,
            "control": supervisor.segments.stem,
            "crash_folder": str(self._recorder.folder),
        }
        self._restarts: dict[str, asyncio.Task[str | None]] = {}  # by model
        self._listener: asyncio.Server | None = None
        self._segment: tuple[str, int] | None = None  # name, descriptor
        self._timer: asyncio.TimerHandle | None = None
        self._has_complained = False
        supervisor.crashes.listeners += [self._recorder.record, self._on_crash]

    async def open(self) -> None:
        # The socket first: its name is a secret until the segment shows it, so nobody can take it.
        self._listener = await control.listen(self._supervisor.segments.stem, self._run_command)
        try:
            self._segment = self._supervisor.segments.create(status_segment.SUFFIX)
        except OSError as error:
            raise ServingError(f"cannot create a segment in /dev/shm: {error}") from None
        self._beat()

    async def stop_restarting(self) -> None:
        for task in self._restarts.values():
            task.cancel()
        await asyncio.gather(*self._restarts.values(), return_exceptions=True)

    def close(self) -> None:
        if self._timer is not None:
            self._timer.cancel()
        if self._listener is not None:
            self._listener.close()
        self._recorder.close()
        if self._segment is not None:
            self._supervisor.segments.remove(self._segment[0])
            os.close(self._segment[1])
            self._segment = None

    def _snapshot(self) -> status_segment.Snapshot:
        return self._constants | {
            "stage": server_stage(self._repository),
            "models": model_rows(self._repository),
            "gpus": self._supervisor.memory.gpu.usage(),
        }

    def _beat(self) -> None:
        assert self._segment is not None
        self._beat_in(_BEAT_SECONDS)
        try:
            status_segment.post(self._segment[1], json.dumps(self._snapshot()).encode())
        except OSError as error:
            if not self._has_complained:
                self._has_complained = True
                log.warning(f"cannot post the status that `stubd health` reads: /dev/shm: {error}")

    def _beat_in(self, seconds: float) -> None:
        if self._timer is not None:
            self._timer.cancel()
        self._timer = asyncio.get_running_loop().call_later(seconds, self._beat)

    def _on_crash(self, _crash: Crash) -> None:
        if self._segment is not None:
            self._beat_in(_SECONDS_AFTER_CRASH)

    async def _run_command(self, command: str, argument: str) -> control.Answer:
        match command:
            case "snapshot":
                self._beat()  # so that the segment is never behind what a user has already seen
                return self._snapshot(), ()
            case "records":
                return self._recorder.records(), ()
            case "batch":
                return None, saved_batches.encode(self._recorder.batch(argument))
            case "restart":
                return await self._restart(argument), ()
        raise ServingError(control.UNKNOWN_REQUEST)

    async def _restart(self, name: str) -> str | None:
        """Restarts a model, even if the asker leaves. Returns what went wrong, if anything."""
        repository = self._repository
        if repository.stopping:
            raise shutting_down()
        models = [model for model in repository.models() if model.name == name]
        if not any(model.status().instances for model in models):
            reason = "has no stubs of its own; restart its steps" if models else "is not loaded"
            raise ServingError(f"model '{name}' {reason}")
        if name in self._restarts:
            raise ServingError(f"model '{name}' is being restarted already")
        task = self._restarts[name] = spawn(_roll(name, models, repository))
        task.add_done_callback(lambda _: self._restarts.pop(name))
        await asyncio.wait([task])
        return "the server is shutting down" if task.cancelled() else task.result()


async def _roll(name: str, models: list[Model], repository: Repository) -> str | None:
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
            faults.append(fault if model in repository.models() else error.message)
            break
    if ended:
        ids = ", ".join(map(repr, ended[:_MOST_IDS])) + (", ..." if len(ended) > _MOST_IDS else "")
        faults.append(
            f"the restart of '{name}' ended {len(ended)} sequence(s) that were still open after "
            f"--exit-timeout-secs: {ids}"
        )
    for fault in faults:
        log.error(fault)
    return "; ".join(faults) or None


def _pids_of(model: Model) -> set[int | None]:
    return {instance.pid for instance in model.status().instances if instance.is_up}
