"""A model whose instances run in stubs."""

from __future__ import annotations

import asyncio
from collections.abc import Callable, Collection, Container, Iterable
from contextlib import AbstractAsyncContextManager, nullcontext
from dataclasses import replace
from typing import Any

from stubd.base.errors import ServingError
from stubd.base.schemas import Message, ModelConfig
from stubd.config.as_json import config_from_json
from stubd.config.backends import effective_config
from stubd.config.checks import check_config
from stubd.config.limits import Limits
from stubd.config.placement import Placement, place_instances
from stubd.inference.parcel import Parcel
from stubd.inference.request import Request
from stubd.inference.status import ModelStatus
from stubd.instances.autoscaler import Autoscaler
from stubd.instances.instance import Instance, State
from stubd.instances.instance_diff import Plan, with_count, with_spares
from stubd.instances.launcher import import_model
from stubd.instances.model_files import ModelFiles
from stubd.instances.pool import InstancePool
from stubd.instances.scaling import Bounds
from stubd.instances.status import status_of
from stubd.memory.gpu_memory import asks_for_device_inputs
from stubd.scheduling.dispatcher import Dispatcher
from stubd.stubs.stub import LEAST_SECONDS_TO_FINALIZE, Stub
from stubd.stubs.supervisor import StubOwner

_SECONDS_AT_A_PROMPT = 86400.0


