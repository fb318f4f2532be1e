"""Show the state of every model instance, and the last minute's traffic.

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
from stubd.cli.screen import Screen, ago, duration, figure, size, text
from stubd.status.health import FAULTY_STATES, SERVING_STATES, health_of
from stubd.status.servers import find_servers, no_server_message

_WATCH_SECONDS = 1.0
_HEADINGS = (
    *("Model", "Instance", "State", "For", "Pid", "Device"),
    *("Requests", "Queue", "Memory", "Shared", "Restarts", "Last crash"),
)
_TRAFFIC_HEADINGS = "Last minute", "Requests/s", "Errors", "p50 ms", "p99 ms", "Batch size"
_FRONT_END_HEADINGS = "Front end", "State", "Pid", "Up", "Connections", "In flight", "Restarts"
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
    models, upstream_models = server["models"], []
    if upstream := server["upstream"]:
        upstream_models = upstream["models"]
        screen.line(f"Its upstream Triton at {upstream['address']} is ", _state(upstream["state"]))
    rows = [row for model in models for row in _rows(model, "-")]
    rows += [row for model in upstream_models for row in _rows(model, "(upstream)")]
    screen.line()
    if rows:
        screen.table(_HEADINGS, rows, leading=4)
    else:
        screen.line("No model is loaded.")
    # A version that is being replaced shares its figures with its successor.
    serving = [each for each in (*models, *upstream_models) if each["state"] != "unloading"]
    if busy := [model for model in serving if model.get("requests_per_second")]:
        screen.line()
        screen.table(_TRAFFIC_HEADINGS, map(_traffic_cells, busy), leading=2)
    if server["front_ends"]:
        screen.line()
        screen.table(_FRONT_END_HEADINGS, map(_front_end_cells, server["front_ends"]), leading=3)
    if notes := list(_notes(server, [*models, *upstream_models])):
        screen.line()
    for note in notes:
        screen.line(note)


def _notes(server: dict[str, Any], models: list[dict[str, Any]]) -> Iterator[str]:
    if server["upstream"] and server["upstream"]["reason"]:
        yield f"upstream: {server['upstream']['reason']}"
    for model in models:
        name = _name(model)
        if model["reason"]:
            yield f"{name}: {model['reason']}"
        if stalled := [each for each in model["instances"] if each["state"] == "stalled"]:
            yield from (f"{each['name']}: {each['stall']}" for each in stalled)
            yield f"To see where: stubd stack {model['name']}"
            yield f"To end it: stubd restart {model['name']} --force"
        if model.get("last_error") and model["state"] != "unloading":
            yield f"{name}: last error, {ago(model['last_error_time'])}: {model['last_error']}"
    yield from map(_gpu_note, server["gpus"])
    crashes = [each["last_crash"] for model in models for each in model["instances"]]
    if crash := max(filter(None, crashes), key=lambda crash: crash["time"], default=None):
        yield f"To see the latest crash: stubd crashes {crash['id']}"


def _traffic_cells(model: dict[str, Any]) -> list[Text | str]:
    return [
        _name(model),
        figure(model["requests_per_second"]),
        text(model["errors"], "red" if model["errors"] else ""),
        *(figure(model[key]) for key in ("p50_ms", "p99_ms", "mean_batch_size")),
    ]


def _front_end_cells(front_end: dict[str, Any]) -> list[Text | str]:
    seconds, restarts = front_end["uptime_seconds"], front_end["restarts"]
    return [
        str(front_end["number"]),
        _state(front_end["state"]),
        str(front_end["pid"] or "-"),
        "-" if seconds is None else duration(seconds),
        str(front_end["connections"]),
        str(front_end["in_flight"]),
        text(restarts, "yellow" if restarts else ""),
    ]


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


def _device(instance: dict[str, Any]) -> str:
    device, memory = instance["device"] or "-", instance.get("gpu_memory_bytes")
    if not memory:
        return device
    return f"{device} ({size(memory)}{'' if device.startswith('gpu') else ' on GPUs'})"


def _rows(model: dict[str, Any], no_instance: str) -> Iterator[list[Text | str]]:
    if not model["instances"]:
        yield [_name(model), no_instance, _state(model["state"]), *[""] * (len(_HEADINGS) - 3)]
    for instance in model["instances"]:
        seconds, memory = instance["state_seconds"], instance["memory_bytes"]
        crash, restarts = instance["last_crash"], instance["restarts"]
        yield [
            _name(model),
            instance["name"],
            _state(instance["state"]),
            "-" if seconds is None else duration(seconds),
            str(instance["pid"] or "-"),
            _device(instance),
            str(instance["requests"]),
            str(model["queue_depth"]),
            size(memory) if memory else "-",
            size(shared) if (shared := instance.get("shared_bytes")) else "-",
            text(restarts, "yellow" if restarts else ""),
            f"{crash['id']}, {ago(crash['time'])}" if crash else "",
        ]
