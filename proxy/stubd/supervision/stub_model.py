"""A model whose instances run in stubs."""

from __future__ import annotations

import asyncio
import os
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Any

import orjson

from stubd.config.as_json import config_from_json, to_dict
from stubd.config.checks import check_config
from stubd.config.defaults import fill_defaults
from stubd.config.placement import Placement, place_instances
from stubd.errors import ServingError
from stubd.gpu.memory import asks_for_device_inputs
from stubd.inference.model import Model
from stubd.inference.request import SEQUENCE_START, Request
from stubd.scheduling.dispatcher import Dispatcher
from stubd.scheduling.sequence import SequenceBatcher
from stubd.schemas import Message, ModelConfig
from stubd.supervision.environments import Environment
from stubd.supervision.instance import Instance
from stubd.supervision.limits import Limits
from stubd.supervision.plan import Plan, changes, likeness, with_spares
from stubd.supervision.stub import Stage, Stub
from stubd.supervision.warmup import warm_up
from stubd.tasks import all_or_nothing
from stubd_shm import messages
from stubd_shm.codes import Code

if TYPE_CHECKING:
    from stubd.services import Services

_LEAST_SECONDS_TO_FINALIZE = 5.0
_STARTS_A_CORE = 4
_SECONDS_AT_A_PROMPT = 86400.0


