import asyncio
import gc
import itertools
import weakref

from stubd.base import collector


class Cycle:
    def __init__(self):
        self.itself = self


def test_garbage_is_collected_early_once_many_stubs_have_died(monkeypatch):
    monkeypatch.setattr(collector, "_COLLECT_SECONDS", 3600)

    async def main():
        deaths = itertools.count(step=100)
        task = asyncio.create_task(collector.collect_rarely(deaths.__next__))
        await asyncio.sleep(0)
        collected = asyncio.Event()
        weakref.finalize(Cycle(), collected.set)
        await asyncio.wait_for(collected.wait(), 30)
        task.cancel()

    gc.disable()
    try:
        asyncio.run(main())
    finally:
        gc.enable()
        gc.unfreeze()
