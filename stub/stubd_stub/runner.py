"""A stub's life: load, initialize, execute until told to stop, finalize.

With SHARE_WEIGHTS, a parent stub loads and initializes the model and then only forks. Each fork
goes through the same steps with the model that it has inherited.
"""

from __future__ import annotations

import gc
import os
import socket
import sys
import threading
from collections import deque
from collections.abc import Callable, Coroutine
from time import monotonic_ns
from types import CoroutineType
from typing import Any

import numpy as np

from stubd_shm import messages
from stubd_shm.health import StubState
from stubd_shm.launch import Launch
from stubd_shm.ring import take_count
from stubd_stub import coroutines
from stubd_stub.api.logger import Logger
from stubd_stub.batch import Batch
from stubd_stub.before_numpy import changes_noted
from stubd_stub.connection import ProxyConnection
from stubd_stub.context import context, current_batch
from stubd_stub.express import ExpressAnswers
from stubd_stub.forks import Forks
from stubd_stub.inheritance import Inheritance
from stubd_stub.link import Message
from stubd_stub.loading import complete_config, import_model_class
from stubd_stub.pinning import pin_modules
from stubd_stub.process import exit_now, let_proxy_read_stacks
from stubd_stub.readiness import answer_readiness
from stubd_stub.reads import report_reads
from stubd_stub.responder import Responder
from stubd_stub.template import fork_stub, next_fork_request
from stubd_stub.threads import thread_budget
from stubd_stub.tracebacks import headline, location, model_traceback

_SPAWNING_MODULES = {
    f"{package}.popen_{method}"
    for package in ("multiprocessing", "multiprocess")
    for method in ("spawn_posix", "forkserver")
}
_BATCHES = messages.EXECUTE, messages.EXPRESS
_TICK_SECONDS = 0.5
_TRIM_NS = 2_000_000_000
_IDLE, _EXECUTING = StubState.IDLE, StubState.EXECUTING  # an enum is slow to look into


