"""Describes a server's models and instances, for the status segment."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from stubd.inference.model import Model
from stubd.inference.status import UpstreamStatus
from stubd.inference.traffic import NO_TRAFFIC
from stubd.repository.entry import UNLOADED, Entry
from stubd.repository.repository import Repository

Row = dict[str, Any]
_INSTANCE_KEYS = (
    *("name", "state", "pid", "segment", "device", "since_ns", "requests", "last_crash"),
    *("stall", "is_async", "batches", "open_requests", "sequences", "gpu_memory_bytes"),
)
# Triton's states for a model that is not ready. One that was unloaded on purpose is not listed.
_UPSTREAM_STATES = {"LOADING": "loading", "UNLOADING": "unloading", "UNAVAILABLE": "failed"}


def server_stage(repository: Repository) -> str:
    return "stopping" if repository.stopping else "serving" if repository.started else "starting"


def model_rows(repository: Repository) -> list[Row]:
    return [row for entry in repository.entries for row in _entry_rows(entry)]


def upstream_row(repository: Repository) -> Row | None:
    if (upstream := repository.upstream_status()) is None:
        return None
    local = {entry.name for entry in repository.entries}
    ready = [model for model in repository.models() if model.name not in local]
    return {
        "address": upstream.address,
        "state": "unavailable" if upstream.problem else "ready",
        "reason": upstream.problem,
        "models": [
            *(_model_row(model, "ready", None) | {"folder": ""} for model in ready),
            *_absent_upstream_rows(upstream),
        ],
    }


def _absent_upstream_rows(upstream: UpstreamStatus) -> Iterator[Row]:
    for row in upstream.absent:
        name, version, reason = row["name"], row.get("version", ""), row.get("reason")
        if reason == UNLOADED:
            continue
        if upstream.problem:
            yield _absent_row(name, version, "unavailable", None, "")
        elif state := _UPSTREAM_STATES.get(row.get("state", "")):
            yield _absent_row(name, version, state, reason, "")


def _entry_rows(entry: Entry) -> Iterator[Row]:
    for model in entry.models.values():
        problem = model.problem()
        reason = problem or entry.stale_notice or model.notice
        yield _model_row(model, "unavailable" if problem else "ready", reason)
    for model in entry.arriving:
        yield _model_row(model, "loading", None)
    for model in entry.leaving:
        yield _model_row(model, "unloading", None)
    if entry.is_cold and not (entry.arriving or entry.leaving):
        yield _absent_row(entry.name, "", "cold", None, str(entry.folder))
    if entry.error and not entry.models and not entry.is_loading:
        tried = [version for version, reason in entry.reasons.items() if reason != UNLOADED]
        version = str(max(tried, default=""))
        yield _absent_row(entry.name, version, "failed", entry.error, str(entry.folder or ""))


def _absent_row(name: str, version: str, state: str, reason: str | None, folder: str) -> Row:
    return {
        "name": name,
        "version": version,
        "state": state,
        "reason": reason,
        "folder": folder,
        "queue_depth": 0,
        **NO_TRAFFIC,
        "last_error": None,
        "last_error_time": None,
        "instances": [],
    }


def _model_row(model: Model, state: str, reason: str | None) -> Row:
    status = model.status()
    return {
        "name": model.name,
        "version": model.version_text,
        "state": state,
        "reason": reason,
        "folder": str(model.folder),
        "queue_depth": status.queue_depth,
        **model.statistics.traffic(),
        "instances": [
            {key: getattr(each, key) for key in _INSTANCE_KEYS}
            | {"memory_bytes": each.memory_bytes or None, "restarts": sum(each.restarts.values())}
            | {"shared_bytes": each.shared_bytes or None}
            for each in status.instances
        ],
    }
