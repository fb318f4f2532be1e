"""Show where each thread of a model's stubs is now.

The stubs are read from outside, so nothing is disturbed,
and a stub that is stuck in native code can be read too.

example:
  stubd stack add_sub
"""

from __future__ import annotations

import argparse
from typing import Any

from stubd.base.errors import ServingError
from stubd.cli.common import add_json, add_pid, complain, print_json
from stubd.cli.report import show_threads
from stubd.cli.screen import Screen, duration, text
from stubd.crashes.stacks import by_interest
from stubd.status.health import health_of
from stubd.status.py_spy import live_threads
from stubd.status.servers import RunningServer, server_with_model


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help="the model's name")
    parser.add_argument("--instance", metavar="NAME", help="only this instance")
    add_json(parser)
    add_pid(parser)


def run(arguments: argparse.Namespace) -> int:
    server = server_with_model(arguments.model, arguments.pid)
    stubs, read = live_stubs(server, arguments.model, arguments.instance), []
    for stub in stubs:
        try:
            read.append(stub | {"threads": by_interest(live_threads(stub["pid"]), stub["folder"])})
        except ServingError as error:
            complain("stack", f"{stub['name']}: {error.message}")
    if arguments.json:
        print_json(read)
    elif read:
        _show(read)
    return int(len(read) < len(stubs))


def live_stubs(server: RunningServer, name: str, only: str | None) -> list[dict[str, Any]]:
    if not server.shares_our_pids:
        raise ServingError(f"server {server.pid} is in another container. Run this command there.")
    models = [model for model in health_of(server)["models"] if model["name"] == name]
    stubs = [
        instance | {"folder": model["folder"]}
        for model in models
        for instance in model["instances"]
        if instance["pid"] and instance["state"] != "dead"
    ]
    if not stubs:
        reason = f": {models[0]['reason']}" if models and models[0]["reason"] else ""
        if models and models[0]["state"] == "ready" and not models[0]["instances"]:
            reason = ": it is an ensemble, so name one of its steps"
        raise ServingError(f"model '{name}' has no running stub{reason}")
    if only is not None and only not in (names := [stub["name"] for stub in stubs]):
        raise ServingError(f"model '{name}' has no instance '{only}'. It has {', '.join(names)}.")
    return [stub for stub in stubs if only in (None, stub["name"])]


def _show(stubs: list[dict[str, Any]]) -> None:
    screen = Screen()
    for stub in stubs:
        if screen.lines:
            screen.line()
        seconds = stub["state_seconds"]
        state = stub["state"] + ("" if seconds is None else f" for {duration(seconds)}")
        screen.line(text(f"{stub['name']}, pid {stub['pid']}: {state}", "bold underline"))
        show_threads(screen, stub["threads"], stub["folder"])
    screen.show()
