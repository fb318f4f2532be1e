"""The screen of `stubd health`."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from rich.text import Text

from stubd.cli.screen import Screen, ago, duration, size, text
from stubd.status.health import FAULTY_STATES, SERVING_STATES
from stubd.status.servers import no_server_message

_HEADINGS = (
    *("Model", "Instance", "State", "For", "Pid", "Device"),
    *("Requests", "Queue", "Memory", "Restarts", "Last crash"),
)
_STYLES = {
    **dict.fromkeys([*SERVING_STATES, "healthy"], "green"),
    **dict.fromkeys([*FAULTY_STATES, "unavailable", "degraded", "hung"], "bold red"),
    **dict.fromkeys(["starting", "stopping", "loading", "unloading"], "yellow"),
}


def health_screen(servers: list[dict[str, Any]], pid: int | None) -> Screen:
    screen = Screen()
    if not servers:
        screen.line(no_server_message(pid))
    for server in servers:
        if screen.lines:
            screen.line()
        _show_server(screen, server)
    return screen


def _show_server(screen: Screen, server: dict[str, Any]) -> None:
    facts = [f"up {duration(server['uptime_seconds'])}", *list(server["urls"].values())[:1]]
    title = text(f"Server {server['pid']} is ", "bold")
    screen.line(title, _state(server["state"]), text(f" ({', '.join(facts)})", "dim"))
    if server["reason"]:
        screen.line(text(f"It serves nothing: {server['reason']}.", "red"), hang=0)
    screen.line()
    models = server["models"]
    if not models:
        return screen.line("No model is loaded.")
    screen.table(_HEADINGS, [row for model in models for row in _rows(model)], leading=4)
    notes = [f"{_name(model)}: {model['reason']}" for model in models if model["reason"]]
    notes += map(_gpu_note, server["gpus"])
    crashes = [each["last_crash"] for model in models for each in model["instances"]]
    if crash := max(filter(None, crashes), key=lambda crash: crash["time"], default=None):
        notes.append(f"To see the latest crash: stubd crashes {crash['id']}")
    if notes:
        screen.line()
    for note in notes:
        screen.line(note)
    return None


def _gpu_note(gpu: dict[str, Any]) -> str:
    note = (
        f"GPU {gpu['gpu']}: tensors use {size(gpu['pool_used_bytes'])} of a pool of "
        f"{size(gpu['pool_bytes'])} (limit {size(gpu['pool_limit_bytes'])})"
    )
    used, total = gpu["memory_used_bytes"], gpu["memory_total_bytes"]
    return f"{note}; all processes use {size(used)} of {size(total)}" if total else note


def _name(model: dict[str, Any]) -> str:
    return ":".join(filter(None, [model["name"], model["version"]]))


def _state(state: str) -> Text:
    return text(state, _STYLES.get(state, ""))


def _rows(model: dict[str, Any]) -> Iterator[list[Text | str]]:
    if not model["instances"]:
        yield [_name(model), "-", _state(model["state"]), *[""] * (len(_HEADINGS) - 3)]
    for instance in model["instances"]:
        seconds, memory = instance["state_seconds"], instance["memory_bytes"]
        crash, restarts = instance["last_crash"], instance["restarts"]
        yield [
            _name(model),
            instance["name"],
            _state(instance["state"]),
            "-" if seconds is None else duration(seconds),
            str(instance["pid"] or "-"),
            instance["device"] or "-",
            str(instance["requests"]),
            str(model["queue_depth"]),
            size(memory) if memory else "-",
            text(restarts, "yellow" if restarts else ""),
            f"{crash['id']}, {ago(crash['time'])}" if crash else "",
        ]
