"""Show the state of every model instance.

The command reads shared memory, so it answers even if
the server is hung. It exits 0 if all is healthy, 1 if
anything is not, and 2 if no server runs.

example:
  stubd health --watch
"""

from __future__ import annotations

import argparse
import sys
import time
from collections.abc import Iterator
from typing import Any, NoReturn

from rich.live import Live
from rich.text import Text

from stubd.base.errors import ServingError
from stubd.cli.common import add_json, add_pid, print_json
from stubd.cli.screen import Screen, ago, duration, size, text
from stubd.status.health import FAULTY_STATES, SERVING_STATES, health_of
from stubd.status.servers import find_servers, no_server_message

_WATCH_SECONDS = 1.0
_HEADINGS = (
    *("Model", "Instance", "State", "For", "Pid", "Device"),
    *("Requests", "Queue", "Memory", "Restarts", "Last crash"),
)
_STYLES = {
    **dict.fromkeys([*SERVING_STATES, "healthy"], "green"),
    **dict.fromkeys([*FAULTY_STATES, "unavailable", "degraded", "hung"], "bold red"),
    **dict.fromkeys(["starting", "stopping", "loading", "unloading"], "yellow"),
}


Health = list[dict[str, Any]]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--watch", action="store_true", help="look again each second")
    add_json(parser)
    add_pid(parser)


def run(arguments: argparse.Namespace) -> int:
    if arguments.watch:
        _watch(arguments.pid, as_json=arguments.json)
    servers = _read_health(arguments.pid)
    if arguments.json:
        print_json({"servers": servers})
    elif servers:
        _screen_for(servers, arguments.pid).show()
    if not servers:
        raise ServingError(no_server_message(arguments.pid))
    return int(any(server["state"] != "healthy" for server in servers))


def _read_health(pid: int | None) -> Health:
    return list(map(health_of, find_servers(pid)))


def _watch(pid: int | None, *, as_json: bool) -> NoReturn:
    if sys.stdout.isatty() and not as_json:
        with Live(screen=True, auto_refresh=False) as live:
            while True:
                screen = _screen_for(_read_health(pid), pid)
                if (hidden := len(screen.lines) - live.console.height + 1) > 1:
                    del screen.lines[-hidden:]
                    screen.line(f"... and {hidden} more lines")
                live.update(screen.take(), refresh=True)
                time.sleep(_WATCH_SECONDS)
    while True:
        if as_json:
            print_json({"servers": _read_health(pid)}, indent=None)
        else:
            screen = _screen_for(_read_health(pid), pid)
            screen.line()
            screen.show()
        time.sleep(_WATCH_SECONDS)


def _screen_for(servers: Health, pid: int | None) -> Screen:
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
        screen.line("No model is loaded.")
        return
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
