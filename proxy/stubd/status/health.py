"""A server's health: its snapshot, corrected by what the kernel and each stub say right now."""

from __future__ import annotations

import time
from contextlib import suppress
from typing import Any

from stubd.memory import segments
from stubd.status.processes import condition
from stubd.status.servers import RunningServer
from stubd_shm.health import RECORD_BYTES, HealthRecord, StubState

SERVING_STATES = {"ready", "executing", "cold"}
FAULTY_STATES = {"restarting", "failed", "stalled", "unresponsive", "stopped", "dead"}


def health_of(server: RunningServer) -> dict[str, Any]:
    """Returns one element of "servers" in `stubd health --json`."""
    snapshot = server.snapshot
    models = [_model_health(server, model) for model in snapshot["models"]]
    upstream = snapshot.get("upstream")
    front_ends = [_front_end_health(server, each) for each in snapshot.get("front_ends", [])]
    if server.hang:
        state = "hung"
    elif snapshot["stage"] != "serving":
        state = snapshot["stage"]
    elif any(each["state"] in FAULTY_STATES for each in front_ends) or (
        upstream and (upstream["reason"] or any(map(_is_degraded, upstream["models"])))
    ):
        state = "degraded"
    else:
        state = "degraded" if any(map(_is_degraded, models)) else "healthy"
    return {
        "pid": server.pid,
        "state": state,
        "reason": server.hang and f"the proxy {server.hang}",
        "stubd": snapshot["stubd"],
        "uptime_seconds": _seconds_since(snapshot["started_ns"]),
        "urls": snapshot["urls"],
        "models": models,
        "front_ends": front_ends,
        "upstream": upstream,
        "gpus": snapshot.get("gpus", []),
    }


def _is_degraded(model: dict[str, Any]) -> bool:
    states = {instance["state"] for instance in model["instances"]}
    if model["state"] in ("loading", "unloading", "cold"):
        return "stalled" in states
    return model["state"] != "ready" or not states.isdisjoint(FAULTY_STATES)


def _front_end_health(server: RunningServer, posted: dict[str, Any]) -> dict[str, Any]:
    front_end = dict(posted)
    since_ns, pid = front_end.pop("since_ns"), front_end["pid"]
    if pid and server.shares_our_pids and (found := condition(pid)) != "running":
        front_end["state"] = found
    return front_end | {"uptime_seconds": since_ns and _seconds_since(since_ns)}


def _model_health(server: RunningServer, model: dict[str, Any]) -> dict[str, Any]:
    instances = [_instance_health(server, instance) for instance in model["instances"]]
    states = {instance["state"] for instance in instances}
    if model["state"] == "ready" and states and states.isdisjoint({*SERVING_STATES, "starting"}):
        reason = "it is stalled" if "stalled" in states else "none of its stubs is running"
        model = model | {"state": "unavailable", "reason": reason}
    return model | {"instances": instances}


def _instance_health(server: RunningServer, posted: dict[str, Any]) -> dict[str, Any]:
    instance = dict(posted)
    segment, since_ns = instance.pop("segment"), instance.pop("since_ns")
    state = instance["state"]
    if segment is not None:
        record = _health_record(segment)
        # The proxy removes the segment as it reaps the stub, so until then the pid is the stub's.
        found = condition(instance["pid"]) if server.shares_our_pids else "running"
        if record is None or found != "running":
            if state not in ("stopping", "restarting", "failed"):
                state, since_ns = found if record else "dead", None
        elif state == "ready":
            with suppress(ValueError):  # native code may have written over the record
                state = "executing" if record.state is StubState.EXECUTING else state
                since_ns = record.state_since_ns
        elif since_ns is None:
            since_ns = record.state_since_ns or None
        if instance.get("stall") and state in ("executing", "stopping"):
            state = "stalled"
    return instance | {"state": state, "state_seconds": since_ns and _seconds_since(since_ns)}


def is_executing(segment: str) -> bool:
    """Whether the stub behind this segment has a call of `execute` under way right now."""
    with suppress(ValueError):
        record = _health_record(segment)
        return record is not None and record.state is StubState.EXECUTING
    return False


def _health_record(segment: str) -> HealthRecord | None:
    try:
        with (segments.SEGMENT_FOLDER / segment).open("rb", buffering=0) as file:
            return HealthRecord(memoryview(file.read(RECORD_BYTES)))
    except FileNotFoundError:
        return None


def _seconds_since(then_ns: int) -> float:
    return round(max(time.monotonic_ns() - then_ns, 0) / 1e9, 3)