class Runner:
    _model: Any
    _responder: Responder

    def __init__(self, connection: ProxyConnection, side_socket: int, forks: Forks) -> None:
        self._forks = forks
        self._inheritance: Inheritance | None = None  # in a parent
        self._connection = connection
        self._side_socket = side_socket
        self._device = connection.transfer.device
        self._link = link = connection.link
        self._health = link.channel.health
        self._tickets = link.channel.descriptors.tickets
        self._express = ExpressAnswers(link, connection.transfer)
        self._work: deque[Message] = deque()
        self._overlap = self._known_async = False
        self._next_trim_ns = self._idle_ticks = 0
        for kind in messages.LOAD, messages.INITIALIZE, *_BATCHES, messages.FINALIZE:
            link.handlers[kind] = self._work.append
        for kind in messages.SEQUENCE_EXPIRED, messages.SET_THREADS, messages.FORK:
            link.handlers[kind] = self._work.append
        link.handlers[messages.SET_VERBOSE] = lambda message: setattr(
            context, "verbose", message[1]
        )

    def load(self, parent: Runner | None) -> bool:
        """Imports the model and runs `initialize`. Returns False if there is nothing to serve."""
        load = messages.Load(*self._next_work()[1])
        context.model_dir, model_folder = load.version_folder, load.model_folder
        self._health.enter(StubState.INITIALIZING, monotonic_ns())
        model_class = None
        before_numpy: dict[str, Any] = {}
        try:
            thread_budget.begin(load.threads)
            if parent is None:
                os.environ.update(load.variables)
                self._inheritance = Inheritance() if load.is_parent else None
                pin_modules(model_folder, load.pinned)
                with changes_noted(before_numpy):
                    model_class = import_model_class(load.code, load.version_folder, model_folder)
            else:
                report_reads(self._connection.tell)
                model_class = type(parent._model)
            completed = load.config_json and complete_config(model_class, load.config_json)
            self._link.send((messages.LOADED, completed, _facts(model_class, before_numpy)))
            message = self._next_work()
            if message[0] == messages.FINALIZE:
                return False
            args, options = message[1], messages.Options(*message[2])
            self._overlap = options.overlaps
            self._responder = Responder(self._connection, args, options)
            self._model = model_class() if parent is None else parent._model
            if hook := getattr(self._model, "initialize" if parent is None else "after_fork", None):
                hook(args)
            if self._inheritance is not None:
                self._forks.prepare_for_stubs()
                self._inheritance.seal()
        except Exception as error:
            summary, place = headline(error), location(error, model_folder)
            facts = _facts(model_class, before_numpy)
            self._link.send((messages.LOAD_FAILED, summary, model_traceback(error), facts, place))
            return False
        return True

    def serve(self) -> None:
        """Runs `execute` for each batch until the proxy says to stop, and then `finalize`."""
        if hasattr(self._model, "is_ready"):
            answer_readiness(self._model.is_ready, self._side_socket, self._link)
        let_proxy_read_stacks()
        context.startup_threads = frozenset(threading.enumerate())
        context.serving = True
        self._report_initialized()
        work = self._work
        while (message := work.popleft() if work else self._next_work())[0] != messages.FINALIZE:
            if message[0] in _BATCHES:
                self._execute(message[1], message[0] == messages.EXPRESS)
            elif message[0] == messages.SET_THREADS:
                _set_threads(message[1])
            else:
                self._call_hook("sequence_expired", message[1])
        context.serving = False
        self._health.enter(StubState.FINALIZING, monotonic_ns())
        self._call_hook("finalize")

    def run(self, parent: Runner | None = None) -> Launch | None:
        """Returns None when the stub is to exit. In each fork of a parent it returns a launch."""
        if not self.load(parent):
            return None
        if self._inheritance is not None:
            return self._fork_instances(self._inheritance)
        self.serve()
        return None

    def _fork_instances(self, inheritance: Inheritance) -> Launch | None:
        self._report_initialized()
        with socket.socket(fileno=os.dup(self._side_socket)) as proxy:
            while (kind := self._next_work()[0]) != messages.FINALIZE:
                self._health.answer()
                request = next_fork_request(proxy) if kind == messages.FORK else None
                if request is not None and (launch := fork_stub(request)):
                    inheritance.take()
                    return launch
        return None

    def _report_initialized(self) -> None:
        self._health.enter(StubState.IDLE, monotonic_ns())
        report_reads(self._connection.tell)
        # Going through sys.modules instead would have the stub copy 280 KB of its template's pages.
        spawns_workers = any(name in sys.modules for name in _SPAWNING_MODULES)
        self._link.send((messages.INITIALIZED, spawns_workers, thread_budget.has_fixed_pool))

    def _next_work(self) -> Message:
        work = self._work
        if not work:
            while not self._link.wait(work.__len__, _TICK_SECONDS):
                self._tick()
            self._idle_ticks = 0
            if len(work) > 1:
                self._link.spinner.rest()
        return work.popleft()

    def _execute(self, records: tuple[Any, ...], is_express: bool) -> None:
        key = records[0][0]
        if not take_count(self._tickets):
            self._link.send((messages.SKIPPED, key))
            return
        batch = Batch(self._responder, key, records)
        context.running[key] = batch.request_keys
        self._health.enter(_EXECUTING, batch.taken_ns)
        if len(records) > 1:
            self._link.spinner.rest()
        current_batch.set(key)
        if is_express:
            self._express.begin(records)
        try:
            returned = self._model.execute(batch.unpack(records))
            if type(returned) is CoroutineType:
                self._execute_async(batch, returned)
                return
            batch.accept(returned)
        except BaseException as error:
            _fail(batch, error)
        returned = None
        self._conclude(batch, is_express)

    def _execute_async(self, batch: Batch, coroutine: Coroutine[Any, Any, object]) -> None:
        self._express.leave()
        if not self._known_async:
            self._known_async = True
            self._connection.tell("execute_is_async")
        finished = coroutines.start(self._await(batch, coroutine))
        if not self._overlap:
            finished.result()

    async def _await(self, batch: Batch, coroutine: Coroutine[Any, Any, object]) -> None:
        try:
            batch.accept(await coroutine)
        except BaseException as error:
            _fail(batch, error)
        self._conclude(batch)

    def _conclude(self, batch: Batch, is_express: bool = False) -> None:
        done = batch.conclude()
        del context.running[batch.key]
        now_ns = done[4][3]
        if not context.running:
            self._health.enter(_IDLE, now_ns)
        if is_express:
            has_more_work = bool(self._work) and self._work[0][0] in _BATCHES
            self._express.send(done, len(batch.request_keys), has_more_work)
        else:
            self._link.send(done)
        if self._device.dropped:
            self._device.release_dropped()
        if now_ns > self._next_trim_ns:
            self._trim(now_ns)

    def _tick(self) -> None:
        self._health.answer()
        if self._device.dropped and not context.running:
            self._device.release_dropped()
        if (now_ns := monotonic_ns()) > self._next_trim_ns:
            self._trim(now_ns)
        # A sender that was dropped inside a reference cycle ends its request only when collected,
        # and an idle process never collects. Look ever more rarely: a collection may take long.
        self._idle_ticks += 1
        if context.open_senders and self._idle_ticks > 1 and self._idle_ticks.bit_count() == 1:
            gc.collect()

    def _trim(self, now_ns: int) -> None:
        self._next_trim_ns = now_ns + _TRIM_NS
        self._connection.transfer.allocator.trim()

    def _call_hook(self, name: str, *arguments: object) -> None:
        hook: Callable[..., object] | None = getattr(self._model, name, None)
        try:
            if hook is not None:
                hook(*arguments)
        except Exception as error:
            Logger.log_error(f"{name}() failed: {model_traceback(error)}")


def _set_threads(count: int) -> None:
    async def on_event_loop() -> None:
        thread_budget.set_count(count)

    if context.loop_thread is None:
        thread_budget.set_count(count)
    else:  # `execute` runs there
        coroutines.start(on_event_loop())


def _fail(batch: Batch, error: BaseException) -> None:
    if isinstance(error, SystemExit):
        exit_now(error)
    batch.fail(error)


def _facts(model_class: Any, before_numpy: dict[str, Any]) -> dict[str, object]:
    return {
        "executable": sys.executable,
        "python": sys.version.split()[0],
        "before_numpy": before_numpy,
        "numpy": np.__version__,
        "hooks": [name for name in ("is_ready", "sequence_expired") if hasattr(model_class, name)],
    }
