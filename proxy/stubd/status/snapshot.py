"""A server's models and instances as the proxy sees them, for the status board."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from stubd.inference.model import Model
from stubd.instances.instance import Instance, State
from stubd.instances.stub_model import StubModel
from stubd.repository.entry import UNLOADED, Entry
from stubd.repository.repository import Repository
from stubd.stubs.stub import Stub

Row = dict[str, Any]


def server_stage(repository: Repository) -> str:
    return "stopping" if repository.stopping else "serving" if repository.started else "starting"


def model_rows(repository: Repository) -> list[Row]:
    return [row for entry in repository.entries for row in _entry_rows(entry)]


def _entry_rows(entry: Entry) -> Iterator[Row]:
    for model in entry.models.values():
        problem = model.problem()
        stale = entry.error and f"the last load failed, so older code is serving: {entry.error}"
        yield _model_row(
            model, "unavailable" if problem else "ready", problem or stale or model.notice
        )
    for model in entry.arriving:
        yield _model_row(model, "loading", None)
    for model in entry.leaving:
        yield _model_row(model, "unloading", None)
    if entry.error and not entry.models and not entry.is_loading:
        tried = [version for version, reason in entry.reasons.items() if reason != UNLOADED]
        yield {
            "name": entry.name,
            "version": str(max(tried, default="")),
            "state": "failed",
            "reason": entry.error,
            "folder": str(entry.folder or ""),
            "queue_depth": 0,
            "instances": [],
        }


def _model_row(model: Model, state: str, reason: str | None) -> Row:
    queued = model.dispatcher.queue_depth if isinstance(model, StubModel) and model.instances else 0
    return {
        "name": model.name,
        "version": model.version_text,
        "state": state,
        "reason": reason,
        "folder": str(model.folder),
        "queue_depth": queued,
        "instances": list(_instance_rows(model)) if isinstance(model, StubModel) else [],
    }


def _instance_rows(model: StubModel) -> Iterator[Row]:
    others = model.stubs - {instance.stub for instance in model.instances}
    starting = {stub.name: stub for stub in others if stub.is_starting}
    for instance in model.instances:
        stub = instance.stub or starting.get(instance.name)
        others.discard(stub)
        yield _instance_row(instance, stub)
    # Those of a load, and the old or the new one of a replacement.
    for stub in sorted(others, key=lambda stub: (stub.name, stub.process.pid)):
        yield _stub_row(stub.name, stub, "starting" if stub.is_starting else "stopping", stub.args)


def _instance_row(instance: Instance, stub: Stub | None) -> Row:
    state = instance.state.value
    if instance.state is State.READY and not instance.serves:
        state = "spare" if instance.is_spare else "passive"
    placement, crash = instance.placement, instance.last_crash
    place = {"model_instance_kind": placement.kind, "model_instance_device_id": placement.device_id}
    return _stub_row(instance.name, stub, state, place) | {
        "since_ns": instance.changed_ns,
        "restarts": sum(instance.restarts.values()),
        "last_crash": crash and {"id": crash.id, "time": crash.time, "cause": crash.cause.text},
    }


def _stub_row(name: str, stub: Stub | None, state: str, args: dict[str, Any]) -> Row:
    device = str(args.get("model_instance_kind", "")).lower()
    return {
        "name": name,
        "state": state,
        "pid": stub and stub.process.pid,
        "segment": stub and stub.segment,
        "device": f"gpu:{args['model_instance_device_id']}" if device == "gpu" else device or None,
        "since_ns": None,
        "requests": stub.requests_taken if stub else 0,
        "memory_bytes": (stub and stub.watchdog.memory_bytes) or None,
        "restarts": 0,
        "last_crash": None,
    }
