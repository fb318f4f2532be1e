"""One stub's life as the proxy sees it: starting, stopping, being killed, and dying."""

from __future__ import annotations

import asyncio
import dataclasses
import enum
import logging
import socket
from collections.abc import Callable, Container
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

from stubd.base.errors import FileError, ServingError, StubDied
from stubd.base.log import about, log
from stubd.inference.request import Request, fail_all
from stubd.metrics.custom import Account
from stubd.scheduling.dispatcher import Dispatcher
from stubd.scheduling.worker import Seat
from stubd.stubs.batches import Workload
from stubd.stubs.blank import Blank, BlankSource
from stubd.stubs.crashes import Cause, Crash, natural_cause
from stubd.stubs.forked_workers import ForkedWorkers
from stubd.stubs.link import Link, Message
from stubd.stubs.model_requests import ModelRequests
from stubd.stubs.oom import offer_to_oom_killer
from stubd.stubs.pinned_code import PinnedCode
from stubd.stubs.process import Process
from stubd.stubs.reads import Reads
from stubd.stubs.supervisor import StubOwner
from stubd.stubs.watchdog import Watchdog
from stubd_shm import messages
from stubd_shm.codes import Code

LEAST_SECONDS_TO_FINALIZE = 5.0
_READINESS_SECONDS = 5.0
_SECONDS_TO_EXIT = 2.0
_LOOK_SECONDS, _LOOKS_WHILE_STARTING = 0.02, 250


class Stage(enum.Enum):
    STARTING = "starting"  # importing, in `initialize`, or warming up
    READY = "ready"
    STOPPING = "stopping"  # told to finalize, or being killed on purpose
    DEAD = "dead"


