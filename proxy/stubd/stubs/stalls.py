"""Decides whether a stub is stalled: one `execute` runs far too long, and requests wait for it."""

from __future__ import annotations

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from stubd.stubs.stub import Stub

_TIMES_THE_USUAL = 10
_LEAST_SECONDS = 5.0
_FIRST_SECONDS = 20.0  # before any `execute` has ended; the first often compiles something


class StallWatch:
    """It counts the watchdog's ticks, so the time of a frozen server is not counted."""

    def __init__(self, stub: Stub) -> None:
        self._stub = stub
        self._batch: int | None = None  # the key of the oldest one at the last tick
        self._seconds = 0.0  # for which it has made no progress
        self._shared_seconds = 0.0  # the last of those, in which the stub had later batches too
        self._messages_seen = self._requests_ended = 0
        self._is_stalled = False

    @property
    def reason(self) -> str | None:
        """Why the stub is stalled. That lasts until it makes progress, even if clients give up."""
        if not (self._is_stalled and self._batch in self._stub.batches):
            return None
        usual = self._stub.model.statistics.usual_execute_seconds
        norm = f"it usually takes {usual:.3g} s" if usual else "no call of it has ended yet"
        return f"execute has run for {self._seconds:.0f} s while requests waited; {norm}"

    def tick(self, period: float) -> None:
        stub, before = self._stub, self._batch
        self._batch = next(iter(stub.batches), None)
        spoke = stub.link.messages_received != self._messages_seen
        self._messages_seen = stub.link.messages_received
        # A stream may be long. It is well while it sends, or waits for its client to read.
        is_active = spoke or stub.back_pressure.held
        is_streaming = stub.seat is not None and stub.model.decoupled and is_active
        # An async `execute` may answer other requests while one call is slow.
        ended = stub.requests_taken - len(stub.open)
        has_answered, self._requests_ended = ended > self._requests_ended, ended
        has_progressed = self._batch != before or is_streaming or has_answered
        if stub.seat is None or self._batch is None or has_progressed:
            self._seconds, self._shared_seconds, self._is_stalled = 0.0, 0.0, False
            return
        self._seconds += period
        # The requests behind an async `execute` wait in its stub, and not in the queue.
        self._shared_seconds += period if len(stub.batches) > 1 else 0
        if not self._is_stalled and 0 < (limit := self._limit_seconds()) <= self._seconds:
            self._is_stalled = self._shared_seconds >= limit or stub.model.status().queue_depth > 0

    def _limit_seconds(self) -> float:
        model = self._stub.model
        if model.limits.stall_seconds >= 0:
            return model.limits.stall_seconds
        usual = model.statistics.usual_execute_seconds
        return _FIRST_SECONDS if usual is None else max(_TIMES_THE_USUAL * usual, _LEAST_SECONDS)
