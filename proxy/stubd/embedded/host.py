"""The thread on which an embedded server lives, and the only ways into it from other threads.

No way in takes a lock: Ctrl-C could leave one held. That rules out `threading.Event` and
`concurrent.futures.Future` too, so a caller waits on a `SimpleQueue`, which is written in C.
"""

from __future__ import annotations

import asyncio
import atexit
import os
import threading
from collections.abc import Callable
from contextlib import suppress
from queue import SimpleQueue
from typing import Any

import uvloop

from stubd.base.errors import ServingError
from stubd.base.inherited import reset_for_server
from stubd.base.log import backlog, call_handlers_in_background
from stubd.base.settings import Settings
from stubd.base.tasks import spawn, unless
from stubd.inference.gateway import Operation
from stubd.inference.request import Request
from stubd.protocols.frontend import Frontend
from stubd.server.runtime import Runtime
from stubd_shm.codes import Code

_CLOSED = "the server is closed"
_Outcome = SimpleQueue[BaseException | None]
_running: set[Host] = set()


class Host:
    frontend: Frontend

    def __init__(self, settings: Settings) -> None:
        """Starts the server's thread, and returns once the models have loaded."""
        reset_for_server()
        # What is under way. Only the loop's thread touches these.
        self.requests: dict[object, Request] = {}  # by call
        self.streams: set[Request] = set()
        # Not through asyncio's policy, which is the program's own.
        self.loop = uvloop.new_event_loop()
        self._runtime: Runtime | None = None
        self._told_to_stop = asyncio.Event()
        self._refusal = ""
        self._has_started = self._has_ended = False
        self._closers: list[SimpleQueue[None]] = []  # one for each thread that waits in `close`
        started: _Outcome = SimpleQueue()
        call_handlers_in_background()
        _running.add(self)
        try:
            # A daemon, since `atexit` runs only after every other thread has ended.
            threading.Thread(
                target=self._run_thread, args=(settings, started), name="stubd", daemon=True
            ).start()
        except RuntimeError:
            _running.discard(self)
            self.loop.close()
            raise
        try:
            if (error := started.get()) is not None:
                raise error
        except BaseException:
            self.close()
            raise

    def post(self, function: Callable[..., object], *arguments: Any) -> None:
        """Has the server's thread call a function. Raises if the server has closed."""
        self._check_open()
        try:
            self.loop.call_soon_threadsafe(function, *arguments)
        finally:
            self._check_open()  # if it has closed meanwhile, the loop may never turn again

    def post_if_open(self, function: Callable[..., object], *arguments: Any) -> None:
        with suppress(ServingError):
            self.post(function, *arguments)

    def ask(self, operation: Operation, *arguments: Any) -> Any:
        """Waits for the loop to run one of the gateway's control operations."""
        results: list[Any] = []
        outcome: _Outcome = SimpleQueue()

        async def run() -> None:
            try:
                results.append(await self.frontend.gateway.control(operation, *arguments))
                outcome.put(None)
            except asyncio.CancelledError:
                outcome.put(ServingError(_CLOSED, Code.UNAVAILABLE))
            except Exception as error:
                outcome.put(error)

        self.post(lambda: spawn(run()))
        if (error := outcome.get()) is not None:
            raise error
        return results[0]

    def begin_closing(self) -> None:
        self.post_if_open(self._told_to_stop.set)

    def close(self) -> None:
        self.begin_closing()
        self._closers.append(ended := SimpleQueue[None]())
        try:
            if not self._has_ended:
                ended.get()
        except KeyboardInterrupt:
            if self._runtime is not None:
                with suppress(RuntimeError):  # the loop has just closed
                    self.loop.call_soon_threadsafe(self._runtime.kill)
            raise

    def disown(self) -> None:
        """Refuses all calls in a forked child, which has the server's memory but not its thread."""
        self._refusal = "the server belongs to the parent process; start another after the fork"
        self._has_ended = True

    def _check_open(self) -> None:
        if self._refusal:
            raise ServingError(self._refusal, Code.UNAVAILABLE)

    def _run_thread(self, settings: Settings, started: _Outcome) -> None:
        loop = self.loop
        try:
            loop.run_until_complete(self._serve(settings, started))
        except BaseException as error:
            if self._has_started:
                raise
            started.put(error)
        finally:
            loop.run_until_complete(self._end_tasks())
            loop.close()
            backlog.flush()
            _running.discard(self)
            self._has_ended = True
            for closer in self._closers:
                closer.put(None)

    async def _serve(self, settings: Settings, started: _Outcome) -> None:
        runtime = self._runtime = Runtime(settings)
        self.frontend = runtime.frontend
        slicer = self.frontend.slicer
        try:
            if (all_loaded := await unless(self._told_to_stop, runtime.start())) is not None:
                if not all_loaded and settings.exit_on_error:
                    raise _why_not_loaded(runtime, settings)
                self._has_started = True
                started.put(None)
                await self._told_to_stop.wait()
        finally:
            await self._refuse_calls()
            await slicer.drain()  # inputs that are being copied
            # Nobody may be reading these, and then they would never drain.
            for stream in list(self.streams):
                stream.cancel(ServingError(_CLOSED, Code.UNAVAILABLE))
            await runtime.stop()
            await slicer.drain()  # and outputs

    async def _refuse_calls(self) -> None:
        self._refusal = _CLOSED
        for _ in range(2):  # what was posted runs, and then the tasks that it made begin
            await asyncio.sleep(0)

    async def _end_tasks(self) -> None:
        await self._refuse_calls()
        tasks = asyncio.all_tasks() - {asyncio.current_task()}
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)


def _why_not_loaded(runtime: Runtime, settings: Settings) -> ServingError:
    entries = runtime.repository.entries
    causes = [f"failed to load '{each.name}': {each.error}" for each in entries if each.error]
    for name in set(settings.load_model) - {"*", *(each.name for each in entries)}:
        causes.append(f"failed to load '{name}': the model repository has no such folder")
    return ServingError("\n".join(causes), Code.INTERNAL)


@atexit.register
def _close_all() -> None:
    hosts = list(_running)
    for host in hosts:
        host.begin_closing()
    for host in hosts:
        host.close()


def _disown_all() -> None:
    for host in _running:
        host.disown()


os.register_at_fork(after_in_child=_disown_all)
