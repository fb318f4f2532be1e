"""Takes a stub from a fork to its first request: the import, `initialize` and the warm-up."""

from __future__ import annotations

import dataclasses
import json
from collections.abc import Callable
from typing import TYPE_CHECKING

import orjson

from stubd.base.errors import ServingError
from stubd.base.schemas import ModelConfig
from stubd.config.as_json import to_dict
from stubd.config.placement import Placement
from stubd.instances.warmup import warm_up
from stubd.stubs.pinned_code import PinnedCode
from stubd.stubs.stub import LEAST_SECONDS_TO_FINALIZE, Stage, Stub
from stubd_shm import messages
from stubd_shm.codes import Code

if TYPE_CHECKING:
    from stubd.instances.stub_model import StubModel


async def import_model(
    model: StubModel,
    name: str,
    code: PinnedCode,
    draft: ModelConfig | None = None,
    on_fork: Callable[[], None] = lambda: None,
    parent: Stub | None = None,
) -> tuple[Stub, str | None]:
    """A new stub that has imported the model, and what `auto_complete_config` made of `draft`.

    A stub is forked from a template that has already imported NumPy. If the model turns out to
    change the process before it imports NumPy, as by setting OMP_NUM_THREADS, its stubs come from
    a template that made the same changes first. A fork of a `parent` has the model already.
    """
    folders = str(model.version_folder), str(model.folder)
    threads = model.thread_count
    what = str(model.code), *folders, list(code.paths), draft and _as_json(draft)
    while True:
        failure = None
        stub = await _fork(model, name, code, parent)
        load = messages.Load(*what, threads, model.environment.backend_variables, stub.is_parent)
        stub.thread_count = threads
        on_fork()
        try:
            _, completed, stub.facts = await stub.ask(messages.LOAD, load)
        except ServingError as error:
            failure = error
        except BaseException:
            await stub.stop(LEAST_SECONDS_TO_FINALIZE)
            raise
        changes = stub.facts.get("before_numpy")
        if not changes and failure is None:
            model.facts = stub.facts
            return stub, completed
        await stub.stop(LEAST_SECONDS_TO_FINALIZE)
        if not changes:
            assert failure is not None
            raise failure
        code.before_numpy = changes


async def initialize(stub: Stub, placement: Placement) -> None:
    """Has a stub that has imported the model run `initialize` and warm up. A failure ends it."""
    model = stub.model
    stub.name = stub.name if stub.is_parent else placement.name
    stub.args = {
        "model_config": _as_json(model.config),
        "model_instance_kind": placement.kind,
        "model_instance_name": placement.name,
        "model_instance_device_id": str(placement.device_id),
        "model_repository": str(model.folder),
        "model_version": model.version_text,
        "model_name": model.name,
    }
    states = [state.output_name for state in model.config.sequence_batching.state]
    options = messages.Options(
        decoupled=model.decoupled,
        outputs=None if model.signature.is_open else [*model.signature.outputs, *states],
        overlaps=model.decoupled or model.limits.concurrent_executes > 1,
        isolates_errors=model.limits.isolates_errors,
    )
    try:
        _, spawns_workers, is_fixed = await stub.ask(messages.INITIALIZE, stub.args, options)
        stub.facts["spawns_workers"] = spawns_workers
        stub.facts["fixed_threads"] = stub.thread_count if is_fixed else None
        if not stub.is_parent:
            await warm_up(stub)
    except BaseException:
        await stub.stop(LEAST_SECONDS_TO_FINALIZE)
        raise
    if stub.is_starting:
        stub.stage = Stage.READY
        stub.follow_thread_budget()


async def _fork(model: StubModel, name: str, code: PinnedCode, parent: Stub | None) -> Stub:
    environment = model.environment
    if code.before_numpy:
        variables = environment.variables | {messages.BEFORE_NUMPY: json.dumps(code.before_numpy)}
        environment = dataclasses.replace(environment, variables=variables)
    try:
        source = parent or await model.supervisor.forkers.ready_for(environment)
        blank = await source.fork()
        try:
            return Stub(model, name, blank, code, parent)
        finally:
            blank.discard()
    except (OSError, MemoryError) as error:
        raise ServingError(
            f"cannot start a stub: {str(error) or 'out of memory'}. Each needs 260 KiB of /dev/shm "
            "and nine file descriptors.",
            Code.OVERLOADED,
        ) from None


def _as_json(config: ModelConfig) -> str:
    return orjson.dumps(to_dict(config)).decode()
