"""Lays out crash reports and thread stacks for a person to read."""

from __future__ import annotations

import os
from datetime import datetime
from itertools import groupby
from typing import Any

from stubd.cli.screen import Screen, ago, counted, size, text
from stubd.crashes.records import Record
from stubd.crashes.stacks import Frame, Thread, culprit, is_model_code, is_stub_code

_PHASES = {
    "starting": "before it had imported the model",
    "initializing": "while the model was being imported or initialized",
    "idle": "outside execute()",
    "executing": "in execute()",
    "finalizing": "in finalize()",
}
_MOST_REQUESTS = 20
_MOST_OUTPUT_LINES = 20


def fatal_frame(record: Record) -> Frame | None:
    return culprit(record["threads"][0], record["folder"]) if record["threads"] else None


def place(frame: Frame, model_folder: str) -> str:
    """A frame's FILE:LINE. The path of a model's own file starts at the model's name."""
    file = frame["file"]
    if is_model_code(frame, model_folder):
        file = os.path.relpath(file, os.path.dirname(model_folder))
    return f"{file}:{frame['line']}"


def tensors_in_words(tensors: list[dict[str, Any]]) -> str:
    return ", ".join(f"{each['name']} {each['datatype']} {list(each['shape'])}" for each in tensors)


def request_name(request_id: str, index: int) -> str:
    return f"id '{request_id}'" if request_id else f"#{index + 1} (no id)"


def show_death(screen: Screen, record: Record) -> None:
    screen.line(text(f"The stub {record['cause']}.", "bold red"), hang=0)
    if frame := fatal_frame(record):
        screen.line()
        where = text(place(frame, record["folder"]), "bold cyan")
        screen.line(where, f" in {frame['function']}", indent=2)
        if frame["source"]:
            screen.line(text(frame["source"], "bold"), indent=6)


def show_stacks(screen: Screen, record: Record) -> None:
    if record["threads"]:
        return show_threads(screen, record["threads"], record["folder"])
    screen.heading("No Python stack")
    if record["status"] < 0 and record["kind"] in ("signal", "out_of_memory"):
        reason = "This signal ends a process at once, so it leaves none."
    elif record["status"] >= 0:
        reason = "An exit from native code, or before the stub is set up, leaves none."
    else:
        reason = "The stub did not write one in the moment that it was given."
    return screen.line(reason, indent=2, hang=0)


def show_threads(screen: Screen, threads: list[Thread], model_folder: str) -> None:
    for thread in threads:
        title = " ".join(filter(None, ["Thread", thread["name"]]))
        screen.heading(f"{title}{', which died' * thread['current']} (most recent call last)")
        frames = [frame for frame in thread["frames"] if not is_stub_code(frame)]
        if not frames:
            words = "in stubd's own code" if thread["frames"] else "no Python frame"
            screen.line(text(words, "dim"), indent=2)
        for frame, repeats in groupby(frames):
            is_own = is_model_code(frame, model_folder)
            where = text(place(frame, model_folder), "cyan" if is_own else "dim")
            count = len(list(repeats))
            times = f" ({count} times)" if count > 1 else ""
            screen.line(where, f" in {frame['function']}{times}", indent=2)
            if frame["source"]:
                screen.line(text(frame["source"], "" if is_own else "dim"), indent=6)


def show_report(screen: Screen, record: Record, group: list[Record]) -> None:
    """`group` is every crash like this one, newest first."""
    title = f"Crash {record['id']} of model '{record['model']}' version {record['version']}"
    screen.line(text(title, "bold"))
    show_death(screen, record)
    screen.line()
    moment = datetime.fromtimestamp(record["time"]).astimezone()
    memory = record["memory_bytes"]
    facts = {
        "When": f"{moment:%Y-%m-%d %H:%M:%S %Z} ({ago(record['time'])}), "
        + _PHASES.get(record["phase"], "at an unknown stage"),
        "Instance": f"{record['instance']}, pid {record['pid']}, of server {record['server_pid']}",
        "Folder": record["folder"],
        "Memory": f"{size(memory)} when last sampled" if memory else "not yet sampled",
    }
    if len(group) > 1:
        first, last = ago(group[-1]["time"]), ago(group[0]["time"])
        facts["Repeats"] = f"{len(group)} times on record; first {first}, last {last}"
    for label, fact in facts.items():
        screen.line(text(f"{label:<10}", "dim"), fact, hang=10)
    show_stacks(screen, record)
    _show_requests(screen, record["requests"])
    if record["output"]:
        screen.heading("Last output")
        for line in "\n".join(record["output"]).split("\n")[-_MOST_OUTPUT_LINES:]:
            screen.line(line, indent=2)


def _show_requests(screen: Screen, requests: list[dict[str, Any]]) -> None:
    screen.heading(f"{counted(len(requests), 'request') if requests else 'No request'} in hand")
    for index, request in enumerate(requests[:_MOST_REQUESTS]):
        inputs = tensors_in_words(request["inputs"]) or "no inputs"
        screen.line(f"{request_name(request['id'], index)}: {inputs}", indent=2)
    if len(requests) > _MOST_REQUESTS:
        screen.line(f"and {len(requests) - _MOST_REQUESTS} more; --json lists them", indent=2)
