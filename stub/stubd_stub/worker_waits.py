"""Tells a forked worker whether its stub's `execute` is waiting for a worker.

A worker's call to its own model is a deadlock only then. The worker cannot see the stub's threads,
so it signals an eventfd. A thread of the stub then reads the stack of `execute` and, if that is
waiting, writes the time to a page that both processes share.
"""

from __future__ import annotations

import mmap
import os
import sys
import threading
import traceback
from contextlib import suppress
from time import monotonic
from types import FrameType
from typing import Any

from stubd_stub import coroutines
from stubd_stub.context import context

# No stack shows a wait that polls, as in `while not result.ready(): sleep(1)`. Lest that hang for
# ever, a call that has waited this long counts as holding `execute` up, whatever the stack shows.
PATIENCE_SECONDS = 30.0
_FRESH_SECONDS = 0.75  # a worker asks twice a second, and reads the answer to its previous question
_POOL_PACKAGES = {"concurrent", "joblib", "multiprocess", "multiprocessing"}


class WorkerWaits:
    """Make one in the stub before its first fork. Its workers inherit it."""

    def __init__(self) -> None:
        self._last_seen_waiting = memoryview(mmap.mmap(-1, mmap.PAGESIZE)).cast("d")
        self._questions = os.eventfd(0, os.EFD_CLOEXEC)
        self._thread = threading.Thread(target=self._answer, name="worker waits", daemon=True)

    def start_answering(self) -> None:
        """Call this in the stub, after a fork."""
        with suppress(RuntimeError):  # the thread runs already, or cannot be had until a later fork
            self._thread.start()

    def holds_up_execute(self, waited_seconds: float) -> bool:
        """Call this in a worker, twice a second while its call waits."""
        os.eventfd_write(self._questions, 1)
        is_waiting = monotonic() - self._last_seen_waiting[0] < _FRESH_SECONDS
        return is_waiting or waited_seconds > PATIENCE_SECONDS

    def _answer(self) -> None:
        while os.eventfd_read(self._questions):
            if _execute_is_waiting():
                self._last_seen_waiting[0] = monotonic()


def _execute_is_waiting() -> bool:
    frames = sys._current_frames()
    top = frames[threading.main_thread().ident or 0]
    stack = [frame for frame, _ in traceback.walk_stack(top)]
    is_synchronous = any(frame.f_code.co_name == "execute" for frame in stack)
    if context.loop_thread is not None and not is_synchronous:
        top = frames.get(context.loop_thread.ident or 0, top)
        if _package_of(top) == "selectors" and not all(map(_sleeps, [*coroutines.unfinished])):
            return True
    if any(_package_of(frame) in _POOL_PACKAGES for frame, _ in traceback.walk_stack(top)):
        return True
    return _package_of(top) == "threading" and top.f_locals.get("timeout") in (None, -1)


def _package_of(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__")).partition(".")[0]


def _sleeps(coroutine: Any) -> bool:
    """Whether the innermost coroutine that this one awaits is `asyncio.sleep`."""
    while hasattr(inner := coroutine.cr_await, "cr_await"):
        coroutine = inner
    return bool(coroutine.cr_code.co_name == "sleep")
