"""A model's call to another model (BLS), from its start to its last response."""

from __future__ import annotations

import sys
import threading
import traceback
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from time import monotonic
from typing import Any

from stubd_shm import messages
from stubd_shm.codes import Code
from stubd_stub.api.errors import TritonError
from stubd_stub.api.response import InferenceResponse
from stubd_stub.connection import ProxyConnection
from stubd_stub.context import context, current_batch
from stubd_stub.link import Link, Message

# After this long the proxy hears who is waiting, and looks for a cycle. Quick calls pay nothing.
_SUSPICIOUS_SECONDS = 0.5
_REPORT_CONSUMED_SECONDS = 0.1  # while behind, lest a slow reader pass for one that has stopped
_WAITING_MODULES = {"threading", "selectors"}  # where join(), result() and asyncio.run() sit

# The server's own reasons, as the nearest code that a model knows.
_NEAREST_CODE = {
    Code.TOO_LARGE: Code.INVALID_ARG,
    Code.OVERLOADED: Code.UNAVAILABLE,
    Code.DEADLINE_EXCEEDED: Code.UNAVAILABLE,
    Code.FORBIDDEN: Code.UNAVAILABLE,
}


def size_of(response: InferenceResponse) -> int:
    tensors = response._outputs
    return messages.RESPONSE_OVERHEAD_BYTES + sum(tensor._memory.nbytes for tensor in tensors)


class OutgoingCall:
    __slots__ = (
        "_abandoned",
        "_arrived",
        "_batches",
        "_connection",
        "_consumed",
        "_ended",
        "_key",
        "_parents",
        "_report_due",
        "_waited_seconds",
        "_wake",
    )

    def __init__(self, connection: ProxyConnection, parents: list[int], *fields: Any) -> None:
        self._parents = parents
        self._batches = list(context.running)  # that were running when it was made
        self._report_due = self._waited_seconds = 0.0
        self._connection = connection
        self._key = key = next(connection.keys)
        self._arrived: deque[InferenceResponse] = deque()
        self._ended = self._abandoned = False
        self._consumed = 0
        self._wake: Callable[[], object] | None = None
        connection.calls[key] = self._receive
        connection.link.send((messages.CALL, key, *fields, parents))

    def has_news(self) -> bool:
        return bool(self._arrived) or self._ended

    def wait(self) -> None:
        while not self._connection.link.wait(self.has_news, _SUSPICIOUS_SECONDS):
            self._report_waiting_thread()

    async def wait_async(self) -> None:
        import asyncio  # most models never pay the 30 ms of this import

        loop, link = asyncio.get_running_loop(), self._connection.link
        news = asyncio.Event()
        home = threading.get_ident()

        def wake() -> None:
            if threading.get_ident() == home:
                news.set()
            else:
                with suppress(RuntimeError):  # the loop has seen the news by itself, and closed
                    loop.call_soon_threadsafe(news.set)

        self._wake = wake
        timer: asyncio.TimerHandle

        def report() -> None:
            nonlocal timer
            self._report_waiting_task()
            timer = loop.call_later(_SUSPICIOUS_SECONDS, report)

        timer = loop.call_later(_SUSPICIOUS_SECONDS, report)
        try:
            with link.watched_by(loop):
                while not self.has_news():  # a late wake-up may be for a response already taken
                    await news.wait()
                    news.clear()
        finally:
            self._wake = None
            timer.cancel()

    def take(self) -> InferenceResponse | None:
        """Returns the next response, or None at the end. Call `wait` first."""
        if not self._arrived:
            return None
        response = self._arrived.popleft()
        if not self._ended:
            self._consumed += size_of(response)
            is_overdue = self._arrived and monotonic() > self._report_due
            if is_overdue or self._consumed >= messages.REPORT_CONSUMED_BYTES:
                self._connection.link.send((messages.CONSUMED, self._key, self._consumed))
                self._consumed, self._report_due = 0, monotonic() + _REPORT_CONSUMED_SECONDS
        return response

    def cancel(self) -> None:
        if not self._ended:
            self._connection.link.send((messages.CANCEL_CALL, self._key))

    def abandon(self) -> None:
        """Drops all further responses. The callee runs to its end unhindered, as on Triton."""
        self._abandoned = True
        self._arrived.clear()
        if not self._ended:
            self._connection.link.post((messages.CONSUMED, self._key, sys.maxsize))

    def _receive(self, message: Message) -> None:
        _, key, records, error, parameters, final = message
        response = InferenceResponse()
        response._parameters = parameters
        if error:
            response._error = TritonError(error[0], _NEAREST_CODE.get(error[1], error[1]))
            if error[1] == Code.CANCELLED:
                for parent in self._parents:
                    context.tell_cancelled(parent)
        elif records:
            response._outputs = self._connection.transfer.receive(records)
        if not self._abandoned:
            self._arrived.append(response)
        if final:
            self._ended = True
            del self._connection.calls[key]
        if wake := self._wake:
            wake()

    def _report_waiting_thread(self) -> None:
        thread, main = threading.current_thread(), threading.main_thread()
        if context.forked:
            self._waited_seconds += _SUSPICIOUS_SECONDS
            if context.holds_up_execute is None or context.holds_up_execute(self._waited_seconds):
                self._report(None, whole_instance=False)  # the proxy knows the worker's batch
        elif thread is main or thread is context.loop_thread:
            self._report(current_batch.get(), whole_instance=True)
        elif (batch := current_batch.get()) in context.running:  # under asyncio.to_thread
            self._report(batch, whole_instance=False)
        elif (
            len(self._batches) == 1 and self._batches[0] in context.running and _awaits_thread(main)
        ):
            # `execute` is waiting for some thread, and this is the likeliest.
            self._report(self._batches[0], whole_instance=False)

    def _report_waiting_task(self) -> None:
        if threading.current_thread() is context.loop_thread and not context.forked:
            self._report(current_batch.get(), whole_instance=False)
        else:
            self._report_waiting_thread()

    def _report(self, batch: int | None, *, whole_instance: bool) -> None:
        self._connection.link.send((messages.BLOCKED, self._key, batch, whole_instance))


def _awaits_thread(thread: threading.Thread) -> bool:
    """Whether a thread is blocked on something other than the server."""
    top = sys._current_frames().get(thread.ident or 0)
    if top is None or top.f_globals.get("__name__") not in _WAITING_MODULES:
        return False
    return all(frame.f_code is not Link.wait.__code__ for frame, _ in traceback.walk_stack(top))
