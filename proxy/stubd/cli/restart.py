"""Replace a model's stubs, with no failed request.

The new stubs load the model's files as they are on disk
now. If the first one cannot start, the old stubs go on
serving. The command exits 1 then, and also if it had to
end a sequence that outlasted --exit-timeout-secs.

example:
  stubd restart add_sub
"""

from __future__ import annotations

import argparse

from stubd.cli.common import add_pid, complain
from stubd.cli.screen import Screen, text
from stubd.status.servers import server_with_model


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help="the model's name")
    add_pid(parser)


def run(arguments: argparse.Namespace) -> int:
    name = arguments.model
    server = server_with_model(name, arguments.pid)

    def pids() -> dict[tuple[str, ...], int | None]:
        return {
            (model["version"], instance["name"], instance["device"]): instance["pid"]
            for model in server.models_named(name)
            for instance in model["instances"]
            if instance["state"] not in ("starting", "stopping")
        }

    before = pids()
    with server.ask("restart", name, seconds=None) as (failure, _):
        server.refresh()
    screen = Screen()
    for key, pid in pids().items():
        if pid != (old := before.get(key)):
            screen.line(f"{name}:{key[0]} {key[1]}: pid {old or '-'} -> {pid or '-'}")
    if not failure:
        screen.line(text(f"Restarted '{name}'.", "green"))
    if screen.lines:
        screen.show()
    if failure:
        complain("restart", failure)
    return int(bool(failure))