class Stub(Workload):
    def __init__(
        self, model: StubOwner, name: str, blank: Blank, code: PinnedCode, parent: Stub | None
    ) -> None:
        supervisor = model.supervisor
        self.parent = parent  # that it was forked from, with the model initialized
        self.is_parent = parent is None and model.limits.shares_weights
        self.has_proven_fork = False  # as a parent: one of its forks has become an instance
        self.name = name
        self.code = code
        self.reads = Reads()
        self.stage = Stage.STARTING
        self.args: dict[str, str] = {}
        self.facts: dict[str, Any] = {}  # its interpreter, and the class's optional hooks
        self.thread_count = 1  # as the stub was last told
        self.responsive = True
        self.awaits_turn = True  # to import or to initialize; no time limit runs meanwhile
        self.crash: Crash | None = None
        self.on_crash: Callable[[Stub, Crash], None] | None = None
        self.on_responsive: Callable[[], None] | None = None
        self.exited: asyncio.Future[None] = asyncio.get_running_loop().create_future()

        self._reply: asyncio.Future[Message] | None = None
        self._readiness: asyncio.Future[bool] | None = None
        self._cause: Cause | None = None
        self._is_discarded = self._is_held_up = False

        with ExitStack() as undo:
            self.segment, descriptor = supervisor.segments.create()
            undo.callback(supervisor.segments.remove, self.segment)
            link = Link(supervisor.memory, descriptor, self.kill_for_garbage)
            undo.callback(link.close)
            heap = supervisor.memory.heap.descriptor
            self.process: Process = Process(
                name,
                blank,
                supervisor.forkers,
                link,
                heap,
                self._on_exit,
                shares_stdin=model.is_debugged,
            )
            undo.pop_all()
        super().__init__(model, link)
        if parent is not None or supervisor.settings.preload:
            self.process.memory.note_birth()
        if self.is_parent:  # its death would free little, and make the next start slow
            offer_to_oom_killer(self.process.pid, is_last_resort=True)
            self._blanks = BlankSource(self._ask_for_fork, self._why_no_fork)
        model.stubs.add(self)
        supervisor.stubs.add(self)
        self.metrics: Account = supervisor.custom_metrics.account_for(model)
        self.watchdog = Watchdog(self)
        self._requests = ModelRequests(self, link)
        self._workers = ForkedWorkers(self)
        link.handlers |= {
            messages.LOADED: self._on_reply,
            messages.INITIALIZED: self._on_reply,
            messages.LOAD_FAILED: self._on_load_failed,
            messages.READINESS: self._on_readiness,
        }
        self.set_verbose()

    @property
    def is_starting(self) -> bool:
        return self.stage is Stage.STARTING

    @property
    def is_stopping(self) -> bool:
        return self.stage is Stage.STOPPING

    # Starting and stopping.

    async def ask(self, *message: object) -> Message:
        """Sends LOAD or INITIALIZE, and waits for the outcome."""
        self.require_alive()
        reply: asyncio.Future[Message] = self._loop.create_future()
        self._reply = reply
        try:
            async with self.model.starting_places:
                self.awaits_turn = False
                self.link.send(message)
                # One that waits, perhaps for its siblings, needs no core. Nor may it spin for ever.
                for _ in range(_LOOKS_WHILE_STARTING):
                    await asyncio.wait([reply], timeout=_LOOK_SECONDS)
                    if reply.done() or not self.process.wants_core():
                        break
            return await reply
        finally:
            reply.cancel()

    async def fork(self) -> Blank:
        """Has a parent fork a process that has the model as `initialize` left it."""
        blank = await self._blanks.fork()
        self.process.memory.note_fork()
        return blank

    def _ask_for_fork(self, descriptor: int) -> None:
        if self.stage is not Stage.READY:
            raise self._why_no_fork()
        socket.send_fds(self.process.side_socket, [messages.FORK_ON], [descriptor])
        self.link.send((messages.FORK,))

    def _why_no_fork(self) -> StubDied:
        return StubDied(f"the parent stub (pid {self.process.pid}) has died or does not answer")

    def require_alive(self) -> None:
        if self.stage is Stage.DEAD:
            raise self._why_gone()

    def take_seat(self, dispatcher: Dispatcher, seat: Seat) -> None:
        self._dispatcher, self.seat = dispatcher, seat
        self.link.send((messages.SEATED,))
        self._review()

    async def stop(self, seconds: float) -> None:
        """Has the stub run `finalize` and exit, and kills it if that takes over `seconds`."""
        if self.stage is Stage.STARTING and (self._reply is not None or not self.facts):
            self.discard()  # in the middle of the model's code or before it, and has served nobody
        if self.stage not in (Stage.STOPPING, Stage.DEAD):
            self.stage = Stage.STOPPING
            self._review()
            self.recall()
            self.link.send((messages.FINALIZE,))
        if not (await asyncio.wait([self.exited], timeout=seconds))[0]:
            self.kill(
                Cause("time_limit", f"was still running {seconds:g} s after it was told to stop")
            )
            await asyncio.wait([self.exited])

    def discard(self) -> None:
        """Kills the stub on purpose, so that its death is not reported as a crash."""
        if self.stage is not Stage.DEAD:
            self.stage, self._is_discarded = Stage.STOPPING, True
            self._review()
            self.process.kill()

    def kill(self, cause: Cause) -> None:
        if self._cause is None and self.stage is not Stage.DEAD:
            self._cause, self.responsive = cause, False
            self.watchdog.stop()
            self._review()
            self.recall()
            self.process.kill_with_stacks()

    def kill_for_garbage(self) -> None:
        self.kill(Cause("protocol", "sent a corrupt message: something overwrote its memory"))

    # While it serves.

    def withdraw(self, request: Request) -> None:
        self.link.send((messages.CANCEL, request.key))
        for handler in self._requests, *self._workers.handlers:
            handler.calls.cancel_under(request)
        self.model.progress.notify()

    def is_stuck(self, request: Request, stuck: Container[Any]) -> bool:
        return request in stuck

    def set_responsive(self, responsive: bool) -> None:
        if responsive != self.responsive:
            self.responsive = responsive
            news = "answers again" if responsive else "does not answer; it gets no work for now"
            log.warning(f"the stub (pid {self.process.pid}) {news}", extra=about(self.name))
            self._review()
            if self.on_responsive is not None:
                self.on_responsive()

    def set_held_up(self, is_held_up: bool) -> None:
        """A thread of the model's own has the GIL. The stub stays ready, but is given no work."""
        if is_held_up != self._is_held_up:
            self._is_held_up = is_held_up
            if is_held_up:
                news = "is busy outside of execute; its requests go elsewhere or wait"
                log.info(f"the stub (pid {self.process.pid}) {news}", extra=about(self.name))
            self._review()

    def set_verbose(self) -> None:
        self.link.send((messages.SET_VERBOSE, self.model.supervisor.settings.log_verbose > 0))

    def follow_thread_budget(self) -> None:
        """Tells a ready stub its model's thread count, which it takes up between two batches."""
        if self.stage is Stage.READY and self.thread_count != self.model.thread_count:
            self.thread_count = self.model.thread_count
            self.link.send((messages.SET_THREADS, self.thread_count))

    def tell_sequence_expired(self, correlation_id: int | str) -> None:
        if "sequence_expired" in self.facts["hooks"]:
            self.link.send((messages.SEQUENCE_EXPIRED, correlation_id))

    async def says_ready(self) -> bool:
        """What the model's own `is_ready` says, if it has one."""
        if "is_ready" not in self.facts["hooks"]:
            return True
        if self._readiness is None:
            self._readiness = self._loop.create_future()
            with suppress(OSError):
                self.process.side_socket.send(messages.ASK_READINESS)
        answer = self._readiness
        await asyncio.wait([answer], timeout=_READINESS_SECONDS)
        return answer.done() and answer.result()

    def _review(self) -> None:
        self._set_takes_work(self.stage is Stage.READY and self.responsive and not self._is_held_up)

    # Messages.

    def _on_reply(self, message: Message) -> None:
        self.awaits_turn = message[0] == messages.LOADED
        reply, self._reply = self._reply, None
        if reply is not None and not reply.done():
            reply.set_result(message)

    def _on_load_failed(self, message: Message) -> None:
        self.stage = Stage.STOPPING
        self.facts = message[3]
        if not self.facts["before_numpy"]:  # otherwise the import gets another try
            self.process.output.record(logging.ERROR, message[2])
        reason, place = self.model.environment.with_advice(message[1]), message[4]
        if place is None:
            self._fail_reply(ServingError(reason))
        else:
            self._fail_reply(FileError(reason, file=Path(place[0]), line=place[1]))
        # It would exit by itself, but for any thread that `initialize` left running.
        self._loop.call_later(_SECONDS_TO_EXIT, self.discard)

    def _fail_reply(self, error: ServingError) -> None:
        if self._reply is not None and not self._reply.done():
            self._reply.set_exception(error)

    def _on_readiness(self, message: Message) -> None:
        answer, self._readiness = self._readiness, None
        if answer is not None:
            answer.set_result(message[1])

    # Death.

    def _on_exit(self) -> None:
        self.link.catch_up()  # what it had already sent stands
        expected = self.is_stopping and self._cause is None
        expected = expected and (self.process.status == 0 or self._is_discarded)
        self.stage = Stage.DEAD
        self.model.stubs.discard(self)
        self.model.supervisor.stubs.discard(self)
        self.model.supervisor.dead_stubs += 1
        self._review()
        self._on_readiness((messages.READINESS, False))
        self.watchdog.stop()
        self._workers.close()
        self._requests.calls.close()
        self.recall()
        if not expected:
            crash = self._describe_crash()
            self.model.supervisor.crashes.report(crash)
            # This one is kept for long, and must not keep the requests' tensors with it.
            self.crash = dataclasses.replace(crash, requests=[])
        error = self._why_gone()
        self._fail_reply(error)
        self._lose_batches()
        if self.crash is not None:
            error = StubDied(f"model '{self.model.name}' failed: {error.message}", error.code)
            if self.on_crash is not None:
                self.on_crash(self, self.crash)
        fail_all(self.open.values(), error)
        self.open.clear()
        self.link.close()
        self.model.supervisor.segments.remove(self.segment)
        self.exited.set_result(None)
        self.model.progress.notify()

    def _why_gone(self) -> ServingError:
        if self.crash is not None:
            return StubDied(self.crash.summary, Code.INTERNAL)
        return ServingError(f"model '{self.model.name}' was unloaded", Code.UNAVAILABLE)

    def _phase(self) -> str:
        try:
            return self.link.channel.health.state.name.lower()
        except ValueError:  # whatever killed it wrote over its health record
            return "unknown"

    def _describe_crash(self) -> Crash:
        process = self.process
        assert process.status is not None
        running = [request for batch, _ in self.batches.values() for request in batch]
        return Crash(
            model=self.model,
            instance=self.name,
            args=self.args,
            pid=process.pid,
            phase=self._phase(),
            cause=self._cause
            or natural_cause(process.status, self.watchdog.oom_kills.have_risen()),
            status=process.status,
            stacks=process.last_words,
            output=list(process.output.last_lines),
            memory_bytes=self.watchdog.memory_bytes,
            requests=running or list(self.open.values()),
        )
