"""Work for later: tasks that are neither lost nor fail in silence, and calls that coalesce."""

from __future__ import annotations

import asyncio
from collections.abc import Callable, Coroutine
from typing import Any, TypeVar

from stubd.log import log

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
    """A function that has `action` run after this turn of the loop, however often it is called."""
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
