"""Work for later: tasks that are neither lost nor fail in silence, and calls that coalesce."""

from __future__ import annotations

import asyncio
from collections.abc import Callable, Coroutine
from typing import Any, TypeVar

from stubd.base.log import log

_Result = TypeVar("_Result")
_running: set[asyncio.Task[Any]] = set()


def spawn(coroutine: Coroutine[Any, Any, _Result]) -> asyncio.Task[_Result]:
    task = asyncio.get_running_loop().create_task(coroutine)
    _running.add(task)
    task.add_done_callback(_finished)
    return task


def _finished(task: asyncio.Task[Any]) -> None:
    _running.discard(task)
    if not task.cancelled() and (error := task.exception()):
        log.error("a background task failed", exc_info=error)


def once_a_turn(
    loop: asyncio.AbstractEventLoop, action: Callable[[], object]
) -> Callable[[], None]:
    """Returns a function that runs `action` once after this loop turn, however often called."""
    is_due = False

    def run() -> None:
        nonlocal is_due
        is_due = False
        action()

    def soon() -> None:
        nonlocal is_due
        if not is_due:
            is_due = True
            loop.call_soon(run)

    return soon


async def all_or_nothing(*coroutines: Coroutine[Any, Any, _Result]) -> list[_Result]:
    """Like `gather`, but the first failure cancels the rest and waits for them to end."""
    tasks = [asyncio.ensure_future(coroutine) for coroutine in coroutines]
    try:
        return await asyncio.gather(*tasks)
    except BaseException:
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
        raise


async def unless(event: asyncio.Event, coroutine: Coroutine[Any, Any, _Result]) -> _Result | None:
    """Returns the coroutine's result. If the event is set first, cancels it and returns None."""
    work, waiting = asyncio.ensure_future(coroutine), asyncio.ensure_future(event.wait())
    try:
        await asyncio.wait([work, waiting], return_when=asyncio.FIRST_COMPLETED)
        return work.result() if work.done() and not work.cancelled() else None
    finally:
        work.cancel()
        waiting.cancel()


class Progress:
    """Lets coroutines wait for conditions without polling. Call `notify` after each change.

    On a hot path, test `waiters` first: `if progress.waiters: progress.notify()`.
    """

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self.waiters: dict[asyncio.Future[None], Callable[[], object]] = {}
        self.notify = once_a_turn(loop, self._wake_waiters)
        self._loop = loop

    async def until(self, condition: Callable[[], object], seconds: float | None = None) -> bool:
        """Returns True once the condition is true, or False if `seconds` pass first."""
        deadline = None if seconds is None else self._loop.time() + seconds
        while not condition():
            if deadline is not None and (seconds := deadline - self._loop.time()) <= 0:
                return False
            waiter: asyncio.Future[None] = self._loop.create_future()
            self.waiters[waiter] = condition
            try:
                await asyncio.wait([waiter], timeout=seconds)
            finally:
                del self.waiters[waiter]
        return True

    def _wake_waiters(self) -> None:
        for waiter, condition in self.waiters.items():
            if not waiter.done() and condition():
                waiter.set_result(None)
