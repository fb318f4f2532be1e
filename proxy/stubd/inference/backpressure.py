"""Back-pressure: a stream's sender waits while its reader is far behind.

A sender that waits may hold up other requests, because they need its thread or its instance. When
that happens the sender is let go, and the server buffers the stream. Buffers may take half of
--max-bytes-in-flight, so that new requests still fit. Past that, a stream that nobody is reading
is cancelled.
"""

from __future__ import annotations

import asyncio
from collections.abc import Callable, Mapping
from time import monotonic

from stubd.base.errors import ServingError
from stubd.base.settings import Settings
from stubd.inference.budget import Budget
from stubd.inference.request import Request
from stubd_shm.codes import Code

_CHECK_SECONDS = 0.005
_HELD_UP_SECONDS = 0.2  # another request that gets no response for this long is being held up


class _Reader:
    """Follows how far behind the reader of one stream is."""

    def __init__(self, settings: Settings, budget: Budget, request: Request) -> None:
        self._settings = settings
        self._budget = budget
        self._request = request
        self._backlog = 0
        self._last_read = monotonic()

    def may_get_more(self, *, holds_up_others: bool = False) -> bool:
        """Whether the sender may go on. A stream whose reader has stopped is cancelled here."""
        request, settings, budget = self._request, self._settings, self._budget
        if request.ended:
            return True
        now, before = monotonic(), self._backlog
        self._backlog = backlog = request.backlog() + request.held_bytes
        if backlog < before or backlog <= settings.stream_buffer_bytes:
            self._last_read = now
        if backlog <= settings.stream_buffer_bytes:
            return not request.is_throttled()
        if holds_up_others and max(budget.total, backlog) < budget.limit // 2:
            return True
        if holds_up_others and now - self._last_read >= 2 * _HELD_UP_SECONDS:
            reason = (
                "the stream is not being read, other requests are waiting for its model, and there "
                "is no room to buffer more of it (--max-bytes-in-flight)"
            )
        elif now - self._last_read >= (patience := settings.stream_stall_seconds):
            reason = f"the stream was not read for {patience:g} s (--stream-stall-seconds)"
        else:
            return False
        request.cancel(ServingError(reason, Code.CANCELLED))
        return True


def when_read(
    settings: Settings, budget: Budget, request: Request, then: Callable[[], None]
) -> None:
    """Calls `then` once the reader is not far behind, or the request has ended: perhaps at once."""
    reader = _Reader(settings, budget, request)

    def check() -> None:
        if reader.may_get_more():
            then()
        else:
            asyncio.get_running_loop().call_later(_CHECK_SECONDS, check)

    check()


class BackPressure:
    """Grants the streams of one stub their credit to go on."""

    def __init__(
        self,
        settings: Settings,
        budget: Budget,
        grant: Callable[[int], None],
        open_requests: Mapping[int, Request],
        has_queue: Callable[[], bool],
    ) -> None:
        self.held: dict[int, _Reader] = {}  # the streams that are waiting for credit, by key
        self.served: set[int] = set()  # the streams that have had a response in this period
        self._settings = settings
        self._budget = budget
        self._grant = grant
        self._loop = asyncio.get_running_loop()
        self._open = open_requests
        self._has_queue = has_queue
        self._held_up: list[Request] = []  # as found at the end of the last period
        self._is_queue_held_up = self._is_checking = False
        self._period_end = 0.0

    def grant_when_read(self, key: int, request: Request | None) -> None:
        reader = None if request is None else _Reader(self._settings, self._budget, request)
        if reader is None or reader.may_get_more(holds_up_others=self._holds_up_others(key)):
            return self._grant(key)
        self.held[key] = reader
        if not self._is_checking:
            self._is_checking = True
            self._begin_period()
            self._loop.call_later(_CHECK_SECONDS, self._check)
        return None

    def _check(self) -> None:
        if monotonic() >= self._period_end:
            idle = self._open.keys() - self.served - self.held.keys()
            self._held_up = [self._open[key] for key in idle]
            self._is_queue_held_up = self._has_queue()
            self._begin_period()
        for key, reader in list(self.held.items()):
            if reader.may_get_more(holds_up_others=self._holds_up_others(key)):
                del self.held[key]
                self._grant(key)
        self._is_checking = bool(self.held)
        if self._is_checking:
            self._loop.call_later(_CHECK_SECONDS, self._check)

    def _begin_period(self) -> None:
        self.served.clear()
        self._period_end = monotonic() + _HELD_UP_SECONDS

    def _holds_up_others(self, key: int) -> bool:
        while self._held_up and self._held_up[-1].ended:
            self._held_up.pop()
        self._is_queue_held_up = self._is_queue_held_up and self._has_queue()
        return self._is_queue_held_up or any(
            each.key != key and not each.ended for each in reversed(self._held_up)
        )
