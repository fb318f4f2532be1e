"""Polls for a moment before sleeping, for as long as polling tends to find something.

Waking a sleeping process costs more than a small request does. A side that has just spoken and
expects an answer therefore polls first, yielding its core to anything else that can run.
"""

import os
import time
from collections.abc import Callable
from typing import TypeVar

_Events = TypeVar("_Events")

SPIN_NS = 150_000
RESTS_AFTER_OVERLAP = 16  # waits that go without polling, once requests have been seen to overlap
_MOST_SKIPPED = 256


class Spinner:
    __slots__ = ("_penalty", "_skips")

    def __init__(self) -> None:
        self._skips = 0  # waits left that go straight to sleep
        self._penalty = 0

    def rest(self) -> None:
        self._skips = max(self._skips, RESTS_AFTER_OVERLAP)

    def spin(self, poll: Callable[[int], _Events]) -> _Events | None:
        """Calls `poll(0)` until it finds something, or gives up."""
        if self._skips:
            self._skips -= 1
            return None
        deadline = time.monotonic_ns() + SPIN_NS
        while not (events := poll(0)):
            if time.monotonic_ns() > deadline:
                self._skips = self._penalty
                self._penalty = min(2 * self._penalty + 1, _MOST_SKIPPED)
                return None
            os.sched_yield()
        self._penalty //= 2
        return events
