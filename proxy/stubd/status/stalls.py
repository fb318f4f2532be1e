"""Logs the stacks of a stalled stub, once for each stall."""

from __future__ import annotations

import asyncio
from collections.abc import Iterable

from stubd.base.errors import ServingError
from stubd.base.log import about, log
from stubd.base.tasks import spawn
from stubd.crashes.stacks import by_interest, is_stub_code
from stubd.status.py_spy import live_threads
from stubd.stubs.stub import Stub


class StallLog:
    def __init__(self) -> None:
        self._logged: set[Stub] = set()
        self._reading = asyncio.Semaphore(2)  # hundreds of stubs may stall on one dependency

    def review(self, stubs: Iterable[Stub]) -> None:
        stalled = {stub: reason for stub in stubs if (reason := stub.watchdog.stall.reason)}
        for stub in stalled.keys() - self._logged:
            spawn(self._log(stub, stalled[stub]))
        self._logged = set(stalled)

    async def _log(self, stub: Stub, reason: str) -> None:
        pid, model = stub.process.pid, stub.model
        lines = [
            f"the stub (pid {pid}) is stalled: {reason}. "
            f"`stubd restart {model.name} --force` would end it."
        ]
        try:
            # From outside, since the stub may hold the GIL, and a signal could end its system call.
            async with self._reading:
                threads = await asyncio.to_thread(live_threads, pid)
        except (ServingError, OSError) as error:
            lines.append(f"Its stack is unknown: {error}")
            threads = []
        for thread in by_interest(threads, str(model.folder)):
            if frames := [frame for frame in thread["frames"] if not is_stub_code(frame)]:
                lines.append(f"Thread {thread['name']} (most recent call last):")
            for frame in frames:
                lines.append(f"  {frame['file']}:{frame['line']} in {frame['function']}")
                lines += [f"    {frame['source']}"] if frame["source"] else []
        log.warning("\n".join(lines), extra=about(stub.name))
