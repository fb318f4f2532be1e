"""The event loop of a model with async hooks.

The loop has a thread to itself, as on Triton, so that tasks go on after `execute` has returned.
"""

from __future__ import annotations

import threading
from collections.abc import Coroutine
from functools import cache
from typing import TYPE_CHECKING, Any, TypeVar

from stubd_stub.context import context

if TYPE_CHECKING:
    from asyncio import AbstractEventLoop
    from concurrent.futures import Future

_Result = TypeVar("_Result")
_starting = threading.Lock()
unfinished: set[Coroutine[Any, Any, Any]] = set()  # those given to `start`


def start(coroutine: Coroutine[Any, Any, _Result]) -> Future[_Result]:
    """Runs a coroutine on the loop. Its task inherits this thread's context variables."""
    import asyncio  # most models never pay the 30 ms of this import

    with _starting:
        loop = _running_loop()
    unfinished.add(coroutine)
    future = asyncio.run_coroutine_threadsafe(coroutine, loop)
    future.add_done_callback(lambda _: unfinished.discard(coroutine))
    return future


@cache
def _running_loop() -> AbstractEventLoop:
    import asyncio

    loop = asyncio.new_event_loop()
    context.loop_thread = threading.Thread(target=loop.run_forever, name="asyncio", daemon=True)
    context.loop_thread.start()
    return loop
