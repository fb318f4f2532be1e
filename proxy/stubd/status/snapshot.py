"""Describes a server's models and instances, for the status segment."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from stubd.inference.model import Model
from stubd.repository.entry import UNLOADED, Entry
from stubd.repository.repository import Repository

Row = dict[str, Any]
_INSTANCE_KEYS = "name", "state", "pid", "segment", "device", "since_ns", "requests", "last_crash"


def server_stage(repository: Repository) -> str:
    return "stopping" if repository.stopping else "serving" if repository.started else "starting"


def model_rows(repository: Repository) -> list[Row]:
    return [row for entry in repository.entries for row in _entry_rows(entry)]


def _entry_rows(entry: Entry) -> Iterator[Row]:
    for model in entry.models.values():
        problem = model.problem()
        reason = problem or entry.stale_notice or model.notice
        yield _model_row(model, "unavailable" if problem else "ready", reason)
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
    status = model.status()
    return {
        "name": model.name,
        "version": model.version_text,
        "state": state,
        "reason": reason,
        "folder": str(model.folder),
        "queue_depth": status.queue_depth,
        "instances": [
            {key: getattr(each, key) for key in _INSTANCE_KEYS}
            | {"memory_bytes": each.memory_bytes or None, "restarts": sum(each.restarts.values())}
            for each in status.instances
        ],
    }
