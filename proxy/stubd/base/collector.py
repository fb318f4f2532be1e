"""Tunes garbage collection and malloc for a process that serves requests."""

import asyncio
import gc

from stubd_shm.malloc import keep_freed_memory

_COLLECT_SECONDS = 20


async def collect_rarely() -> None:
    """Runs for ever. Start it once the imports are done, since those objects never die."""
    gc.freeze()
    keep_freed_memory()
    while True:
        await asyncio.sleep(_COLLECT_SECONDS)
        gc.collect()  # dead stubs, models and connections are cycles, too few to set one off