class StubModel(StubOwner):
    """One version of a `model.py` or of a backend's model. It serves once `load` has returned."""

    dispatcher: Dispatcher
    pool: InstancePool
    on_revised: Callable[[], None]  # tells the ensembles that use it
    facts: dict[str, Any]  # about its interpreter and its class's hooks
    _has_pool = False
    _autoscaler: Autoscaler | None = None

    @property
    def parent_name(self) -> str:
        return f"{self.name}_parent"

    @property
    def instances(self) -> list[Instance]:
        return self.pool.instances if self._has_pool else []

    async def load(
        self, written: ModelConfig, first_import: AbstractAsyncContextManager[Any] | None = None
    ) -> None:
        """One stub imports the model and completes its config. Then all instances start.

        That import runs alone, holding `first_import`, since a module may unpack or download files.
        """
        settings, gpu_count = self.supervisor.settings, self.supervisor.gpu_count
        config = effective_config(written, self.folder, gpu_count)
        self.limits = Limits.of(config, settings)
        self.environment = await self.supervisor.environments.prepare(
            config, self.folder, self.version_folder, self.code
        )
        try:
            files = ModelFiles(self.folder, self.version_folder)
            await files.begin_load()
            self.share_cores(self._first_count(config))
            shares = self.limits.shares_weights
            name = self.parent_name if shares else self._plan(config)[0][0].name
            draft = None if settings.disable_auto_complete_config else config
            async with first_import or nullcontext():
                stub, completed = await import_model(self, name, files.code, draft)
            if completed is not None:
                config = effective_config(config_from_json(completed), self.folder, gpu_count)
            check_config(config, self.folder, settings.model_config_name)
            self.takes_device_inputs = asks_for_device_inputs(config, self.code)
            self.configure(config)
            self.limits = replace(Limits.of(config, settings), shares_weights=shares)
            self.pool, self._has_pool = InstancePool(self, files), True
            self.dispatcher = self.pool.dispatcher
            await self._resize(stub)
            await files.end_load()
        except BaseException:
            await self.stop()
            raise

    async def rescale(self, instance_groups: Iterable[Message]) -> None:
        """Adds and removes instances, leaving alone those that stay."""
        config = type(self.config)()
        config.CopyFrom(self.config)
        del config.instance_group[:]
        config.instance_group.extend(instance_groups)
        config = effective_config(config, self.folder, self.supervisor.gpu_count)
        check_config(config, self.folder, self.supervisor.settings.model_config_name)
        previous, self.config = self.config, config
        try:
            await self._resize()
        except BaseException:
            self.config = previous
            self.share_cores(len(self.pool.awake))
            raise

    async def restart(self) -> Collection[int | str]:
        """Replaces every stub with one that loads the files as they are on disk now.

        Returns the ids of the sequences that outlasted --exit-timeout-secs, and so were ended.
        """
        files = self.pool.files
        if (
            self.limits.shares_weights  # with files of its own, a new parent runs `initialize`
            or files.data_changed(await files.read_marks())
            or await files.code.edited()
        ):
            files = ModelFiles(self.folder, self.version_folder)
            await files.begin_load()
        is_new = files is not self.pool.files
        try:
            return await self.pool.restart(files)
        finally:
            if is_new and files is self.pool.files:
                await files.end_load()
            self.forget_answers()  # an installed package may have changed, which no check sees

    def forget_answers(self) -> None:
        """Keeps the response cache from serving earlier answers, under any ensemble too."""
        self.revise()
        self.on_revised()

    def _run(self, request: Request) -> None:
        if self.pool.needs_attention:
            self.pool.admit()
        if self.limits.isolates_errors:
            request.keeps_inputs = True
        self.dispatcher.submit(request)

    def take_parcel(self, parcel: Parcel) -> int:
        is_watched = self.layers or self.statistics.watchers or self.pool.needs_attention
        if is_watched or self.decoupled or self.limits.isolates_errors or self.limits.requests:
            return 0
        return self.dispatcher.stage(parcel)

    def problem(self) -> str | None:
        return self.pool.problem()

    async def is_ready(self) -> bool:
        if "is_ready" in self.facts["hooks"]:
            ready = (each for each in self.instances if each.serves and each.state is State.READY)
            if not all(await asyncio.gather(*(i.stub.says_ready() for i in ready if i.stub))):
                return False
        return self.problem() is None

    def status(self) -> ModelStatus:
        return status_of(self)

    def memory_bytes(self) -> int:
        """What an unload would free, less mapped files."""
        return sum(stub.process.memory.added_bytes(is_parent=stub.is_parent) for stub in self.stubs)

    def is_stuck_loading(self, stuck: Container[Any]) -> bool:
        return any(stub in stuck for stub in self.stubs)

    def sequence_ids(self) -> Collection[int | str]:
        return self.dispatcher.batcher.sequence_ids()

    def abort(self, error: ServingError) -> None:
        for stub in self.stubs:
            stub.recall()
        if self._has_pool:
            self.dispatcher.fail_waiting(error)
        for stub in self.stubs:
            for request in list(stub.open.values()):
                request.cancel(error)

    async def stop(self) -> None:
        await super().stop()
        if self._autoscaler is not None:
            self._autoscaler.close()
        if self._has_pool:
            self.pool.close()
            self.dispatcher.close()
        self.progress.notify()
        while self.stubs:
            await asyncio.gather(*map(self.finalize, self.stubs))
        self.supervisor.custom_metrics.close_account(self)

    async def finalize(self, stub: Stub) -> None:
        """Has a stub run `finalize` and exit."""
        if stub.is_parent:  # its exit may delete temporary files that its forks use
            await self.progress.until(lambda: all(each.parent is not stub for each in self.stubs))
        # A stub that is still in `execute` has had its time to drain already.
        allowed = self.supervisor.settings.exit_timeout_secs
        seconds = 0 if stub.batches else _SECONDS_AT_A_PROMPT if self.is_debugged else allowed
        await stub.stop(max(seconds, LEAST_SECONDS_TO_FINALIZE))

    async def _resize(self, imported: Stub | None = None) -> None:
        bounds = self._bounds(self.config)
        count = max(self._first_count(self.config), min(len(self.pool.awake), bounds.most))
        self.share_cores(count)
        await self.pool.resize(self._plan(self.config), count, imported)
        if self._autoscaler is not None:
            self._autoscaler.close()
        self._autoscaler = Autoscaler(self, bounds) if bounds.least < bounds.most else None

    def _plan(self, config: ModelConfig) -> Plan:
        """Every instance that the model may have. Those that its load has no use for stay cold."""
        placements, most = self._placements(config), self._bounds(config).most
        if most != _serving_count(placements):
            placements = with_count(placements, most)
        return with_spares(placements, self.limits.spares)

    def _bounds(self, config: ModelConfig) -> Bounds:
        configured, limits = _serving_count(self._placements(config)), self.limits
        most = (limits.max_instances or max(configured, limits.min_instances)) if configured else 0
        least = configured if limits.min_instances < 0 else limits.min_instances
        return Bounds(min(least, most), most, limits.scale_down_seconds)

    def _first_count(self, config: ModelConfig) -> int:
        least, most, _ = self._bounds(config)
        return min(max(_serving_count(self._placements(config)), least), most)

    def _placements(self, config: ModelConfig) -> list[Placement]:
        supervisor = self.supervisor
        return place_instances(config, supervisor.gpu_count, supervisor.settings.cpu_fallback)


def _serving_count(placements: list[Placement]) -> int:
    return sum(not placement.group.passive for placement in placements)
