"""SHARE_WEIGHTS: the parent stubs, which run `initialize` and fork a model's instances.

A model has one parent for each device, since `initialize` is told the device. A parent serves no
requests. If it dies its forks go on, and the next start makes a new parent.
"""

from __future__ import annotations

import asyncio
from collections.abc import Container
from typing import TYPE_CHECKING

from stubd.config.placement import Placement
from stubd.instances.launcher import import_model, initialize
from stubd.instances.model_files import ModelFiles
from stubd.instances.retirement import Retirements
from stubd.stubs.stub import Stage, Stub

if TYPE_CHECKING:
    from stubd.instances.stub_model import StubModel

Lineage = tuple[ModelFiles, str, int]  # what a parent has loaded, and the device's kind and number


def lineage_of(files: ModelFiles, placement: Placement) -> Lineage:
    return files, placement.kind, placement.device_id


class Parents:
    def __init__(self, model: StubModel, retirements: Retirements) -> None:
        self._model = model
        self._retirements = retirements
        self._starts: dict[Lineage, asyncio.Task[Stub]] = {}

    def living(self, files: ModelFiles, placement: Placement) -> Stub | None:
        start = self._starts.get(lineage_of(files, placement))
        return None if start is None else _living(start)

    async def ready(self, files: ModelFiles, placement: Placement, imported: Stub | None) -> Stub:
        """An instance's parent, which is started if need be. Its siblings wait for the same one."""
        lineage = lineage_of(files, placement)
        start = self._starts.get(lineage)
        if start is None or (start.done() and _living(start) is None):
            start = asyncio.ensure_future(self._start(files, placement, imported))
            start.add_done_callback(_living)  # takes its error, in case nobody waits any more
            self._starts[lineage] = start
        return await asyncio.shield(start)

    def keep_only(self, lineages: Container[Lineage] = (), parent: Stub | None = None) -> None:
        """Retires the other parents. Each exits after the last of its forks."""
        for lineage, start in list(self._starts.items()):
            living = _living(start)
            if lineage not in lineages and (living is None or living is not parent):
                self._starts.pop(lineage).cancel()
                if living is not None:
                    self._retirements.begin(living)

    async def _start(self, files: ModelFiles, placement: Placement, stub: Stub | None) -> Stub:
        if stub is None:
            stub, _ = await import_model(self._model, self._model.parent_name, files.code)
        await initialize(stub, placement)
        return stub


def _living(start: asyncio.Future[Stub]) -> Stub | None:
    if not start.done() or start.cancelled() or start.exception() is not None:
        return None
    stub = start.result()
    return stub if stub.stage is Stage.READY and stub.responsive else None