class StubModel(Model):
    dispatcher: Dispatcher
    environment: Environment
    limits: Limits

    def __init__(
        self,
        services: Services,
        name: str,
        version: int,
        folder: Path,
        version_folder: Path,
        code: Path,
    ) -> None:
        """`code` is the file that defines TritonPythonModel."""
        super().__init__(services, name, version, folder)
        self.version_folder = version_folder
        self.code = code
        self.is_debugged = name in services.settings.debug
        self.instances: list[Instance] = []
        self.stubs: set[Stub] = set()  # every live process: starting and retiring ones too
        self.facts: dict[str, Any] = {}
        self.predecessors: list[StubModel] = []  # after a reload, they finish their own sequences
        # Hundreds of stubs that import at once would keep the proxy from its probes.
        self.starting_places = asyncio.Semaphore(_STARTS_A_CORE * len(os.sched_getaffinity(0)))
        self._refusal: str | None = None

    async def load(self, written: ModelConfig) -> None:
        """The first stub completes the config, and then serves like the others."""
        settings = self.services.settings
        config = self._with_defaults(written)
        self.limits = Limits.of(config, settings)
        self.environment = await self.services.environments.prepare(
            config, self.folder, self.version_folder, self.code
        )
        try:
            stubs = [await self._spawn(placement.name) for placement, _ in self._plan(config)]
            draft = None if settings.disable_auto_complete_config else _as_json(config)
            completed, *_ = await all_or_nothing(
                *(self._import(stub, None if index else draft) for index, stub in enumerate(stubs))
            )
            if completed is not None:
                config = self._with_defaults(config_from_json(completed))
            check_config(config, self.folder, settings.model_config_name)
            self.configure(config)
            self.takes_device_inputs = asks_for_device_inputs(config)
            self.limits = Limits.of(config, settings)
            self.dispatcher = Dispatcher(self)
            await self._add_instances(self._plan(config), stubs)
        except BaseException:
            await self.stop()
            raise

    async def rescale(self, instance_groups: Iterable[Message]) -> None:
        """Adds and removes instances, leaving alone those that stay."""
        config = type(self.config)()
        config.CopyFrom(self.config)
        del config.instance_group[:]
        config.instance_group.extend(instance_groups)
        config = self._with_defaults(config)
        check_config(config, self.folder, self.services.settings.model_config_name)
        leaving, arriving = changes(self.instances, self._plan(config))
        previous, self.config = self.config, config
        try:
            await self._add_instances(arriving, [])
        except BaseException:
            self.config = previous
            raise
        self.instances = [each for each in self.instances if each not in leaving]
        await asyncio.gather(*(instance.remove() for instance in leaving))

    async def restart(self) -> None:
        """Replaces every stub, one at a time."""
        for instance in list(self.instances):
            await instance.roll()

    def _run(self, request: Request) -> None:
        if self.predecessors and not self.continues(request):
            for predecessor in reversed(self.predecessors):  # the latest START of an id counts
                if predecessor.continues(request):
                    return predecessor.dispatcher.submit(request)
        if self._refusal is not None and (refusal := self._refusal_now()):
            raise refusal
        return self.dispatcher.submit(request)

    def continues(self, request: Request) -> bool:
        batcher = self.dispatcher.batcher
        return (
            isinstance(batcher, SequenceBatcher)
            and not request.flags & SEQUENCE_START
            and batcher.holds(request.correlation_id)
        )

    def problem(self) -> str | None:
        seated = [instance for instance in self.instances if instance.seat is not None]
        if any(instance.stub and instance.stub.responsive for instance in seated):
            return None
        if failure := next((instance.failure for instance in seated if instance.failure), None):
            return f"it cannot start: {failure}"
        if any(instance.stub for instance in seated):
            return "its stub does not answer"
        return "its stub is restarting" if seated else "all of its instances are passive"

    async def is_ready(self) -> bool:
        seated = (instance.stub for instance in self.instances if instance.seat)
        stubs = [stub for stub in seated if stub and stub.responsive]
        if "is_ready" in self.facts["hooks"] and not all(
            await asyncio.gather(*(stub.says_ready() for stub in stubs))
        ):
            return False
        return self.problem() is None

    def holds_sequences(self) -> bool:
        seats = [instance.seat for instance in self.instances if instance.seat]
        return any(self.dispatcher.batcher.is_tied_to(seat.number) for seat in seats)

    def abort(self, error: ServingError) -> None:
        for stub in self.stubs:
            stub.recall()
        if self.instances:
            self.dispatcher.fail_waiting(error)
        for stub in self.stubs:
            for request in list(stub.open.values()):
                request.cancel(error)

    async def stop(self) -> None:
        await super().stop()
        for instance in self.instances:
            instance.close()
        if self.instances:
            self.dispatcher.close()
        await asyncio.gather(*map(self._finalize, self.stubs))
        self.services.custom_metrics.close_account(self)

    # For instances.

    async def launch(self, placement: Placement, imported: Stub | None = None) -> Stub:
        """A stub that is initialized and warm."""
        stub = imported or await self._spawn(placement.name)
        stub.name = placement.name
        stub.args = self.arguments_for(placement)
        states = [state.output_name for state in self.config.sequence_batching.state]
        outputs = None if self.signature.is_open else [*self.signature.outputs, *states]
        overlap = self.decoupled or self.limits.concurrent_executes > 1
        try:
            if imported is None:
                await self._import(stub, None)
            await stub.ask(messages.INITIALIZE, stub.args, self.decoupled, outputs, overlap)
            await warm_up(stub)
        except BaseException:
            await stub.stop(_LEAST_SECONDS_TO_FINALIZE)
            raise
        if stub.is_starting:
            stub.stage = Stage.READY
        return stub

    def arguments_for(self, placement: Placement) -> dict[str, str]:
        return {
            "model_config": _as_json(self.config),
            "model_instance_kind": placement.kind,
            "model_instance_name": placement.name,
            "model_instance_device_id": str(placement.device_id),
            "model_repository": str(self.folder),
            "model_version": self.version_text,
            "model_name": self.name,
        }

    async def retire(self, stub: Stub) -> None:
        """Ends a stub that gets no more work, once it has finished all that it has."""
        while stub.is_busy:
            await asyncio.sleep(0.01)
        await self._finalize(stub)

    def promote_spares(self) -> None:
        """Seats a ready spare wherever a stub is missing. Its owner starts anew as the spare."""
        for instance in self.instances:
            spares = [
                each
                for each in self.instances
                if each.is_spare and each.stub and each.stub.responsive
            ]
            if instance.seat is not None and instance.stub is None and spares:
                place = likeness(instance.placement)
                spare = min(spares, key=lambda each: likeness(each.placement) != place)
                assert spare.stub is not None
                spare.seat, instance.seat = instance.seat, None
                spare.is_spare, instance.is_spare = False, True
                self.dispatcher.occupy(spare.seat, spare.stub)

    def fail_fast_if_broken(self) -> None:
        if refusal := self._refusal_now():
            self.dispatcher.fail_waiting(refusal)

    async def _finalize(self, stub: Stub) -> None:
        # One that is still in `execute` has had its time to drain already.
        allowed = self.services.settings.exit_timeout_secs
        seconds = 0 if stub.batches else _SECONDS_AT_A_PROMPT if self.is_debugged else allowed
        await stub.stop(max(seconds, _LEAST_SECONDS_TO_FINALIZE))

    def _refusal_now(self) -> ServingError | None:
        hopeful = any(each.seat and not each.failure for each in self.instances)
        self._refusal = None if hopeful else self.problem()
        if self._refusal is None:
            return None
        return ServingError(
            f"model '{self.name}' is unavailable: {self._refusal}", Code.UNAVAILABLE
        )

    def _with_defaults(self, written: ModelConfig) -> ModelConfig:
        config = type(written)()
        config.CopyFrom(written)
        fill_defaults(config, self.name, self.services.gpu_count)
        return config

    def _plan(self, config: ModelConfig) -> Plan:
        services = self.services
        placements = place_instances(config, services.gpu_count, services.settings.cpu_fallback)
        return with_spares(placements, self.limits.spares)

    async def _spawn(self, name: str) -> Stub:
        try:
            return Stub(self, name, await self.services.forkers.ready_for(self.environment))
        except OSError as error:
            raise ServingError(
                f"cannot start a stub: {error}. Each needs 260 KiB of /dev/shm and some fifteen "
                "file descriptors."
            ) from None

    async def _import(self, stub: Stub, config_json: str | None) -> str | None:
        places = map(str, (self.code, self.version_folder, self.folder))
        _, completed, stub.facts = await stub.ask(messages.LOAD, *places, config_json)
        self.facts = stub.facts
        return completed and str(completed)

    async def _add_instances(self, plan: Plan, imported: list[Stub]) -> None:
        instances = [Instance(self, placement, spare=spare) for placement, spare in plan]
        launched: dict[Instance, Stub] = {}

        async def launch(instance: Instance, stub: Stub | None) -> None:
            launched[instance] = await self.launch(instance.placement, stub)

        try:
            for instance in instances:
                if not instance.is_spare and not instance.placement.group.passive:
                    instance.seat = self.dispatcher.add_seat(instance.placement)
            await all_or_nothing(
                *(launch(each, imported.pop(0) if imported else None) for each in instances)
            )
        except BaseException:
            for instance in instances:
                await instance.remove()
            await asyncio.gather(*map(self.retire, launched.values()))
            raise
        self.instances += instances
        for instance in instances:
            instance.adopt(launched[instance])
        for surplus in imported:  # auto_complete_config asked for fewer instances
            await self.retire(surplus)
        self._refusal_now()


def _as_json(config: ModelConfig) -> str:
    return orjson.dumps(to_dict(config)).decode()
