"""Describes a model's instances and stubs as plain values."""

from __future__ import annotations

from collections.abc import Iterator
from itertools import islice
from typing import TYPE_CHECKING, Any, get_args

from stubd.inference.status import InstanceStatus, ModelStatus
from stubd.instances.instance import Instance, State
from stubd.stubs.crashes import Kind
from stubd.stubs.stub import Stage, Stub

if TYPE_CHECKING:
    from stubd.instances.stub_model import StubModel

# Each is there from the start, since Prometheus cannot see a counter's first step from nothing.
_NO_RESTARTS = dict.fromkeys([*get_args(Kind), "max_memory", "max_requests", "requested"], 0)
_INTERPRETER = "Python {python}, NumPy {numpy} ({executable})"


def status_of(model: StubModel) -> ModelStatus:
    if not model.instances:  # it is loading
        return ModelStatus(model.in_flight, instances=list(_instances_and_stubs(model)))
    for stub in model.stubs:
        stub.express.unpack()  # or its requests would not be counted
    staged = (islice(stub.batches.values(), stub.concurrency, None) for stub in model.stubs)
    return ModelStatus(
        model.in_flight,
        model.dispatcher.queue_depth,
        sum(len(batch) for batches in staged for batch, _ in batches),
        list(_instances_and_stubs(model)),
        _INTERPRETER.format(**model.facts),
    )


def _instances_and_stubs(model: StubModel) -> Iterator[InstanceStatus]:
    others = model.stubs - {instance.stub for instance in model.instances}
    starting = {stub.name: stub for stub in others if stub.is_starting}
    awake = [instance for instance in model.instances if instance.state is not State.COLD]
    for instance in awake or model.instances[:1]:
        stub = instance.stub or starting.get(instance.name)
        others.discard(stub)
        yield _status(instance, stub)
    # Those of a load, and the old or the new stub of a replacement.
    for stub in sorted(others, key=lambda stub: (stub.name, stub.process.pid)):
        kind, number = map(stub.args.get, ("model_instance_kind", "model_instance_device_id"))
        state = "starting" if stub.is_starting else "stopping"
        if stub.is_parent and stub.stage is Stage.READY:
            state = "parent"
        sequences = len(model.dispatcher.sequences_in(stub.seat)) if stub.seat else 0
        yield InstanceStatus(
            name=stub.name,
            state=state,
            device=_device(kind, number),
            sequences=sequences,
            **_of(stub),
        )


def _status(instance: Instance, stub: Stub | None) -> InstanceStatus:
    state, crash = instance.state.value, instance.last_crash
    if instance.state is State.READY and not instance.serves:
        state = "spare" if instance.is_spare else "passive"
    last_crash = {"id": crash.id, "time": crash.time, "cause": crash.cause.text} if crash else None
    return InstanceStatus(
        name=instance.name,
        state=state,
        device=_device(instance.placement.kind, instance.placement.device_id),
        is_instance=True,
        is_spare=instance.is_spare,
        is_up=instance.state is State.READY,
        since_ns=instance.changed_ns,
        restarts=_NO_RESTARTS | instance.restarts,
        last_crash=last_crash,
        **(_of(stub) if stub else {}),
    )


def _device(kind: str | None, number: object) -> str | None:
    return f"gpu:{number}" if kind == "GPU" else kind and kind.lower()


def _of(stub: Stub) -> dict[str, Any]:
    return {
        "pid": stub.process.pid,
        "segment": stub.segment,
        "requests": stub.requests_taken,
        "stall": stub.watchdog.stall.reason,
        "is_async": stub.is_async,
        "batches": len(stub.batches),
        "open_requests": sum(not request.ended for request in stub.open.values()),
        "memory_bytes": stub.watchdog.memory_bytes,
        "shared_bytes": stub.process.memory.shared_bytes,
        "gpu_pool_bytes": stub.link.lent_bytes(on_device=True),
        "gpu_memory_bytes": stub.model.supervisor.gpu_sampler.memory_of(stub.process.pid),
    }
