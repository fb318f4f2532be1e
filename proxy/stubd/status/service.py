"""The server's side of the `stubd` command: status segment, control socket and crash recorder."""

from __future__ import annotations

import asyncio
import json
import os
import time
from collections.abc import Callable

from stubd.base.errors import ServingError
from stubd.base.log import log
from stubd.base.version import __version__
from stubd.config.overrides import Override
from stubd.crashes import saved_batches
from stubd.crashes.recorder import Recorder
from stubd.repository.repository import Repository
from stubd.status import control, status_segment
from stubd.status.processes import pid_namespace
from stubd.status.restarts import Restarts
from stubd.status.snapshot import Row, model_rows, server_stage, upstream_row
from stubd.status.stalls import StallLog
from stubd.stubs.crashes import Crash
from stubd.stubs.supervisor import Supervisor

_BEAT_SECONDS = 0.5
_SECONDS_AFTER_CRASH = 0.03  # a spare's first answer goes before the snapshot


class StatusService:
    def __init__(
        self, repository: Repository, supervisor: Supervisor, urls: dict[str, str]
    ) -> None:
        """`urls` fills as the server starts to listen."""
        self._repository = repository
        self._supervisor = supervisor
        self._recorder = Recorder()
        self._stall_log = StallLog()
        self._constants = {
            "pid": os.getpid(),
            "pid_namespace": pid_namespace(),
            "stubd": __version__,
            "started_ns": time.monotonic_ns(),
            "urls": urls,
            "control": supervisor.segments.stem,
            "crash_folder": str(self._recorder.folder),
        }
        self._restarts = Restarts(repository, supervisor)
        self._listener: asyncio.Server | None = None
        self._segment: tuple[str, int] | None = None  # name, descriptor
        self._timer: asyncio.TimerHandle | None = None
        self._has_complained = False
        self.front_ends: Callable[[], list[Row]] = list  # a row for each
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
        await self._restarts.stop()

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
            "upstream": upstream_row(self._repository),
            "front_ends": self.front_ends(),
            "gpus": self._supervisor.memory.gpu.usage(),
        }

    def _beat(self) -> None:
        assert self._segment is not None
        self._beat_in(_BEAT_SECONDS)
        self._stall_log.review(self._supervisor.stubs)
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
            case "durations":
                return self._durations(argument), ()
            case "restart" | "force_restart":
                return await self._restarts.run(argument, is_forced=command != "restart"), ()
            case "load":
                return await self._load(argument), ()
            case "unload" | "unload_with_dependents":
                await self._unload(argument, dependents=command != "unload")
                return None, ()
        raise ServingError(control.UNKNOWN_REQUEST)

    async def _load(self, name: str) -> str | None:
        """Returns why the model did not load, if it did not."""
        try:
            await self._repository.load(name, Override())
        except ServingError as error:
            if any(entry.name == name and entry.error for entry in self._repository.entries):
                return error.message
            raise
        return None

    async def _unload(self, name: str, *, dependents: bool) -> None:
        entries = self._repository.entries
        earlier = {entry for entry in entries if entry.leaving and entry.name != name}
        await self._repository.unload(name, dependents)
        await asyncio.gather(
            *(each.wait_until_stopped() for each in entries if each not in earlier)
        )

    def _durations(self, name: str) -> dict[str, tuple[int, int]]:
        """`Statistics.durations` and `abandoned`, added up over the model's versions."""
        models = [model for model in self._repository.models() if model.name == name]
        sums: dict[str, tuple[int, int]] = {}
        for model in models:
            durations = model.statistics.durations() | {"abandoned": model.statistics.abandoned()}
            for phase, (count, total_ns) in durations.items():
                before = sums.get(phase, (0, 0))
                sums[phase] = before[0] + count, before[1] + total_ns
        return sums
