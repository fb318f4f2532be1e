"""Crash records on disk: one JSON file each, named TIME-GROUP-ID.json, and so sorted by age."""

from __future__ import annotations

import json
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from stubd.base.errors import ServingError
from stubd.crashes.files import parse_document, write_privately

FORMAT, VERSION = "stubd crash record", 1
MOST_RECORDS = 200
_TYPES: dict[str, type] = {
    **dict.fromkeys(["id", "group", "model", "version", "folder", "instance"], str),
    **dict.fromkeys(["phase", "kind", "cause"], str),
    **dict.fromkeys(["server_pid", "pid", "status", "memory_bytes"], int),
    **dict.fromkeys(["threads", "output", "requests"], list),
    "time": float,
}

Record = dict[str, Any]


def crash_folder() -> Path:
    state = os.environ.get("XDG_STATE_HOME", "")
    # The XDG specification has a relative path ignored.
    root = state if os.path.isabs(state) else os.path.expanduser("~/.local/state")
    return Path(root, "stubd", "crashes")


def record_paths(folder: Path) -> list[Path]:
    """Lists the record files in a folder, oldest first."""
    try:
        return sorted(folder.glob("[0-9]*-*-*.json"))
    except OSError:
        return []


def write_record(folder: Path, record: Record) -> None:
    for each in folder.parent, folder:
        each.mkdir(mode=0o700, parents=True, exist_ok=True)
    name = f"{int(record['time'] * 1e6):017}-{record['group']}-{record['id']}.json"
    write_privately(folder / name, [json.dumps(record, indent=1).encode(), b"\n"])
    paths = record_paths(folder)
    while len(paths) > MOST_RECORDS:
        groups = [path.name.split("-")[1] for path in paths]
        paths.pop(index_to_drop(groups)).unlink(missing_ok=True)


def index_to_drop(groups: Sequence[str]) -> int:
    """Picks the oldest crash of the largest group. `groups` has each crash's, oldest first.

    So a crash that recurs all night does not push out the one that happened once.
    """
    return groups.index(max(dict.fromkeys(groups), key=groups.count))


def read_record(path: Path) -> Record:
    return checked(parse_document(path.read_bytes(), FORMAT, VERSION, path), path)


def checked(record: Record, origin: object) -> Record:
    for key, kind in _TYPES.items():
        if not isinstance(record.get(key), kind):
            raise ServingError(f"{origin} is damaged: its '{key}' is missing or of the wrong type")
    return record
