"""Tunes garbage collection and malloc for a process that serves requests."""

import asyncio
import gc
from collections.abc import Callable

from stubd_shm.malloc import keep_freed_memory

_COLLECT_SECONDS = 20
_MOST_DEAD_STUBS = 25  # each leaves some 50 KB, with its model


async def collect_rarely(dead_stubs: Callable[[], int] = lambda: 0) -> None:
    """Runs for ever. Start it once the imports are done, since those objects never die.

    `dead_stubs` counts the stubs that have exited so far.
    """
    gc.freeze()
    keep_freed_memory()
    while True:
        dead_before = dead_stubs()
        for _ in range(_COLLECT_SECONDS):
            await asyncio.sleep(1)
            if dead_stubs() - dead_before >= _MOST_DEAD_STUBS:
                break
        gc.collect()  # dead stubs, models and connections are cycles, too few to set one off
