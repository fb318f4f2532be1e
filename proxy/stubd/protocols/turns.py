"""Spreads long work over several turns of the event loop, so that other clients are served too."""

from __future__ import annotations

import asyncio
from collections import deque
from collections.abc import Callable, Iterable
from time import monotonic
from typing import TypeVar

_Item = TypeVar("_Item")
_SECONDS_A_TURN = 0.005


class Turns:
    """All jobs share one allowance of time in each turn, however many jobs there are.

    A job does one short step, and then more for as long as `has_time` says so. It hands what is
    left to `defer`.
    """

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self._loop = loop
        self._deferred: deque[Callable[[], object]] = deque()
        self._until = 0.0  # 0: no job has asked in this turn

    def has_time(self) -> bool:
        if not self._until:
            self._begin_turn()
        return monotonic() < self._until

    def is_behind(self) -> bool:
        return bool(self._deferred)

    def defer(self, job: Callable[[], object]) -> None:
        self._deferred.append(job)
        if not self._until:
            self._begin_turn()

    def for_each(self, items: Iterable[_Item], step: Callable[[_Item], object]) -> None:
        """Begins at once, with the items as they are at the call."""
        left = deque(items)

        def work() -> None:
            try:
                while left:
                    step(left.popleft())
                    if left and not self.has_time():
                        break
            finally:
                if left:
                    self.defer(work)

        work()

    def _begin_turn(self) -> None:
        self._until = monotonic() + _SECONDS_A_TURN
        self._loop.call_soon(self._next_turn)

    def _next_turn(self) -> None:
        self._until = 0.0
        if self._deferred:
            self._begin_turn()
            self._deferred.popleft()()
        while self._deferred and self.has_time():
            self._deferred.popleft()()
