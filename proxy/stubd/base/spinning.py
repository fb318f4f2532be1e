"""Keeps the event loop awake for a moment when an answer is about to come."""

from __future__ import annotations

import asyncio
import os
from time import monotonic_ns

from stubd_shm.spinning import RESTS_AFTER_OVERLAP, SPIN_NS


class Polling:
    """While a callback is scheduled, the loop polls its descriptors instead of sleeping on them."""

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self._loop = loop
        self._until_ns = self._rests = 0

    def rest(self) -> None:
        """Pauses polling while requests overlap, since it would take a core from real work."""
        self._rests = RESTS_AFTER_OVERLAP

    def expect_soon(self, within_ns: int = SPIN_NS) -> None:
        if self._rests:
            self._rests -= 1
            return
        if not self._until_ns:
            self._loop.call_soon(self._turn)
        self._until_ns = monotonic_ns() + within_ns

    def _turn(self) -> None:
        if monotonic_ns() < self._until_ns:
            os.sched_yield()
            self._loop.call_soon(self._turn)
        else:
            self._until_ns = 0
