"""A model's rows in the repository index."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from stubd.repository.entry import Entry


def index_rows(entry: Entry) -> Iterator[dict[str, Any]]:
    states: dict[int, tuple[str, str | None]] = {
        version: ("UNAVAILABLE", reason if entry.models else entry.error or reason)
        for version, reason in entry.reasons.items()
    }
    for model in entry.leaving:
        states[model.version] = "UNLOADING", None
    for version, model in entry.models.items():
        problem = model.problem()
        states[version] = "UNAVAILABLE" if problem else "READY", problem or entry.stale_notice
    if entry.is_cold:  # as its readiness says too
        yield {"name": entry.name, "state": "READY"}
    elif entry.is_loading and not entry.models:
        yield {"name": entry.name, "state": "LOADING"}
    elif not states:
        yield {"name": entry.name} | (
            {"state": "UNAVAILABLE", "reason": entry.error} if entry.error else {}
        )
    else:
        for version, (state, reason) in sorted(states.items()):
            row = {"name": entry.name, "version": str(version), "state": state}
            yield row | ({"reason": reason} if reason else {})
