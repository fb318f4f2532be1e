"""Finds calls between models that can never be served, because every server of them is waiting.

A stub reports each call that it has waited half a second for. The search supposes that all those
calls are stuck, and lets off each one that some running instance could still serve. What remains
is deadlocked. One search covers all reports since the last, so its cost is linear in the calls.
"""

from __future__ import annotations

import asyncio
import time
from collections.abc import Collection
from typing import TYPE_CHECKING, NamedTuple

from stubd.base.errors import ServingError
from stubd.inference.request import Request

if TYPE_CHECKING:
    from stubd.stubs.stub import Stub

_SHORTEST_PAUSE_SECONDS = 0.02
_PAUSE_IN_SEARCHES = 20  # so searching takes at most a twentieth of the event loop's time


class Wait(NamedTuple):
    """What a call holds up, and the error that the call gets if it is deadlocked."""

    stub: Stub
    batch: int | None  # the key of the batch that waits for the call
    whole_instance: bool  # the call blocks the thread that runs every batch
    error: ServingError


class Deadlocks:
    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self._loop = loop
        # By call, in the order of their first reports. A call that is answered is removed.
        self.waits: dict[Request, Wait] = {}
        self._is_search_due = False
        self._pause_seconds = _SHORTEST_PAUSE_SECONDS

    def note(self, call: Request, wait: Wait) -> None:
        self.waits[call] = wait
        self._search_soon()

    def _search_soon(self) -> None:
        if not self._is_search_due:
            self._is_search_due = True
            self._loop.call_later(self._pause_seconds, self._break_one)

    def _break_one(self) -> None:
        """Fails the calls of the batch that closed the cycle. The others may then go on."""
        self._is_search_due = False
        began = time.monotonic()
        stuck = self._stuck_calls()
        took = time.monotonic() - began
        self._pause_seconds = max(_SHORTEST_PAUSE_SECONDS, _PAUSE_IN_SEARCHES * took)
        if not stuck:
            return
        # A call that holds up nothing, such as a background thread's, is never a cycle's cause.
        causes = [wait for wait in stuck.values() if wait.whole_instance or wait.batch is not None]
        last = (causes or list(stuck.values()))[-1]
        for call, wait in stuck.items():
            if wait[:3] == last[:3]:
                call.cancel(wait.error)
        self._search_soon()

    def _stuck_calls(self) -> dict[Request, Wait]:
        stuck = self.waits
        while True:
            blocked = _blocked_by(stuck.values())
            remaining = {
                call: wait
                for call, wait in stuck.items()
                if call.holder is not None and call.holder.is_stuck(call, blocked)
            }
            if len(remaining) == len(stuck):
                return remaining
            stuck = remaining


def _blocked_by(waits: Collection[Wait]) -> set[Request | Stub]:
    """The running requests that these waits hold up, and the stubs that can start nothing."""
    wholly = {wait.stub for wait in waits if wait.whole_instance}
    keys: dict[Stub, set[int]] = {stub: set(stub.batches) for stub in wholly}
    for stub, batch, _, _ in waits:
        if batch is not None and batch in stub.batches:
            keys.setdefault(stub, set()).add(batch)
    blocked: set[Request | Stub] = {*wholly}
    for stub, batches in keys.items():
        blocked.update(request for key in batches for request in stub.batches[key][0])
        if len(batches) >= stub.concurrency or stub.is_starting:
            blocked.add(stub)
    return blocked
